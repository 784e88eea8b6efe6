"""Penalties and sampling follow their definitions.

The `logprobs` form judges the sampler by the engine's own logprobs, and is exact. The `tokens` form asks for none,
and judges it by the reference, within noise.
"""

from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from vllm_conformance.api import (
    FORMS,
    Mistake,
    Request,
    assert_distributed_right,
    assert_each_distributed_right,
    assert_seeds_keep_repeating,
    assert_seeds_repeat,
    assert_served_right,
    note,
    pooled_tally,
    require,
    requirement,
    witness,
    witness_exposes,
)

# With logprobs, the exact supports of top-p and min-p pin the temperature down too.
TEMPERATURE_ERROR = {"tokens": 0.05, "logprobs": 0.12}
MOST_ROUNDS = 40
MOST_PENALTY_ROUNDS = 8
FALSE_ALARMS = 1e-7


def assert_rows_penalised(engine, reference, workloads, form, rows, *mistakes, longest=50):
    """Prompts and histories are of unequal length, since the rows arrive one step apart.

    Rounds go on until each mistake would have shown.
    """
    audit = []
    count, length = 12 * workloads.scale, 40
    for _ in range(MOST_PENALTY_ROUNDS):
        requests = [
            workloads.request(
                longest if row == 2 else workloads.between(2, 50),
                length,
                arrives=row % 8,
                **settings,
                **workloads.logprobs(form),
            )
            for row, settings in enumerate(islice(cycle(rows), count))
        ]
        audit += reference.audit(engine.generate(requests), mistakes)
        assert_served_right(audit)
        if set(mistakes) <= {mistake for entry in audit for mistake in entry.exposes}:
            break
    witness_exposes(audit, mistakes)


def assert_penalised(engine, reference, requests, *mistakes):
    audit = reference.audit(engine.generate(requests), mistakes)
    assert_served_right(audit)
    witness_exposes(audit, mistakes)


@requirement("repetition-penalty", variants=FORMS)
def test_repetition_penalty(engine, reference, workloads, variant):
    """A repetition penalty MUST apply to every token of the prompt and of the output so far, and to no other."""
    rows = [{"repetition_penalty": penalty} for penalty in (1.1, 1.3, 2.0, 0.85)]
    mistakes = (Mistake.REPETITION_SKIPS_PROMPT, Mistake.REPETITION_SKIPS_OUTPUT, Mistake.NO_PROCESSING)
    longest = min(400, engine.facts.max_length - 40)
    assert_rows_penalised(engine, reference, workloads, variant, rows, *mistakes, longest=longest)


@requirement("presence-penalty", variants=FORMS)
def test_presence_penalty(engine, reference, workloads, variant):
    """A presence penalty, of either sign, MUST be subtracted once from each token of the output, not of the prompt."""
    rows = [{"presence_penalty": penalty} for penalty in (0.5, 2.0, -1.0, -2.0)]
    mistakes = (Mistake.NO_PROCESSING, Mistake.PROMPT_IS_COUNTED, Mistake.PRESENCE_GROWS)
    assert_rows_penalised(engine, reference, workloads, variant, rows, *mistakes)


@requirement("frequency-penalty", variants=FORMS)
def test_frequency_penalty(engine, reference, workloads, variant):
    """A frequency penalty, of either sign, MUST be subtracted for each use of a token in the output, not the prompt."""
    rows = [{"frequency_penalty": penalty} for penalty in (0.4, 2.0, -0.4, -1.0)]
    mistakes = (Mistake.NO_PROCESSING, Mistake.PROMPT_IS_COUNTED, Mistake.FREQUENCY_IS_FLAT)
    assert_rows_penalised(engine, reference, workloads, variant, rows, *mistakes)


@requirement("penalties-together", variants=FORMS)
def test_penalties_together(engine, reference, workloads, variant):
    """Each row MUST get its own penalties, the repetition penalty first; a row without any MUST get none.

    This holds alone and in a full batch too.
    """
    rows = [
        {"repetition_penalty": 1.2, "presence_penalty": 0.4, "frequency_penalty": 0.3},
        {},
        {"repetition_penalty": 1.6, "presence_penalty": -2.0, "frequency_penalty": -0.5},
        {"repetition_penalty": 0.7, "presence_penalty": 1.0, "frequency_penalty": 1.0},
        {"presence_penalty": -2.0, "frequency_penalty": 0.7},
    ]
    assert_rows_penalised(engine, reference, workloads, variant, rows, Mistake.NO_PROCESSING)
    strong = {"presence_penalty": -2.0, "frequency_penalty": -2.0, **workloads.logprobs(variant)}
    for size, length in [(1, 16), (engine.facts.max_sequences, 6)]:
        requests = [workloads.request(2, length, **strong) for _ in range(size)]
        assert_served_right(reference.audit(engine.generate(requests)))


