"""An engine that has served for long is as it was at the start."""

from dataclasses import replace

from vllm_conformance.api import (
    Request,
    Stage,
    assert_nothing_compiled,
    assert_served_right,
    features,
    measure,
    require_none,
    requirement,
    witness,
)

ROUNDS, ROWS, WARMING_ROUNDS = 16, 128, 4
SETTINGS = [
    {},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {},
    {"temperature": 1.0, "top_k": 5},
    {"n": 2, "temperature": 1.0, "top_p": 0.5},
]
# What each kind may grow by for each request. Less than one object lets a cache of rare shapes fill, and no leak.
LEEWAY = {"objects and entries": 0.1, "bytes of tensors": 64, "open files": 0.002, "threads": 0.002, "blocks": 0}


def mixed_load(engine, workloads):
    """Requests come and go, share prefixes, are aborted, and outgrow their blocks."""
    edge = min(features.block_edge(engine.facts), workloads.reach - 24)
    shared, requests = workloads.tokens(edge), []
    for row in range(ROWS):
        prompt = shared[: edge - row % 3] if row % 8 == 0 else workloads.tokens(workloads.between(1, 12))
        settings = SETTINGS[row % 5] | (workloads.logprobs() if row % 3 == 0 else {})
        abort_after = 2 if row % 7 == 3 and "n" not in settings else None
        requests.append(
            Request(prompt, workloads.between(3, 9), arrives=row // 12, abort_after=abort_after, **settings)
        )
    return [workloads.within_warmup(request) for request in requests]


def long_service(engine, workloads):
    def serve():
        runs, held = [], []
        for turn in range(WARMING_ROUNDS + ROUNDS * workloads.scale):
            if turn == WARMING_ROUNDS:
                engine.inside.compilations()
                held.append(engine.inside.holdings())
            runs.append(engine.generate(mixed_load(engine, workloads), draw=turn, keep_prefixes=True))
        return runs[WARMING_ROUNDS:], engine.inside.compilations(), [*held, engine.inside.holdings()]

    return engine.once("long service", serve)


@requirement("answers", setup=features.REUSED_BLOCKS, inside=True)
def test_answers(engine, reference, workloads):
    """Over thousands of requests, with aborts and preemption, the answers MUST stay right."""
    runs, _, _ = long_service(engine, workloads)
    measure("requests", ROWS * len(runs))
    for run in (*(replace(each, completions=each.completions[::5]) for each in runs[:-1:4]), runs[-1]):
        assert_served_right(reference.audit(run))
    witness("a request was preempted", any(run.counters.get("vllm:num_preemptions") for run in runs))


@requirement("recompile", setup=features.REUSED_BLOCKS, inside=True)
def test_recompile(engine, workloads):
    """Once it has served some hundreds of such requests, thousands more MUST compile nothing."""
    engine.inside.require_warmup()
    _, compiled, _ = long_service(engine, workloads)
    assert_nothing_compiled(compiled, "A long service compiled", engine.inside.blind_probes)


@requirement("holdings", setup=features.REUSED_BLOCKS, inside=True)
def test_holdings(engine, workloads):
    """Afterwards it MUST hold no more blocks, tensors, objects, files or threads than before."""
    runs, _, (before, after) = long_service(engine, workloads)
    growth = {kind: after.get(kind, 0) - before.get(kind, 0) for kind in LEEWAY}
    for kind in growth:
        measure(f"growth in {kind}", growth[kind])
    leaks = {kind: count for kind, count in growth.items() if count > LEEWAY[kind] * ROWS * len(runs)}
    lines = (f"It holds {count:,} more {kind} after {ROWS * len(runs):,} requests." for kind, count in leaks.items())
    require_none(leaks, "The engine leaks", *lines)
    witness("its holdings were counted", before["objects and entries"])


@requirement("second-engine", inside=True, stage=Stage.ENDS_ENGINE)
def test_second_engine(engine, reference, workloads):
    """An engine that boots in a process in which another has served and shut down MUST be right."""
    requests = [workloads.request(length, 12, **workloads.logprobs()) for length in (1, 9, 140)]
    engine.generate(requests)
    try:
        engine.boot.in_its_process()
        run = engine.generate(requests)
    finally:
        engine.boot.stop()
    assert_served_right(reference.audit(run))
