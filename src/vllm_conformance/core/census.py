"""What served one small request: its operators, each layer's code, and the counts that cost speed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import msgspec

# The ways in which a census can be worse than an earlier one. A known failure names one as `census.KIND`.
LOSSES = ("library", "layer", "graph-breaks", "host-waits", "taken")
# Its kernels are a backend's own until the backend brings others.
STOCK = frozenset({"vllm", "triton"})


class Counts(msgspec.Struct, omit_defaults=True):
    """Of one step."""

    # By qualified name.
    operators: dict[str, int] = {}
    # Compiled graphs that were run or replayed.
    graphs: int = 0
    # By the function that goes on after the break.
    graph_breaks: dict[str, int] = {}
    # Between the host and the device, either way.
    copies: int = 0
    # By the call that waited, and its place.
    host_waits: dict[str, int] = {}

    @classmethod
    def most_of(cls, steps: Iterable[Counts]) -> Counts:
        most = cls()
        for step in steps:
            most.graphs, most.copies = max(most.graphs, step.graphs), max(most.copies, step.copies)
            for name in ("operators", "graph_breaks", "host_waits"):
                setattr(most, name, dict(Counter(getattr(most, name)) | Counter(getattr(step, name))))
        return most


class LayerCode(msgspec.Struct, omit_defaults=True):
    kind: str
    # The method or class that the platform chose for it, where there is a choice.
    chosen: str = ""
    # Those that it called itself and that are not torch's. None if it was not seen, as inside a graph.
    operators: list[str] | None = None
    # The packages whose code or kernels do its work. Empty for native code, which is plain torch.
    libraries: list[str] = []

    @property
    def implementation(self) -> str:
        code = self.chosen or self.kind
        if self.operators:
            return f"{code} with {', '.join(self.operators)}"
        return code if self.libraries or self.operators is None else f"{code} in plain torch"


class Census(msgspec.Struct, omit_defaults=True):
    # By phase: "prefill" and "decode".
    steps: dict[str, Counts] = {}
    layers: dict[str, LayerCode] = {}
    # The version of each package whose code or kernels served.
    libraries: dict[str, str] = {}
    # Why it could not be taken.
    failure: str = ""


def lost(before: Iterable[str], now: Iterable[str]) -> list[str]:
    """vLLM may well swap one of its own kernels for another, or for a vendor's."""
    return sorted({*before} - {*now} - (STOCK if {*now} else frozenset()))


def grown(before: Mapping[str, int], now: Mapping[str, int]) -> list[str]:
    """The places that account for a larger total."""
    return sorted(Counter(now) - Counter(before)) if sum(now.values()) > sum(before.values()) else []