@requirement("logit-sign", variants=FORMS, needs=["allowed-token-ids"])
def test_logit_sign(case, engine, reference, workloads, variant):
    """A repetition penalty MUST divide a positive logit and multiply a negative one."""
    penalty = 1.5
    prompts = [workloads.tokens(24) for _ in range(8 * workloads.scale)]
    # A trained model's logits can all have one sign, or barely cross zero.
    clear_of_zero = 0.0 if case.model.recipe else 2.0
    requests, mistakes = [], set()
    for prompt, logits in zip(prompts, reference.next_logits(prompts), strict=True):
        fresh = np.setdiff1d(np.arange(len(logits)), prompt)
        for seen in (min(prompt, key=logits.__getitem__), max(prompt, key=logits.__getitem__)):
            negative = logits[seen] < 0
            if abs(logits[seen]) >= clear_of_zero:
                mistakes.add(Mistake.REPETITION_ALWAYS_DIVIDES if negative else Mistake.REPETITION_ALWAYS_MULTIPLIES)
            # Duels against unpenalised tokens that lie either side of where the penalty puts this one.
            for factor in (0.8, 0.92, 1.08, 1.2):
                aim = factor * logits[seen] * (penalty if negative else 1 / penalty)
                duel = (seen, int(fresh[np.abs(logits[fresh] - aim).argmin()]))
                settings = {
                    "repetition_penalty": penalty,
                    "allowed_token_ids": duel,
                    **workloads.logprobs(variant),
                }
                requests.append(Request(prompt, 1, **settings))
    witness("a penalised logit lay clear of zero", mistakes)
    if len(mistakes) == 1:
        note("this model's logits show one sign only")
    assert_penalised(engine, reference, requests, *mistakes)


