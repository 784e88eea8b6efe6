"""On a busy engine, each request gets what it would get alone."""

from dataclasses import replace
from functools import partial
from itertools import permutations

from vllm_conformance.api import (
    FORMS,
    Mistake,
    Reason,
    Request,
    Setup,
    Stage,
    assert_each_distributed_right,
    assert_edges_handled,
    assert_seeds_keep_repeating,
    assert_seeds_repeat,
    assert_served_right,
    edges,
    explore,
    features,
    ignored_option,
    measure,
    read_schedule,
    require,
    requirement,
    ruled_out,
    witness,
    witness_exposes,
)

# So hot that a request which took on a neighbour's truncation shows within its own few tokens.
HOT = {"temperature": 2.0}
# For each field of SamplingParams: what every request sets, and what every other one adds.
# Each is given the tokens that the prompt yields unhindered, one that each other prompt yields, and the
# end-of-sequence token.
FIELDS = {
    "temperature": lambda free, beside, eos: ({}, HOT),
    "top-k": lambda free, beside, eos: (HOT, {"top_k": 2}),
    "top-p": lambda free, beside, eos: (HOT, {"top_p": 0.03}),
    "min-p": lambda free, beside, eos: (HOT, {"min_p": 0.7}),
    "n": lambda free, beside, eos: (HOT, {"n": 3, "abort_after": None}),
    "repetition-penalty": lambda free, beside, eos: ({}, {"repetition_penalty": 0.6}),
    "presence-penalty": lambda free, beside, eos: ({}, {"presence_penalty": -2.0}),
    "frequency-penalty": lambda free, beside, eos: ({}, {"frequency_penalty": -2.0}),
    "logit-bias": lambda free, beside, eos: ({}, {"logit_bias": ((free[0] // 2 + 1, 4.0), (free[0], -10.0))}),
    "allowed-token-ids": lambda free, beside, eos: (
        {},
        {"allowed_token_ids": tuple({3, 4, 5, 6, 7} - {free[0]})},
    ),
    "stop-token-ids": lambda free, beside, eos: ({}, {"stop_token_ids": free[1:3] + beside}),
    "min-tokens": lambda free, beside, eos: ({"stop_token_ids": free[1:3]}, {"min_tokens": 3}),
    "ignore-eos": lambda free, beside, eos: ({"logit_bias": ((eos, 30.0),)}, {"ignore_eos": False}),
}
# These reach the engine as text, and only the suite's own tokenizer gives the same tokens back.
TEXT_FIELDS = {
    "bad-words": lambda free, beside, eos: ({}, {"bad_words": (free[1:3], free[4:5], *zip(beside))}),
    "stop": lambda free, beside, eos: (
        {},
        {"stop": tuple((token,) for token in free[1:3] + beside if token != eos)},
    ),
}


def churn(requests):
    """Stagger, shorten and abort requests, so that rows are freed, refilled and moved while others go on."""
    lengths = (24, 4, 7, 24, 5, 18, 24)
    return [
        replace(
            request,
            max_tokens=lengths[row % 7],
            arrives=row * 2 // 3,
            abort_after=3 if row % 5 == 2 else None,
        )
        for row, request in enumerate(requests)
    ]


def witness_churn(run):
    spans = [(done.steps[0], done.steps[-1]) for done in run.completions]
    first_end = min(end for _, end in spans)
    witness("a request arrived after another had left", any(start > first_end for start, _ in spans))
    witness("requests were served together", any(one[0] <= other[0] < one[1] for one, other in permutations(spans, 2)))


def serve_side_by_side(engine, reference, workloads, field, form):
    """Requests with and without the field share three prompts, so that a leak changes the neighbour's output."""
    unhindered = engine.generate([workloads.request(length, 6) for length in (3, 9, 17)])
    eos = next(iter(reference.checkpoint.eos), 0)
    entries = reference.audit(unhindered)
    schedule = churn([entries[row % 3].completion.request for row in range(24)])
    requests = []
    for row, request in enumerate(schedule):
        free, *others = (entries[(row + shift) % 3].completion.tokens for shift in range(3))
        common, own = field(free, tuple(tokens[2] for tokens in others), eos)
        requests.append(replace(request, **{**workloads.logprobs(form), **common, **(own if row % 2 else {})}))
    run = engine.generate(requests)
    audit = reference.audit(run, [Mistake.NO_PROCESSING])
    assert_served_right(audit)
    assert_each_distributed_right(audit)
    witness_churn(run)
    return audit


def assert_samples_differ(audit):
    samples = [
        (done.row, done.tokens)
        for done in (entry.completion for entry in audit)
        if done.request.n > 1 and len(done.tokens) >= 12
    ]
    copies = len(samples) - len(set(samples))
    require(
        not copies,
        "The samples of one request share their randomness.",
        f"{copies} of {len(samples)} repeat another's 12 or more tokens.",
    )


def assert_field_stays_with_its_request(engine, reference, workloads, field):
    for form in FORMS:
        audit = serve_side_by_side(engine, reference, workloads, field, form)
        outputs = [{entry.completion.tokens for entry in audit if entry.completion.row % 2 == sets} for sets in (0, 1)]
        witness("the field changed an output", outputs[1] - outputs[0])
        assert_samples_differ(audit)


@requirement("field", variants=FIELDS)
def test_field(engine, reference, workloads, variant):
    """The field MUST act on the requests that set it, and on none beside or after them."""
    if variant == "allowed-token-ids" and not workloads.allows(variant):
        raise ruled_out(Reason.DECLARED, variant)
    assert_field_stays_with_its_request(engine, reference, workloads, FIELDS[variant])


@requirement("field", variants=TEXT_FIELDS, where=lambda scope: scope.model.recipe is not None)
def test_text_field(engine, reference, workloads, variant):
    """The field, given as text, MUST act on the requests that set it, and on none beside or after them."""
    if reference.vocabulary.spells_any_text:
        raise ruled_out(Reason.MODEL, "a tokenizer that gives the same tokens back from text")
    assert_field_stays_with_its_request(engine, reference, workloads, TEXT_FIELDS[variant])


@requirement("field", variants=["logprobs", "prompt-logprobs", "logprob-token-ids"])
def test_logprob_field(engine, reference, workloads, variant):
    """Each request MUST get the logprobs that it asked for: no more, no fewer, and its own."""
    if variant == "prompt-logprobs" and not workloads.allows(variant):
        raise ruled_out(Reason.DECLARED, variant)
    most = workloads.logprobs()["logprobs"]

    def field(free, beside, eos):
        count = workloads.between(1, most)
        if variant == "logprob-token-ids":
            tokens = tuple(sorted(set(workloads.tokens(count))))
            return {}, {"logprob_token_ids": tokens, "logprobs": len(tokens)}
        return {}, {variant.replace("-", "_"): count}

    serve_side_by_side(engine, reference, workloads, field, "tokens")
    # Beside neighbours that ask for the top logprobs, too.
    serve_side_by_side(engine, reference, workloads, field, "logprobs")


@requirement("field-seed", needs=["seeds"])
def test_seed_field(engine, reference, workloads):
    """A seeded request MUST give the same tokens in a churning batch as among seeded requests only."""

    def serve(form, round_):
        settings = {"temperature": 1.0, **workloads.logprobs(form)}
        seeds = [48 * round_ + row if row % 3 else None for row in range(48)]
        busy = churn([workloads.request(4, 1, seed=seed, **settings) for seed in seeds])
        busy = [replace(request, abort_after=None) for request in busy]
        run = engine.generate(busy, draw=1 + 2 * round_)
        calm = [replace(request, arrives=0) for request in busy if request.seed is not None]
        witness_churn(run)
        seeded = [entry for entry in reference.audit(run) if entry.completion.request.seed is not None]
        return seeded, reference.audit(engine.generate(calm, draw=2 + 2 * round_))

    for form in FORMS:
        assert_seeds_keep_repeating(partial(serve, form))


def chunk_size(engine):
    engine.require_enabled("chunked-prefill")
    chunk = engine.facts.prefill_chunk
    if chunk + 17 > engine.facts.max_length:
        raise ruled_out(Reason.SIZE, f"a prompt that crosses a chunk of {chunk} tokens")
    return chunk


def require_chunked(holds, chunk):
    require(
        holds,
        ignored_option("chunked prefill"),
        f"The engine is wrong: a step computed more than its chunk of {chunk} prompt tokens.",
    )


@requirement("chunked-prefill", inside=True)
def test_chunked_prefill(engine, reference, workloads):
    """A prompt that is computed in chunks, between other requests' decodes, MUST give what it would give whole."""
    chunk = chunk_size(engine)
    lengths = [5, 9, chunk - 1, chunk + 1, min(2 * chunk + 7, engine.facts.max_length - 20), 30]
    settings = workloads.logprobs(prompt=True)
    run = engine.generate(
        [workloads.request(length, 16, arrives=row, **settings) for row, length in enumerate(lengths)]
    )
    assert_served_right(reference.audit(run))
    require_chunked(any(done.steps[0] > done.request.arrives + 1 for done in run.completions), chunk)
    # The sampler also runs on a prompt's earlier chunks, and what it draws there must leave no trace.
    rows = [
        {"presence_penalty": -2.0, "frequency_penalty": -1.0},
        {"repetition_penalty": 1.5},
        {**HOT, "top_k": 3, "n": 2},
        {**HOT, "top_p": 0.1, "min_p": 0.3},
    ]
    requests = [workloads.request(chunk + 1, 8, **own, **workloads.logprobs(form)) for form in FORMS for own in rows]
    assert_served_right(reference.audit(engine.generate(requests)))


@requirement("chunked-seed", needs=["seeds"], inside=True)
def test_chunked_seed(engine, reference, workloads):
    """A seeded request MUST give the same tokens whether its prompt is computed whole or in chunks."""
    chunk = chunk_size(engine)
    settings = {"temperature": 1.0, **workloads.logprobs()}
    # Each fits a step alone, and none fits beside another.
    requests = [workloads.request(chunk * 2 // 3, 4, seed=row, **settings) for row in range(24)]
    whole = [entry for request in requests for entry in reference.audit(engine.generate([request], draw=1))]
    run = engine.generate(requests, draw=2)
    audit = reference.audit(run)
    assert_served_right(audit)
    assert_seeds_repeat(whole, audit)
    steps = len({done.steps[0] for done in run.completions})
    if steps == len(requests) and "recurrent" in engine.traits and engine.facts.prefix_caching:
        raise ruled_out(Reason.RELEASE, "way to split a recurrent model's cached prompt inside a block")
    require_chunked(steps * chunk >= sum(len(request.prompt) for request in requests), chunk)
    witness("two prompts ended in one step, so one of them was split", steps < len(requests))


@requirement("prefix-cache")
def test_prefix_cache(engine, reference, workloads):
    """A request MUST reuse cached blocks only as far as its whole prefix is the same."""
    engine.require_enabled("prefix-caching")
    block = engine.facts.block_size
    if 2 * block + 30 > engine.facts.max_length:
        raise ruled_out(Reason.SIZE, f"a prompt that crosses two blocks of {block} tokens")
    first, second, other = (workloads.tokens(block) for _ in range(3))
    settings = workloads.logprobs()
    engine.generate([Request(first + second + workloads.tokens(9), 2), Request(other + workloads.tokens(9), 2)])
    prompts = [
        first + second,
        first + second + workloads.tokens(5),
        first + second[:-1] + workloads.tokens(6),
        first + workloads.tokens(1),
        other + second + workloads.tokens(3),
        second + workloads.tokens(3),
    ]
    run = engine.generate([Request(prompt, 8, **settings) for prompt in prompts], keep_prefixes=True)
    assert_served_right(reference.audit(run))
    require(
        any(done.cached_tokens for done in run.completions) or run.counters.get("vllm:prefix_cache_hits"),
        "The engine reused no cached prefix.",
        "The engine is wrong: prefix caching is on, and it had just served the same two blocks.",
    )


@requirement("prefix-keys")
def test_prefix_keys(engine, reference, workloads):
    """A cached prefix MUST serve a request that only samples otherwise, and MUST NOT serve one with another salt."""
    engine.require_enabled("prefix-caching")
    if (block := engine.facts.block_size) + 20 > workloads.reach:
        raise ruled_out(Reason.SIZE, f"a prompt that crosses a block of {block} tokens")
    first = workloads.request(block + 9, 4, salt="one", **workloads.logprobs())
    engine.generate([first])
    sampled = replace(first, max_tokens=6, temperature=1.0, top_k=3, repetition_penalty=1.2)
    for request, may_share in (
        (sampled, True),
        (replace(first, salt="two"), False),
        (replace(first, salt=None), False),
    ):
        run = engine.generate([request], keep_prefixes=True)
        assert_served_right(reference.audit(run))
        shared = bool(run.completions[0].cached_tokens or run.counters.get("vllm:prefix_cache_hits"))
        require(
            shared == may_share,
            "A cached prefix crossed from one salt to another." if shared else "The engine reused no cached prefix.",
            f"The engine is wrong: it had served the same prompt with the salt 'one', and this has {request.salt!r}.",
        )


@requirement("chat", setup=features.TEXT, inside=True)
def test_chat(engine, reference):
    """`LLM.chat` MUST make the same tokens of a conversation as Transformers and the server do."""
    messages = [{"role": role, "content": " Grüße,\n 12 € "} for role in ("user", "assistant", "user")]
    due, made = reference.tokenize(messages), engine.inside.prompt_of_chat(messages)
    require(made == due, "LLM.chat made other tokens of a conversation.", f"The engine is wrong: {made}, not {due}.")
    witness("the conversation became tokens", made)


@requirement("preemption", setup=features.FEW_BLOCKS)
def test_preemption(engine, reference, workloads):
    """A preempted request MUST resume where it was, with its penalties' history and its prompt logprobs."""
    rows = [{}, {"frequency_penalty": -0.5, "repetition_penalty": 1.2}, {"presence_penalty": -2.0}]
    settings = workloads.logprobs(prompt=True)
    edge, room = features.block_edge(engine.facts), engine.facts.max_length
    if edge + 56 > room:
        raise ruled_out(Reason.SIZE, f"a request that outgrows a block of {edge} tokens")
    # A sliding window gives blocks back, so it may take more requests to fill the cache.
    for count in (9, 27, 81):
        lengths = [edge - 38 + 3 * (row % 9) for row in range(count)]
        run = engine.generate(
            [workloads.request(length, 70, **rows[row % 3], **settings) for row, length in enumerate(lengths)]
        )
        audit = reference.audit(run, [Mistake.NO_PROCESSING])
        assert_served_right(audit)
        if run.counters.get("vllm:num_preemptions"):
            break
    witness_exposes(audit, [Mistake.NO_PROCESSING])
    measure("preemptions", run.counters.get("vllm:num_preemptions", 0))
    witness("a request was preempted", run.counters.get("vllm:num_preemptions"))
    # The first six outgrow the cache while the last is between two chunks of its prompt.
    crowd = [workloads.request(edge - 4, 8) for _ in range(6)]
    assert_served_right(reference.audit(engine.generate([*crowd, workloads.request(room - 16, 4, **settings)])))


@requirement("long-decode")
def test_long_decode(engine, reference, workloads):
    """A decode MUST stay right up to the engine's longest sequence, and penalties MUST count all of it."""
    room = workloads.reach
    start = max(0, room - 640)
    rows = {start + 4: {"frequency_penalty": 0.5}, start + 77: {"repetition_penalty": 1.1}}
    # Under these, counts drift far apart while the choice stays among the tokens whose logprobs are known.
    rows |= {start + 9 + row: {"frequency_penalty": penalty} for row, penalty in enumerate((0.23, -0.07, -0.13))}
    run = engine.generate(
        [workloads.request(length, room - length, **own, **workloads.logprobs()) for length, own in rows.items()]
    )
    assert_served_right(reference.audit(run))


@requirement("recycled-state")
def test_recycled_state(engine, reference, workloads):
    """Cache blocks and recurrent state that a finished or aborted request leaves MUST NOT reach the next one."""
    engine.generate([workloads.request(40, 6, abort_after=2 + row) for row in range(8)])
    run = engine.generate(churn([workloads.request(1 + row % 3, 1, **workloads.logprobs()) for row in range(24)]))
    assert_served_right(reference.audit(run))
    witness_churn(run)
    # These take a used block in mid-decode. One wrong slot among so many shows only where it is attended to.
    edge = min(engine.facts.block_size, engine.facts.max_length - 32)
    crossing = [workloads.request(max(1, edge - row % 3), 8, **workloads.logprobs()) for row in range(12)]
    assert_served_right(reference.audit(engine.generate(crossing)))


@requirement("fp8-kv-cache", setup=features.FP8_KV_CACHE)
def test_fp8_kv_cache(engine, reference, workloads):
    """With an fp8 KV cache, the logprobs MUST match a reference that rounds keys and values the same way."""
    # A cache that shrinks its values stretches the logits most after a short prompt.
    lengths = (*[1] * 12, 20, 120, 230)
    requests = [workloads.request(length, 64, **workloads.logprobs()) for length in lengths]
    run = engine.generate(requests)
    assert_served_right(reference.audit(run))
    if engine.facts.kv_cache_bytes_per_value is None:
        pairs = zip(run.completions, engine.boot.plain().generate(requests).completions, strict=True)
        require(
            any(ours.logprobs.values.tobytes() != plain.logprobs.values.tobytes() for ours, plain in pairs),
            ignored_option("fp8-kv-cache"),
            "The engine is wrong: it hides its cache, and gives the same logprobs without the option.",
        )


@requirement(
    "compile-cache",
    setup=Setup("kept-cache", keeps_compile_cache=True),
    where=lambda scope: scope.mode.name == scope.backend.default_mode != scope.backend.baseline,
)
def test_compile_cache(engine, reference, workloads):
    """A boot MUST be right with a compile cache left by another configuration, and MUST load what its own has left."""
    requests = [workloads.request(length, 16, **workloads.logprobs()) for length in (1, 9, 140)]
    epsilons = dict.fromkeys(("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"), 1.0)
    other = engine.boot.again(hf_overrides=epsilons).generate(requests)
    changed = engine.boot.again().generate(requests)
    assert_served_right(reference.audit(changed))
    saved = sum(rank.models_saved for rank in engine.facts.ranks)
    compiles_otherwise = engine.mode.regional or engine.backend.fallback(engine.mode, engine.traits)
    if not saved and (compiles_otherwise or not workloads.allows("compile-cache")):
        raise ruled_out(Reason.DECLARED, f"a model in vLLM's compile cache in mode {engine.mode.name}")
    if not saved and all(rank.declines_compile_cache for rank in engine.facts.ranks):
        raise ruled_out(Reason.MODEL, "code that lets vLLM keep it once it is compiled")
    require(
        saved,
        "The first boot saved nothing in the compile cache.",
        "The engine is wrong, unless the environment turns the cache off: the second boot has nothing to load.",
    )
    # No compiled code can depend on where a user keeps their settings.
    same = engine.boot.again({"XDG_CONFIG_HOME": reference.new_folder()}).generate(requests)
    assert_served_right(reference.audit(same))
    loaded = sum(rank.models_loaded for rank in engine.facts.ranks)
    measure("compiled models loaded from the cache", loaded)
    require(
        loaded >= saved,
        "The second boot did not use the compile cache.",
        f"The engine is wrong: the first boot saved {saved} compiled models, and the second loaded {loaded}.",
    )
    pairs = zip(other.completions, changed.completions, strict=True)
    witness("the other configuration computes something else", any(a.tokens != b.tokens for a, b in pairs))


def assert_handled(engine, reference, workloads, own):
    neighbours = [workloads.request(length, 8, **workloads.logprobs()) for length in (3, 30)]
    assert_edges_handled(engine.generate, reference, own, neighbours)


LIMITS = {"length": edges.of_length, "vocabulary": edges.of_vocabulary, "settings": edges.of_settings}


@requirement(
    "limit", variants=LIMITS, inside=True, stage=Stage.MAY_END_ENGINE, where=lambda scope: bool(scope.model.recipe)
)
def test_limit(engine, reference, workloads, variant):
    """Up to a limit a request MUST be served right. Past it, it MUST be served right or refused, and harm no other."""
    assert_handled(engine, reference, workloads, list(LIMITS[variant](workloads, engine.facts)))


CONFLICTS = dict.fromkeys(("stop", "eos", "ban"), features.PLAIN)
CONFLICTS |= dict.fromkeys(("short-constraint", "masked-constraint"), features.TEXT)


@requirement(
    "conflict",
    variants=CONFLICTS,
    setup=CONFLICTS,
    needs=["allowed-token-ids"],
    inside=True,
    stage=Stage.MAY_END_ENGINE,
)
def test_conflict(engine, reference, workloads, variant):
    """A request whose fields leave no token to choose MUST be refused or end early, and never get a forbidden token."""
    own = edges.in_conflict(workloads, reference.vocabulary, next(iter(engine.checkpoint.eos), 0))
    if variant not in own:
        raise ruled_out(Reason.MODEL, "a tokenizer that can spell the request")
    assert_handled(engine, reference, workloads, [own[variant]])


@requirement("explore")
def test_explore(engine, reference, workloads, run_options, known_triggers):
    """With `--explore N`: each of N drawn schedules MUST be served right. No profile includes this."""
    explore(
        workloads,
        run_options["explore"],
        lambda requests: assert_served_right(reference.audit(engine.generate(requests))),
        known_triggers.explain,
    )


@requirement("replay")
def test_replay(engine, reference, workloads, run_options):
    """With `--replay FILE`: the saved schedule MUST be served right. No profile includes this."""
    requests = read_schedule(run_options["replay"])
    workloads.require_fit(requests)
    assert_served_right(reference.audit(engine.generate(requests)))
