"""The engine computes the model that Transformers computes, in every mode."""

from vllm_conformance.api import (
    Request,
    Stage,
    assert_agrees_with_baseline,
    assert_agrees_with_itself,
    assert_logprobs_match,
    assert_served_right,
    for_models_that_are,
    note,
    requirement,
    witness,
)

DECODE = 24


def across_edges(engine, workloads):
    """For each edge, a prompt that crosses it, one that ends on it, and one that crosses it while decoding.

    An engine that was made longer than the suite's own also gets a prompt of that length.
    """
    room = workloads.reach - DECODE
    lengths = {1, 2, 13, min(400, room)}
    for name, edge in workloads.edges().items():
        if edge + 5 <= room:
            lengths |= {edge + 5, edge, max(1, edge - DECODE // 2)}
        note(f"{'crosses' if edge + 5 <= room else 'does not reach'} the {name} of {edge} tokens")
    settings = workloads.logprobs(prompt=True)
    longest = [room] if room > 640 else []
    note(f"reaches token {max(*lengths, *longest) + DECODE}")
    return tuple(
        workloads.request(length, DECODE, **settings) for length in sorted(lengths) * workloads.scale + longest
    )


def audited(engine, requests):
    return engine.once(requests, lambda: engine.reference.audit(engine.generate(requests)))


@requirement("prompt", needs=["prompt-logprobs"])
def test_prompt(engine, workloads):
    """At every prompt position, the logprobs MUST match the fp32 reference within the dtype's own noise."""
    assert_logprobs_match(audited(engine, across_edges(engine, workloads)), "prompt")


@requirement("decode")
def test_decode(engine, workloads):
    """At every decoded position, the logprobs MUST match the fp32 reference within the dtype's own noise."""
    audit = audited(engine, across_edges(engine, workloads))
    assert_logprobs_match(audit, "decode")
    witness("the model said many things", len({token for entry in audit for token in entry.completion.tokens}) > 8)


@requirement("tokens")
def test_tokens(engine, reference, workloads):
    """With no logprobs asked for, each greedy token MUST be the reference's best, or tie with it within noise."""
    edges = [edge for edge in workloads.edges().values() if edge + 2 * DECODE <= workloads.reach]
    lengths = [1, 5, 13, *(max(1, edge - DECODE) for edge in edges), *(edge + 3 for edge in edges)]
    run = engine.generate([workloads.request(length, 2 * DECODE - 3) for length in lengths * workloads.scale])
    assert_served_right(reference.audit(run))


@requirement("itself", needs=["prompt-logprobs"], where=for_models_that_are("unreferenced"), inside=True)
def test_itself(engine, workloads):
    """Where Transformers has no such model, a batch in any mode MUST agree with eager on each of its texts alone.

    Alone, a text is one prompt, which is cut into other chunks. A fault that all these share goes unseen.
    """
    note("weaker than the other checks: Transformers has no such model, so it is only held to itself")
    together = engine.generate(across_edges(engine, workloads)).completions
    other = engine.boot.baseline() if engine.backend.baseline else engine
    whole = (Request(done.request.prompt + done.tokens, 1, prompt_logprobs=0) for done in together)
    assert_agrees_with_itself(together, [other.generate([each]).completions[0] for each in whole], engine.dtype)


def has_baseline(scope):
    """Where a backend's eager mode has a dtype of its own, the reference alone judges the other modes."""
    baseline = scope.backend.baseline
    if baseline in (None, scope.mode.name):
        return False
    served = scope.backend.mode(baseline).dtypes or scope.backend.dtypes
    return set(scope.mode.dtypes or scope.backend.dtypes) <= set(served)


@requirement(
    "eager",
    stage=Stage.NEEDS_BASELINE,
    inside=True,
    where=has_baseline,
)
def test_eager(engine, workloads):
    """A mode MUST be as close to the reference as eager is, and MUST agree with eager where their contexts agree."""
    requests = across_edges(engine, workloads)
    audit = audited(engine, requests)
    assert_agrees_with_baseline(
        audit, audited(engine.boot.baseline(), requests), engine.mode.name, engine.backend.baseline
    )
