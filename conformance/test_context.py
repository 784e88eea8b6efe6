"""The engine is right at its longest sequences, in its largest batches, and with its cache full.

Sequences cross each power of two up to 8,192, up to 32,768 in `release`, or up to the length that the arguments set.
"""

from dataclasses import replace

from vllm_conformance.api import (
    Reason,
    Request,
    Setup,
    Stage,
    assert_nothing_compiled,
    assert_right_at_each_length,
    assert_served_right,
    features,
    ignored_option,
    measure,
    note,
    require,
    require_together,
    requirement,
    ruled_out,
    serve_together,
    witness,
)

LARGE = Setup("large", large=True)
SCARCE = Setup("scarce-cache", large=True, features=(features.SCARCE_CACHE,))
# Enough positions that some of them attend to any one block.
DECODE = 128
SHORTEST = 1024
ROWS = (256, 512)


def long_requests(engine, workloads, decode=DECODE, **settings):
    """One text, cut just before each power of two and at the engine's limit. The longest request comes last."""
    asked, length = engine.facts.asked["max_model_len"], workloads.longest
    if length < SHORTEST and (asked < SHORTEST or not engine.facts.ranks):
        raise ruled_out(Reason.SIZE, f"a long context: it takes {length} tokens")
    require(
        engine.facts.max_length >= asked or not engine.facts.ranks,
        ignored_option("max_model_len"),
        f"The engine is wrong: it takes {engine.facts.max_length} tokens, and it was asked for {asked}.",
    )
    measure("longest sequence", length)
    text = workloads.tokens(length - decode)
    edges = {2**power for power in range(9, length.bit_length())} | set(workloads.edges().values())
    cuts = sorted(edge - decode // 4 for edge in edges if 2 * DECODE <= edge <= len(text))
    return [Request(text[:cut], decode, **settings) for cut in (*cuts, len(text))]


def long_audit(engine, reference, workloads):
    def serve():
        *shorter, longest = long_requests(engine, workloads, **workloads.logprobs())
        longest = Request(longest.prompt, DECODE, **workloads.logprobs(prompt=True))
        return reference.audit(engine.generate([longest, *shorter]))

    return engine.once("long", serve)


@requirement("prompt", setup=LARGE, needs=["prompt-logprobs"])
def test_prompt(engine, reference, workloads):
    """At every position of the longest prompt, the logprobs MUST match the reference."""
    assert_right_at_each_length(long_audit(engine, reference, workloads))


@requirement("decode", setup=LARGE)
def test_decode(engine, reference, workloads):
    """A decode that crosses a power of two, or that ends at the engine's limit, MUST match the reference."""
    audit = long_audit(engine, reference, workloads)
    decodes = [entry.without_prompt() for entry in audit]
    assert_served_right(decodes)
    for entry in sorted(decodes, key=lambda entry: len(entry.completion.request.prompt)):
        assert_served_right([entry])


UNLIKE = {
    "groups": Setup.of([features.THREADS], large=True),
    "one-cache": Setup.of([features.THREADS, features.ONE_CACHE], large=True),
}


def has_two_kinds_of_attention(scope):
    kinds = scope.model.recipe.config.get("layer_types", ()) if scope.model.recipe else ()
    return {*kinds} == {"sliding_attention", "full_attention"}


@requirement("unlike-layers", variants=UNLIKE, setup=UNLIKE, where=has_two_kinds_of_attention, inside=True)
def test_unlike_layers(engine, reference, workloads):
    """Where layers differ in their window or their heads, work that is split over threads MUST use each layer's own."""
    text, settings = workloads.tokens(min(2000, workloads.longest - 32)), workloads.logprobs()
    for lengths in ([len(text)], [len(text) // 2, 300, 7]):
        assert_served_right(reference.audit(engine.generate([Request(text[:cut], 32, **settings) for cut in lengths])))


def large_batches(engine, workloads, **settings):
    facts = engine.facts
    most = min(facts.asked["max_num_seqs"], (facts.kv_cache_blocks or ROWS[-1] + 1) - 1)
    if most < ROWS[0]:
        raise ruled_out(Reason.SIZE, f"a batch of more than {most} sequences")
    require(
        facts.max_sequences >= most,
        ignored_option("max_num_seqs"),
        f"The engine is wrong: it takes {facts.max_sequences} sequences, and its backend declares no such limit.",
    )
    sizes = sorted({min(most, size) for rows in ROWS for size in (rows, rows + 1)} | {most})
    note(f"batches of {', '.join(map(str, sizes))}")
    rows = [{}, {"repetition_penalty": 1.3}, {}, {"frequency_penalty": -1.0}, {"temperature": 1.0, "top_k": 3}]
    # With so many rows, some would pass the limit for a request by one unlucky position if they had only a few.
    steps = max(12, workloads.steps_to_fill([4] * most))
    return [
        [workloads.request(workloads.between(1, 4), steps, **rows[row % 5], **settings) for row in range(size)]
        for size in sizes
    ]


@requirement("large-batch", setup=LARGE, inside=True)
def test_large_batch(engine, reference, workloads):
    """In batches of 256 and of 512, every row MUST be right, with its own sampling settings."""
    for batch in large_batches(engine, workloads, **workloads.logprobs()):
        run = serve_together(engine, batch)
        assert_served_right(reference.audit(run))
        require_together(engine, run)


@requirement(
    "real-sizes",
    setup=[features.THOUSAND_ROWS, features.THREADS],
    where=lambda scope: scope.model.name.endswith("-real-sizes"),
    inside=True,
)
def test_real_sizes(engine, reference, workloads):
    """With a real vocabulary and real numbers of heads and experts, a batch of over 1,024 rows MUST be right."""
    batch = [workloads.request(1 + row % 2, 3, **workloads.logprobs()) for row in range(features.MOST_ROWS)]
    run = serve_together(engine, batch)
    # An offset or a grid that is too small fails from some row on, and the reference is slow at this vocabulary.
    assert_served_right(reference.audit(replace(run, completions=run.completions[::-17])))
    require_together(engine, run)


def more_than_fits(engine, workloads, **settings):
    """Requests for more blocks than there are. Most have just entered their last, and the others are near its end."""
    facts, window = engine.facts, engine.checkpoint.window
    block, blocks = facts.block_size, facts.kv_cache_blocks
    each = -(-blocks // facts.max_sequences)
    lengths = [
        each * block - 8 if row % 4 == 0 else (each - 1) * block + 2 for row in range(blocks * 11 // 10 // each + 1)
    ]
    steps = 12 + workloads.steps_to_fill(lengths[: facts.max_sequences])
    if each * block > (window or facts.max_length) or each * block + steps > facts.max_length:
        raise ruled_out(Reason.SIZE, f"a batch that fills its cache: it takes {facts.max_sequences} sequences")
    return [workloads.request(length, steps, **settings) for length in (facts.max_length - steps, *lengths)]


@requirement("full-cache", setup=SCARCE)
def test_full_cache(engine, reference, workloads):
    """When requests hold every block of the cache, each MUST still get what it would get alone."""
    run = engine.generate(more_than_fits(engine, workloads, **workloads.logprobs()))
    assert_served_right(reference.audit(run))
    measure("preemptions", run.counters.get("vllm:num_preemptions", 0))
    witness("the cache ran out", run.counters.get("vllm:num_preemptions"))


@requirement(
    "recompile",
    variants=["long", "large-batch", "full-cache"],
    setup={"long": LARGE, "large-batch": LARGE, "full-cache": SCARCE},
    stage=Stage.UNTOUCHED_ENGINE,
    inside=True,
)
def test_recompile(engine, workloads, variant):
    """Once a small batch has been served, these shapes MUST compile nothing: the warmup's buckets reach them."""
    engine.inside.require_warmup()
    if variant == "long":
        batches = [[request] for request in long_requests(engine, workloads, decode=16)]
    else:
        batches = large_batches(engine, workloads) if variant == "large-batch" else [more_than_fits(engine, workloads)]
    # What a kind of request compiles at any size is for `recompile` to report.
    for rows in (1, 5):
        engine.generate([Request(request.prompt[:9], **request.settings()) for request in batches[0][:rows] * 2][:rows])
    engine.inside.compilations()
    for batch in batches:
        if variant == "large-batch":
            serve_together(engine, batch)
        else:
            engine.generate(batch, keep_prefixes=True)
    assert_nothing_compiled(engine.inside.compilations(), "Large shapes compiled", engine.inside.blind_probes)
