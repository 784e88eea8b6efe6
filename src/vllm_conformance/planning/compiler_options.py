"""Features that set the compiler's options, to the values that the installed vLLM offers."""

from __future__ import annotations

from functools import partial
from typing import Any

from vllm_conformance.backends import Backend
from vllm_conformance.backends.common import ANY_GRAPH
from vllm_conformance.backends.declaration import Proof
from vllm_conformance.core.facts import EngineFacts
from vllm_conformance.planning.features import Arguments, Feature, PlainEngine

# One for each kind of graph. The levels, custom ops and passes take turns beside those.
ROWS = range(5)
# No power of two, and none of vLLM's own, but for the first.
OWN_CAPTURE_SIZES = [1, 3, 7, 20]


def _sets(backend: Backend, option: str) -> bool:
    """A backend obeys an option if one of its modes is asked for by it."""
    return any(option in mode.engine_args.get("compilation_config", {}) for mode in backend.modes)


def takes_row(backend: Backend, row: int) -> bool:
    """The last row only brings a kind of graph."""
    return _sets(backend, "cudagraph_mode" if row == ROWS[-1] else "mode")


def _arguments(row: int, plain: PlainEngine) -> Arguments:
    choices = plain.compiler_choices
    config: dict[str, Any] = {"custom_ops": ["all" if row in (2, 3) else "none"]}
    # Only where vLLM captures graphs does it run its own passes.
    if _sets(plain.backend, "cudagraph_mode"):
        config["cudagraph_mode"] = choices.graph_kinds[row % len(choices.graph_kinds)]
        config |= {"cudagraph_capture_sizes": OWN_CAPTURE_SIZES} if row > 1 else {}
        config |= {"pass_config": dict.fromkeys(choices.passes[row - 1 :: len(ROWS) - 1], True)} if row else {}
    return {"optimization_level": choices.levels[min(row, len(choices.levels) - 1)], "compilation_config": config}


def _took_effect(facts: EngineFacts) -> bool:
    """vLLM may drop a pass or a kind of graph that the device or the model cannot have; `dropped` names those."""
    config, compiler = facts.asked["compilation_config"], facts.compiler
    [ops] = config["custom_ops"]
    sizes = config.get("cudagraph_capture_sizes")
    return (
        compiler.level == facts.asked["optimization_level"]
        and ops in compiler.custom_ops
        and (ops == "none" or all(f"-{name}" in compiler.custom_ops for name in compiler.native_ops))
        and (not sizes or list(facts.capture_sizes) in ([], sizes))
    )


OPTIONS = {
    str(row): Feature(f"options-{row}", partial(_arguments, row), took_effect=_took_effect, optional=True)
    for row in ROWS
}
COMPILED_ENCODER = Feature(
    "compiled-encoder",
    {"compilation_config": {"compile_mm_encoder": True}},
    took_effect=lambda facts: all(rank.compiled_modules > 1 for rank in facts.ranks),
    optional=True,
)


def dropped(facts: EngineFacts) -> list[str]:
    config = facts.asked["compilation_config"]
    graph = config.get("cudagraph_mode", facts.compiler.graph_kind)
    passes = sorted(config.get("pass_config", {}).keys() - set(facts.compiler_passes))
    return passes + ([f"{graph} graphs, for {facts.compiler.graph_kind}"] if graph != facts.compiler.graph_kind else [])


def decode_proof(facts: EngineFacts) -> Proof:
    """What a decode step must show under the options that the engine says it has."""
    kind = facts.compiler.graph_kind
    if kind != "NONE":
        return Proof(("graph-pieces",) if kind == "PIECEWISE" else ("whole-graph",), ("python-layers",))
    if facts.compiler.level:
        return Proof(("inductor", "compiled-model"), ("python-layers", *ANY_GRAPH))
    return Proof(("python-layers",), ANY_GRAPH)
