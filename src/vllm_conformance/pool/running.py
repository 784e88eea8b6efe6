"""One booted engine: its driver, its log and its timings."""

from __future__ import annotations

import statistics
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from vllm_conformance.core.traffic import Request, Run
from vllm_conformance.engine.driver import Driver
from vllm_conformance.specs.spec import EngineSpec


@dataclass
class Running:
    spec: EngineSpec
    driver: Driver
    # Releases its devices and removes its caches.
    resources: ExitStack
    ranks: int
    # The part of its environment that a report shows.
    variables: dict[str, str] = field(default_factory=dict)
    boot_seconds: float = 0.0
    used: bool = False
    _log_sent: int = 0
    _step_seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def holds_nothing(self) -> bool:
        """True of a lone process on the host, which leaves no device or shared memory to release."""
        return self.spec.backend.device_type == "cpu" and self.ranks == 1

    def time_steps(self, run: Run) -> None:
        kind = _kind([completion.request for completion in run.completions])
        self._step_seconds[kind] += [step.seconds for step in run.steps if not step.signals]

    def new_log(self, whole_lines: bool = False) -> dict[str, Any]:
        """A secret that is cut in two would not be recognised."""
        with self.driver.launch.log.open("rb") as log:
            log.seek(self._log_sent)
            written = log.read()
        written = written[: written.rfind(b"\n") + 1] if whole_lines else written
        self._log_sent += len(written)
        return {"type": "log", "name": self.spec.log_name, "text": written.decode(errors="replace")}

    def line(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": kind, "cell": self.spec.cell, "setup": self.spec.setup.name, **fields}

    def record(self) -> dict[str, Any]:
        steps = {kind: seconds for kind, seconds in self._step_seconds.items() if seconds}
        return {
            **self.line("cell"),
            "boot_seconds": round(self.boot_seconds, 3),
            "steps": {
                kind: {"count": len(seconds), "median": statistics.median(seconds), "worst": max(seconds)}
                for kind, seconds in steps.items()
            },
            "seconds": {"steps": round(sum(map(sum, steps.values())), 3)},
        }


def _kind(requests: list[Request]) -> str:
    settings = {name for request in requests for name in request.settings()}
    if any("logprob" in name for name in settings):
        return "logprobs"
    if any(name.endswith("_penalty") for name in settings):
        return "penalties"
    return "sampled" if "temperature" in settings else "plain"
