"""Speculative decoding changes the speed and nothing else."""

from vllm_conformance.api import (
    FORMS,
    Mistake,
    Request,
    assert_distributed_right,
    assert_served_right,
    features,
    measure,
    requirement,
    witness,
    witness_exposes,
)

METHODS = {"ngram": features.NGRAM, "draft": features.DRAFT_MODEL}


def speculate(engine, reference, workloads, rows, mistakes=()):
    """Prompts are the model's own output, so that an n-gram's continuation is sometimes the model's too."""
    own = engine.generate([workloads.request(2, 60) for _ in range(12)])
    prompts = [entry.completion.tokens for entry in reference.audit(own)] * workloads.scale
    runs = [
        engine.generate(
            [
                Request(prompt, 48, arrives=row, **rows[row % len(rows)], **workloads.logprobs(form))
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


@requirement("greedy", variants=METHODS, setup=METHODS)
def test_greedy(engine, reference, workloads):
    """Greedy tokens and their logprobs MUST be the model's own."""
    speculate(engine, reference, workloads, [{}])


@requirement("penalties", variants=METHODS, setup=METHODS)
def test_penalties(engine, reference, workloads):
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