@requirement("padding", variants=FORMS, needs=["allowed-token-ids"])
def test_padding(engine, reference, workloads, variant):
    """Padding histories of unequal length MUST penalise no token."""
    suspects = (0, 1, 2, workloads.vocabulary - 1)
    count = 24 * workloads.scale
    prompts = [workloads.tokens(workloads.between(1, 24)) for _ in range(2 * count)]
    settings = {
        "presence_penalty": 1.5,
        "frequency_penalty": 1.5,
        **workloads.logprobs(variant),
    }
    requests = []
    for row, (prompt, logits) in enumerate(zip(prompts, reference.next_logits(prompts), strict=True)):
        # A likely padding value leads its rivals by less than the penalty would cost it.
        suspect = suspects[row % len(suspects)]
        # Padding in a prompt meets the repetition penalty alone, whose cost shrinks with the logit.
        repetition, lead = (1.5, 1) if row < count else (4.0, min(1, abs(logits[suspect]) / 2))
        rivals = [
            int(token) for token in np.argsort(np.abs(logits - logits[suspect] + lead))[:8] if token not in prompt
        ]
        own = {"allowed_token_ids": tuple({suspect, *rivals[:2]}), "repetition_penalty": repetition}
        requests.append(Request(prompt, 5, arrives=row // 3, **own, **settings))
    assert_penalised(engine, reference, requests, Mistake.PADS_WITH_FIRST, Mistake.PADS_WITH_LAST)


def draws(engine, reference, workloads, form, rows, round_, count, length):
    requests = [
        workloads.request(2, length, **settings, **workloads.logprobs(form)) for settings in islice(cycle(rows), count)
    ]
    return reference.audit(engine.generate(requests, draw=round_))


def assert_drawn_right_alone(engine, reference, workloads, form, settings, length):
    """Backends often have another sampler for a batch of one."""
    request = workloads.request(2, length, **settings, **workloads.logprobs(form))
    audit = reference.audit(engine.generate([request]))
    assert_served_right(audit)
    assert_each_distributed_right(audit)


def assert_truncated(engine, reference, workloads, form, rows):
    audit = [
        entry for n in range(workloads.scale) for entry in draws(engine, reference, workloads, form, rows, n, 48, 24)
    ]
    assert_served_right(audit)
    assert_distributed_right(audit)
    assert_drawn_right_alone(engine, reference, workloads, form, rows[0], 12)


@requirement("temperature", variants=FORMS)
def test_temperature(engine, reference, workloads, variant):
    """Tokens MUST be drawn from the softmax of the logits over the temperature.

    The sample grows until a 5% error in temperature (12% with logprobs; half of each in `release`) would be
    seen 99 times in 100.
    """
    rows = [{"temperature": 0.8}, {"temperature": 1.25}]
    error = TEMPERATURE_ERROR[variant] / workloads.scale**0.5
    audit = []
    for round_ in range(MOST_ROUNDS * workloads.scale):
        audit += draws(engine, reference, workloads, variant, rows, round_, 48, 24)
        tally = pooled_tally(audit)
        if tally.temperature_error_seen <= error or tally.fault():
            break
    assert_served_right(audit)
    assert_distributed_right(audit)
    assert_drawn_right_alone(engine, reference, workloads, variant, {"temperature": 2.0}, 32)
    witness(f"an error of {error:.1%} in temperature would have been seen", tally.temperature_error_seen <= error)


@requirement("top-k", variants=FORMS)
def test_top_k(engine, reference, workloads, variant):
    """Tokens MUST be drawn from exactly the k likeliest, in their own proportions."""
    rows = [{"temperature": 1.5, "top_k": k} for k in (2, 5, 12)] + [{"temperature": 1.0, "top_k": 1}, {}]
    assert_truncated(engine, reference, workloads, variant, rows)


@requirement("top-p", variants=FORMS)
def test_top_p(engine, reference, workloads, variant):
    """Tokens MUST be drawn from exactly the fewest likeliest whose mass, after temperature and top-k, reaches p."""
    rows = [
        {"temperature": 1.0, "top_p": 0.3},
        {"temperature": 0.6, "top_p": 0.75},
        {"temperature": 1.4, "top_p": 0.6, "top_k": 10},
        # Here the second token is nearly always the one that crosses p, by more than rounding can hide.
        {"temperature": 2.0, "top_p": 0.6, "top_k": 3},
    ]
    assert_truncated(engine, reference, workloads, variant, rows)


@requirement("min-p", variants=FORMS)
def test_min_p(engine, reference, workloads, variant):
    """Tokens MUST be drawn from exactly those at least min-p times as likely as the best, after temperature."""
    rows = [
        {"temperature": 0.7, "min_p": 0.1},
        {"temperature": 1.5, "min_p": 0.4},
        {"temperature": 1.0, "min_p": 0.2},
    ]
    assert_truncated(engine, reference, workloads, variant, rows)


@requirement("seeds", variants=FORMS, needs=["seeds"])
def test_seeds(engine, reference, workloads, variant):
    """A seeded request MUST give the same tokens again: in any row or batch, beside unseeded requests too."""
    settings, count = {"temperature": 1.0, **workloads.logprobs(variant)}, 32

    def serve(round_):
        seeded = [workloads.request(3, 6, seed=round_ * count + row, **settings) for row in range(count)]
        unseeded = [workloads.request(3, 6, **settings) for _ in range(3)]
        batches = ([*seeded, *unseeded], [*unseeded, *reversed(seeded)], seeded)
        first, again, alone = (
            reference.audit(engine.generate(batch, draw=draw)) for draw, batch in enumerate(batches, 1 + 3 * round_)
        )
        witness("tokens came back", first)
        return first[:count], again[::-1][:count], alone

    assert_seeds_keep_repeating(serve)
    if variant == "logprobs":
        # 16-bit logits often tie at the edge of the top k, and a batch's size must not decide who stays.
        cut = [workloads.request(3, 12, seed=seed, top_k=4, **settings | {"temperature": 2.0}) for seed in range(count)]
        few = [engine.generate(cut[start : start + 4]) for start in range(0, len(cut), 4)]
        assert_seeds_repeat(
            reference.audit(engine.generate(cut)), [entry for run in few for entry in reference.audit(run)]
        )


def assert_steps_draw_anew(reference, completions):
    """Noise that is used again keeps favouring the same tokens, so an output repeats itself."""
    steps = [(done, at) for done in completions for at in range(1, len(done.tokens))]
    logits = reference.next_logits([done.request.prompt + done.tokens[:at] for done, at in steps])
    repeats, expected = 0, 0.0
    for (done, at), row in zip(steps, logits, strict=True):
        odds = np.exp((row - row.max()) / done.request.temperature)
        repeats += done.tokens[at] in done.tokens[:at]
        expected += odds[list(set(done.tokens[:at]))].sum() / odds.sum()
    # Chernoff's bound on the chance of so many.
    chance = np.exp(repeats - expected) * (expected / repeats) ** repeats if repeats > expected else 1
    require(
        chance >= FALSE_ALARMS,
        "A request's draws share their randomness.",
        f"{repeats} of {len(steps)} tokens repeat an earlier one of their output; {expected:.0f} were expected.",
    )


@requirement("independence")
def test_independence(engine, reference, workloads):
    """Draws MUST be independent: in one batch, from call to call, from step to step, and under different seeds."""
    request = workloads.request(3, 12, temperature=2.0)
    batches = [[request] * 8, [request] * 8]
    if workloads.allows("seeds"):
        batches.append([replace(request, seed=100 + seed) for seed in range(8)])
    runs = [engine.generate(batch, draw=draw) for draw, batch in enumerate(batches)]
    outputs = [done.tokens for run in runs for done in run.completions]
    witness("tokens came back", all(outputs))
    repeats = len(outputs) - len(set(outputs))
    require(
        not repeats,
        "Sampled requests share their randomness.",
        f"{repeats} of {len(outputs)} repeat another's 12 tokens.",
    )
    for run in runs[1:]:
        assert_steps_draw_anew(reference, run.completions)
