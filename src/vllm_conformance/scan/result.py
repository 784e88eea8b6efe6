"""What a scan returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class Finding:
    path: Path
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.message}"


@dataclass(frozen=True, order=True)
class Unreadable:
    path: Path
    cause: str

    def __str__(self) -> str:
        return f"{self.path}: not scanned: {self.cause}"


@dataclass(frozen=True)
class ScanResult:
    findings: list[Finding]
    unreadable: list[Unreadable]
    files: int
