"""What a case is called and how it can end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

CORE_FAMILIES = ("parity", "dispatch", "batch", "sampling", "recompile", "mode")
FAMILIES = (
    *CORE_FAMILIES,
    *("scheduling", "lora", "speculation", "parallel", "server", "context", "latency", "structured", "quantization"),
    *("multimodal", "pooling", "transfer", "combination", "kernel", "endurance"),
)
# Requirements that only an option plans.
OPTIONAL = ("scheduling.explore", "scheduling.replay")
REQUIREMENT_ID = r"[A-Za-z][A-Za-z0-9_]*\.[A-Za-z0-9][A-Za-z0-9_.-]*"
# Each includes the one before it.
PROFILES = ("smoke", "standard", "release")

Status = Literal["pass", "fail", "crash", "timeout", "blocked", "unsupported", "error"]
STATUSES: tuple[Status, ...] = get_args(Status)


@dataclass(frozen=True, order=True)
class CaseId:
    """Spelled `backend/model/mode/dtype/family.name`. No part holds a slash."""

    backend: str
    model: str
    mode: str
    dtype: str
    requirement: str

    @classmethod
    def parse(cls, text: str) -> CaseId:
        parts = text.split("/")
        if len(parts) != 5:
            raise ValueError(f"{text!r} is not a case id (backend/model/mode/dtype/requirement)")
        return cls(*parts)

    @property
    def family(self) -> str:
        return self.requirement.partition(".")[0]

    @property
    def cell(self) -> str:
        return f"{self.backend}/{self.model}/{self.mode}/{self.dtype}"

    @property
    def group(self) -> str:
        """The unit of sharding: eager has to stay with the modes that are compared to it."""
        return f"{self.backend}/{self.model}/{self.dtype}"

    def __str__(self) -> str:
        return f"{self.cell}/{self.requirement}"
