"""Takes an engine's census, on a request that is the same for every engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from vllm_conformance.core.census import Census, Counts
from vllm_conformance.core.pooling import PoolingRequest
from vllm_conformance.core.traffic import Request, Step
from vllm_conformance.engine import protocol
from vllm_conformance.engine.child.asking import AskedEngine
from vllm_conformance.engine.child.stepping import drive, pool

REQUEST = Request((3, 4, 5, 6, 7), 3)


def take(engine: AskedEngine, sees_layers: bool, beat: Callable[[], None]) -> Census:
    def serve() -> Sequence[Step]:
        engine.forget_prefixes()
        if engine.pools:
            return pool(engine, [PoolingRequest(REQUEST.prompt)], True, beat).steps
        return drive(engine, [REQUEST], True, beat).steps

    # The first serving also clears away what earlier requests left, and does whatever is done only once.
    ran = [signals for step in serve() for signals in step.signals if signals]
    engine.ask_ranks(protocol.BeginCensus(sees_layers, all("python-layers" in signals for signals in ran)))
    ranks = engine.ask_ranks(protocol.EndCensus(["prefill" if step.prefilling else "decode" for step in serve()]))
    return Census(
        {phase: Counts.most_of(rank.steps[phase] for rank in ranks) for phase in ranks[0].steps},
        {name: layer for rank in reversed(ranks) for name, layer in rank.layers.items()},
        {name: version for rank in ranks for name, version in rank.libraries.items()},
    )
