"""`vllm-conformance scan`."""

import sys
from pathlib import Path

from .scanner import scan_paths


def run(paths: list[Path]) -> int:
    """Print the findings under `paths` and return the exit status."""
    result = scan_paths(paths)
    for finding in result.findings:
        print(finding)
    for unreadable in result.unreadable:
        print(unreadable, file=sys.stderr)
    if not result.files and not result.unreadable:
        print(f"no Python file in {', '.join(map(str, paths))}", file=sys.stderr)
        return 2
    print(
        f"files scanned: {result.files}, not scanned: {len(result.unreadable)}, findings: {len(result.findings)}",
        file=sys.stderr,
    )
    if any(not path.exists() for path in paths):
        return 2
    if result.findings:
        return 1
    return 2 if result.unreadable else 0
