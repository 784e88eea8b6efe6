"""Every row of a batch is right, whatever the batch's size."""

from vllm_conformance.api import (
    FORMS,
    Reason,
    Request,
    assert_served_right,
    features,
    ignored_option,
    note,
    require,
    require_together,
    requirement,
    ruled_out,
    serve_together,
    witness,
)

STATE_CACHES = {mode: features.state_cache(mode) for mode in ("align", "all")}


def near_block_end(engine):
    """A prompt length from which a short decode enters a new block."""
    return max(1, min(engine.facts.block_size, engine.facts.max_length - 32) - 4)


def serve_each_alone(engine, reference, workloads, lengths):
    runs = [
        engine.generate([workloads.request(length, 24, **workloads.logprobs(form))])
        for length in lengths
        for form in FORMS
    ]
    assert_served_right([entry for run in runs for entry in reference.audit(run)])
    witness("each decoded alone", all(run.decode_batch_sizes - {0} == {1} for run in runs if run.steps))


@requirement("single")
def test_single(engine, reference, workloads):
    """A request that is alone from the start MUST decode correctly."""
    serve_each_alone(engine, reference, workloads, [7, near_block_end(engine)])


@requirement("one-token-prompt")
def test_one_token_prompt(engine, reference, workloads):
    """A one-token prompt, whose prefill looks like a decode, MUST be served correctly after other requests."""
    engine.generate([workloads.request(30, 4) for _ in range(4)])
    serve_each_alone(engine, reference, workloads, [1, 1])


def keeps_state(scope):
    kinds = scope.model.recipe.config.get("layer_types", ()) if scope.model.recipe else ()
    return bool({"mamba", "linear_attention"} & set(kinds)) and scope.in_plainest_mode


@requirement("reused-state", setup=features.REUSED_BLOCKS, where=keeps_state)
def test_reused_state(engine, reference, workloads):
    """A one-token prompt MUST start from an empty recurrent state, though every block has held another request's."""
    engine.generate([workloads.request(30, 2) for _ in range(engine.facts.kv_cache_blocks)])
    serve_each_alone(engine, reference, workloads, [1, 2])


@requirement("cached-state", variants=STATE_CACHES, setup=STATE_CACHES, where=keeps_state)
def test_cached_state(engine, reference, workloads):
    """In each mode of the prefix cache that vLLM accepts, a recurrent model MUST resume from a cached state rightly."""
    block = engine.facts.block_size
    if block + 40 > workloads.reach:
        raise ruled_out(Reason.SIZE, f"a prompt that crosses a block of {block} tokens")
    prefix = workloads.tokens(min(2, (workloads.reach - 40) // block) * block)
    requests = [Request(prefix + workloads.tokens(extra), 12, **workloads.logprobs()) for extra in (9, 1, 20)]
    runs = [engine.generate([request], keep_prefixes=True) for request in requests]
    assert_served_right([entry for run in runs for entry in reference.audit(run)])
    witness("a state came from the cache", any(run.completions[0].cached_tokens for run in runs))


@requirement("drain", inside=True)
def test_drain(engine, reference, workloads):
    """When a batch drains to one request, that one MUST go on correctly, from whichever row it had."""
    if engine.facts.asked["max_num_seqs"] < 4:
        raise ruled_out(Reason.SIZE, "a batch of 4 sequences")
    runs = [
        serve_together(
            engine,
            [workloads.request(5 + row, 24 if row == last else 3 + row, **workloads.logprobs()) for row in range(4)],
        )
        for last in (0, 2, 3)
    ]
    assert_served_right([entry for run in runs for entry in reference.audit(run)])
    for run in runs:
        require_together(engine, run)
        witness("each batch shrank to one", [step.decoding for step in run.steps if step.decoding][-1] == 1)


def serve_batches_of(engine, reference, workloads, sizes):
    facts, runs = engine.facts, []
    for size in sizes:
        # The first row holds live state in two blocks, which is what a padding row tends to overwrite.
        lengths = [near_block_end(engine), *(workloads.between(1, 4) for _ in range(size - 1))]
        steps = max(7, workloads.steps_to_fill(lengths))
        batch = [workloads.request(length, steps, **workloads.logprobs()) for length in lengths]
        runs.append(serve_together(engine, batch))
    assert_served_right([entry for run in runs for entry in reference.audit(run)])
    require(
        facts.max_sequences >= sizes[-1],
        ignored_option("max_num_seqs"),
        f"The engine is wrong: it takes {facts.max_sequences} sequences, and its backend declares no such limit.",
    )
    for run in runs:
        require_together(engine, run)


@requirement("around", variants=["8", "16", "32", "64"], inside=True)
def test_around(engine, reference, workloads, variant):
    """At this batch size, and one either side of it, every row MUST be right, whatever its place and neighbours."""
    most = engine.facts.asked["max_num_seqs"]
    sizes = [size for size in range(int(variant) - 1, int(variant) + 2) if size <= most]
    if not sizes:
        raise ruled_out(Reason.SIZE, f"a batch of more than {most} sequences")
    serve_batches_of(engine, reference, workloads, sizes)


@requirement("configured", inside=True)
def test_configured(engine, reference, workloads):
    """Every row MUST be right in the engine's largest batch, and at and just past the sizes of its captured graphs."""
    most = engine.facts.max_sequences
    captured = sorted(size for size in engine.facts.capture_sizes if size < most)
    # Of many sizes, the largest and five more.
    spread = captured[:: -max(1, -(-len(captured) // 6))]
    sizes = sorted({most, *spread, *(size + 1 for size in spread)})
    note(f"batches of {', '.join(map(str, sizes))}")
    serve_batches_of(engine, reference, workloads, sizes)


@requirement("max-num-seqs-1", setup=features.ONE_SEQUENCE)
def test_max_num_seqs_1(engine, reference, workloads):
    """With `max_num_seqs=1`, the engine MUST boot, and MUST serve queued requests correctly."""
    lengths = (9, 1, near_block_end(engine), 210)
    run = engine.generate([workloads.request(length, 12, **workloads.logprobs()) for length in lengths])
    assert_served_right(reference.audit(run))
    witness("the requests decoded", any(step.decoding for step in run.steps))
