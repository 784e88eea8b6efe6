"""Speculative decoding gains speed and changes nothing else."""

from vllm_conformance.api import (
    FORMS,
    Mistake,
    Request,
    Setup,
    Stage,
    assert_distributed_right,
    assert_drafts_right,
    assert_served_right,
    features,
    has_enough_drafts,
    measure,
    requirement,
    witness,
    witness_exposes,
)

METHODS = {"ngram": features.NGRAM, "draft": features.DRAFT_MODEL}
DRAFTERS = {"draft": features.DRAFT_MODEL, "eagle": features.EAGLE, "eagle3": features.EAGLE3, "mtp": features.MTP}
# The models that the suite can build each for.
DRAFTS_FOR = {"draft": "llama", "eagle": "llama", "eagle3": "qwen2", "mtp": "qwen2"}
# How often a drafter is right depends on the seed of its weights, so some need more traffic than others.
MOST_ROUNDS = 8


def speculate(engine, reference, workloads, rows, mistakes=()):
    """Prompts are the model's own output, so that an n-gram's continuation is sometimes the model's too."""
    count, context, length, copies = (12, 60, 48, workloads.scale)
    starts = tuple(workloads.request(2, context) for _ in range(count))
    own = engine.once(starts, lambda: [entry.completion.tokens for entry in reference.audit(engine.generate(starts))])
    prompts = own * copies
    runs = [
        engine.generate(
            [
                Request(prompt, length, arrives=row, **rows[row % len(rows)], **workloads.logprobs(form))
                for row, prompt in enumerate(prompts)
            ],
            draw=draw,
        )
        for draw, form in enumerate(FORMS)
    ]
    audit = [entry for run in runs for entry in reference.audit(run, mistakes)]
    assert_served_right(audit)
    if any(row.get("temperature") for row in rows):
        assert_distributed_right(audit)
    witness_exposes(audit, mistakes)
    drafted, accepted = (
        sum(run.counters.get(f"vllm:spec_decode_num_{kind}_tokens", 0) for run in runs)
        for kind in ("draft", "accepted")
    )
    measure("drafted tokens", drafted)
    measure("accepted tokens", accepted)
    witness("drafts were both accepted and rejected", 0 < accepted < drafted)


@requirement("limit", variants=METHODS, setup=METHODS, stage=Stage.MAY_END_ENGINE, inside=True)
def test_limit(engine, reference, workloads):
    """Drafts that would reach past the engine's length limit MUST NOT change or end an output that stops there."""
    usable = workloads.longest
    # A prompt that repeats itself gives an n-gram drafter something to propose.
    prompts = [(workloads.tokens(7) * usable)[: usable - room] for room in range(1, 9)]
    run = engine.generate([Request(prompt, usable - len(prompt), **workloads.logprobs()) for prompt in prompts])
    assert_served_right(reference.audit(run))
    # An engine may rightly draft nothing so near its limit, and it must be seen to speculate.
    speculate(engine, reference, workloads, [{}])


@requirement("greedy", variants=METHODS, setup=METHODS)
def test_greedy(engine, reference, workloads):
    """Greedy tokens and their logprobs MUST be the model's own."""
    speculate(engine, reference, workloads, [{}])


def reward_accepted_drafts(engine, reference, workloads):
    """A draft model knows of no penalty, so its drafts are accepted mostly while an output is still short."""
    count = 96 * workloads.scale
    run = engine.generate([workloads.request(3, 8, presence_penalty=-2.0) for _ in range(count)])
    assert_served_right(reference.audit(run))


@requirement("penalties", variants=METHODS, setup=METHODS)
def test_penalties(engine, reference, workloads, variant):
    """Penalties MUST count the drafts accepted earlier in the same step, and no rejected one."""
    rows = [
        {"frequency_penalty": -0.3},
        {"presence_penalty": 1.5},
        {},
        {"repetition_penalty": 0.8, "frequency_penalty": 0.6},
        # The output repeats itself, so drafts are accepted, until one more repeat turns the choice.
        {"presence_penalty": -2.0, "frequency_penalty": 1.0},
    ]
    if workloads.allows("allowed-token-ids"):
        # Few tokens take turns, so n-grams recur, and each accepted draft decides the next choice.
        rows.append({"allowed_token_ids": workloads.tokens(3), "frequency_penalty": 2.0})
    speculate(engine, reference, workloads, rows, [Mistake.NO_PROCESSING])
    if variant == "draft":
        reward_accepted_drafts(engine, reference, workloads)


@requirement("sampled", variants=METHODS, setup=METHODS)
def test_sampled(engine, reference, workloads):
    """Sampled tokens MUST follow the model's own distribution."""
    speculate(engine, reference, workloads, [{"temperature": 0.6}, {"temperature": 1.0}])


@requirement("mixed", variants=METHODS, setup=METHODS)
def test_mixed(engine, reference, workloads):
    """A greedy request MUST stay greedy beside sampled ones."""
    speculate(engine, reference, workloads, [{"temperature": 0.8}, {}])


@requirement("top-k", variants=METHODS, setup=METHODS)
def test_top_k(engine, reference, workloads):
    """Sampled tokens MUST keep to top-k, accepted drafts among them."""
    speculate(engine, reference, workloads, [{"temperature": 0.7, "top_k": 5}, {"temperature": 1.2, "top_k": 3}])


@requirement("top-p", variants=METHODS, setup=METHODS)
def test_top_p(engine, reference, workloads):
    """Sampled tokens MUST keep to top-p, accepted drafts among them."""
    speculate(engine, reference, workloads, [{"temperature": 1.0, "top_p": 0.5}, {"temperature": 0.7, "top_p": 0.8}])


def drafted_requests(engine, workloads):
    block, chunk = engine.facts.block_size, engine.facts.prefill_chunk or 192
    prefix = workloads.tokens(min(2 * block + 5, workloads.reach - 80))
    lengths = (1, 2, 9, 30, max(1, block - 20), min(chunk + 9, workloads.reach - 64))
    prompts = [*map(workloads.tokens, lengths * 4 * workloads.scale), *(prefix + workloads.tokens(3) for _ in range(3))]
    return [
        Request(prompt, (64, 24, 48)[row % 3], arrives=2 * row, **workloads.logprobs(FORMS[row % 2]))
        for row, prompt in enumerate(prompts)
    ]


@requirement(
    "drafts",
    variants=DRAFTERS,
    setup={name: Setup.of([feature], predictable=name != "draft") for name, feature in DRAFTERS.items()},
    where=lambda scope: scope.model.name == DRAFTS_FOR[scope.variant],
    inside=True,
)
def test_drafts(engine, reference, workloads, variant):
    """The output MUST be the model's own, and each draft the reference drafter's, whatever was accepted before it."""
    completions, leads = [], []
    for _ in range(MOST_ROUNDS):
        run = engine.generate(drafted_requests(engine, workloads))
        assert_served_right(reference.audit(run))
        completions += run.completions
        leads += reference.draft_leads(run, variant, features.DRAFTED_TOKENS)
        if has_enough_drafts(completions, leads):
            break
    assert_drafts_right(completions, leads)


@requirement("logprob-token-ids", variants=["ngram"], setup=METHODS, stage=Stage.MAY_END_ENGINE)
def test_logprob_token_ids(engine, reference, workloads):
    """A request MUST get the logprobs of the tokens that it names, at accepted drafts too."""
    named = {"logprob_token_ids": tuple(sorted(set(workloads.tokens(4))))}
    settings = {"presence_penalty": -2.0, "logprobs": len(named["logprob_token_ids"]), **named}
    assert_served_right(reference.audit(engine.generate([workloads.request(5, 24, **settings) for _ in range(4)])))
