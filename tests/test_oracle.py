"""The oracle against definitions that are written out one token at a time."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import Nonconformance, SuiteError
from vllm_conformance.core.traffic import Completion, Logprobs, Request
from vllm_conformance.oracle import distribution
from vllm_conformance.oracle.agreement import (
    assert_agrees_with_baseline,
    assert_seeds_keep_repeating,
    assert_seeds_repeat,
)
from vllm_conformance.oracle.assertions import assert_logprobs_match, assert_served_right
from vllm_conformance.oracle.audit import audit_one, log_softmax
from vllm_conformance.oracle.processing import Mistake, process
from vllm_conformance.oracle.shape import malformation
from vllm_conformance.oracle.support import Intervals, ruled_out, surely_allowed
from vllm_conformance.reference.protocol import Score, Scores

VOCABULARY = 40
NOISE = 0.02
quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
tokens = st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=12).map(tuple)
generators = st.integers(0, 2**16).map(np.random.default_rng)
sampled_requests = st.builds(
    Request,
    st.just((1,)),
    st.just(1),
    temperature=st.floats(0.3, 2),
    top_k=st.integers(0, VOCABULARY),
    top_p=st.just(1.0) | st.floats(0.05, 0.99),
    min_p=st.just(0.0) | st.floats(0.01, 0.9),
)


def test_penalties_on_a_worked_example():
    request = Request((0, 1), 3, repetition_penalty=2.0, presence_penalty=0.5, frequency_penalty=0.25)
    logits = np.tile(np.float32([4, -4, 2, 1]), (3, 1))
    assert process(logits, request, (2, 2, 3), ()).tolist() == [
        [2, -8, 2, 1],
        [2, -8, 0.25, 1],
        [2, -8, 0, 1],
    ]


@quick
@given(generators, tokens, tokens, st.floats(0.5, 2), st.floats(-2, 2), st.floats(-2, 2))
def test_penalties_follow_their_definition(random, prompt, output, repetition, presence, frequency):
    request = Request(prompt, 12, repetition_penalty=repetition, presence_penalty=presence, frequency_penalty=frequency)
    logits = random.normal(0, 3, (len(output), VOCABULARY))
    expected = logits.copy()
    for position, token in np.ndindex(logits.shape):
        count = output[:position].count(token)
        if count or token in prompt:
            expected[position, token] *= repetition if logits[position, token] < 0 else 1 / repetition
        expected[position, token] -= presence * bool(count) + frequency * count
    np.testing.assert_allclose(process(logits, request, output, ()), expected, atol=1e-5)


@pytest.mark.parametrize("mistake", Mistake)
def test_each_mistake_differs_from_the_rule(mistake):
    request = Request((1, 2), 3, repetition_penalty=2.0, presence_penalty=0.5, frequency_penalty=0.25)
    logits = np.tile(np.float32([1, 4, -4, 2, 1]), (3, 1))
    assert (process(logits, request, (3, 3, 3), (), mistake) != process(logits, request, (3, 3, 3), ())).any()


def test_restrictions_ban_exactly_their_tokens():
    request = Request((0,), 3, min_tokens=1, stop_token_ids=(1,), bad_words=((3, 4),), allowed_token_ids=(1, 2, 3, 4))
    banned = np.isinf(process(np.zeros((3, 5)), request, (3, 2, 1), eos=(2,)))
    assert [np.flatnonzero(row).tolist() for row in banned] == [[0, 1, 2], [0, 4], [0]]


def test_a_token_with_two_biases_gets_the_one_that_the_engine_is_sent():
    request = Request((0,), 1, logit_bias=((2, -10.0), (2, 4.0)))
    assert process(np.zeros((1, 3)), request, (2,), ()).tolist() == [[0, 0, 4]]


def support(logits, request):
    odds = {token: math.exp(logit / request.temperature) for token, logit in enumerate(logits)}
    ranked = [
        token for token in sorted(odds, key=odds.get, reverse=True) if odds[token] >= request.min_p * max(odds.values())
    ]
    ranked = ranked[: request.top_k or None]
    kept = []
    while ranked[len(kept) :] and sum(map(odds.get, kept)) < request.top_p * sum(map(odds.get, ranked)):
        kept.append(ranked[len(kept)])
    return set(kept if request.top_p < 1 else ranked)


def judged(estimate, doubt, request):
    rows = np.tile(estimate, (VOCABULARY, 1))
    intervals = Intervals(rows - doubt, rows, rows + doubt)
    possible = np.flatnonzero(~ruled_out(intervals, request, np.arange(VOCABULARY)))
    return set(np.flatnonzero(surely_allowed(intervals, request)[0])), set(possible)


@quick
@given(generators, sampled_requests, st.sampled_from([1e-6, 0.02, 0.3]))
def test_the_true_support_lies_between_the_sure_and_the_possible(random, request, doubt):
    logits = random.normal(0, 2, VOCABULARY)
    sure, possible = judged(logits + random.uniform(-doubt, doubt, VOCABULARY), doubt, request)
    assert sure <= support(logits, request) <= possible
    assert doubt > 1e-6 or len(possible - sure) <= 1


def tally_of_draws(random, request, temperature, keep=512, draws=8000):
    logits = random.normal(0, 2, (draws, 512))
    ranked_out = logits < np.sort(logits, axis=1)[:, -keep, None]
    chosen = np.where(ranked_out, -np.inf, logits / temperature + random.gumbel(size=logits.shape)).argmax(axis=1)
    return distribution.tally(Intervals(logits, logits, logits), request, chosen)


@pytest.mark.parametrize(("error", "fault"), [(1.0, None), (1.05, "too hot"), (0.95, "too cold")])
def test_five_percent_in_temperature_is_seen_at_the_stated_sample(error, fault):
    tally = tally_of_draws(np.random.default_rng(0), Request((1,), 1, temperature=1.0), error, draws=9000)
    assert tally.temperature_error_seen <= 0.05
    assert (fault in tally.fault()) if fault else tally.fault() is None


def test_a_support_that_is_one_too_narrow_is_seen():
    request = Request((1,), 1, temperature=1.5, top_k=5)
    assert tally_of_draws(np.random.default_rng(0), request, 1.5, keep=5, draws=300).fault() is None
    assert "from rank 5 on" in tally_of_draws(np.random.default_rng(0), request, 1.5, keep=4, draws=300).fault()


def served(seed=0, spoil=lambda logits: None, rows=6, length=16, count=20):
    """The audit of greedy completions whose logits carry honest noise, and whatever `spoil` adds."""
    model, rounding = np.random.default_rng(0), np.random.default_rng(seed + 1)
    exact = model.normal(0, 2, (rows, length, VOCABULARY))
    engine, rounded = exact + rounding.normal(0, NOISE, (2, *exact.shape))
    spoil(engine)
    audit = []
    for row in range(rows):
        logprobs = log_softmax(engine[row])
        ids = np.argsort(-logprobs, axis=1)[:, :count]
        reported = Logprobs(ids, np.take_along_axis(logprobs, ids, axis=1))
        done = Completion(
            Request((1, 2), length, logprobs=count),
            row,
            tuple(ids[:, 0].tolist()),
            "length",
            logprobs=reported,
        )
        audit.append(audit_one(done, Scores(Score(exact[row], rounded[row]), None), (), ()))
    return audit


def disturb(where, size):
    def spoil(logits):
        logits[where] += np.random.default_rng(9).normal(0, size * NOISE, logits[where].shape)

    return spoil


def test_honest_noise_passes_at_about_half_the_limit():
    shown = evidence.begin()
    assert_served_right(served())
    assert 0.4 < shown.measurements["average error / limit"] < 0.6


@pytest.mark.parametrize(
    ("spoil", "where"),
    [
        (disturb(np.s_[:], 2.5), "over 96 positions"),
        (disturb(np.s_[4], 3.5), "over request 4"),
        (disturb(np.s_[2, 5], 12), "at token 7 of request 2"),
    ],
)
def test_a_small_fault_fails_and_is_located(spoil, where):
    with pytest.raises(Nonconformance, match=where):
        assert_logprobs_match(served(spoil=spoil), "decode")


@quick
@given(generators, st.sampled_from([0.5, 0.7, 1.6, 2.0]), st.floats(-3.9, 3.9))
def test_a_repetition_penalty_is_right_at_every_offset_that_rounding_allows(random, penalty, offset):
    request = Request(tuple(range(VOCABULARY // 2)), 8, repetition_penalty=penalty, logprobs=VOCABULARY)
    exact = random.normal(0, 1, (8, VOCABULARY)).astype(np.float32)
    chosen = []
    for position in range(8):
        chosen.append(int(process(exact[: position + 1] + offset, request, (*chosen, 0), ())[-1].argmax()))
    ids = np.argsort(-exact, axis=1)
    logprobs = Logprobs(ids, np.take_along_axis(log_softmax(exact), ids, axis=1))
    completion = Completion(request, 0, tuple(chosen), "length", logprobs=logprobs)
    assert not audit_one(completion, Scores(Score(exact, exact + 1), None), (), ()).wrong_choices


def test_a_single_logprob_raises_no_false_alarm_but_can_still_fail():
    for seed in range(200):
        assert_served_right(served(seed, rows=1, length=1, count=1))
    with pytest.raises(Nonconformance):
        assert_served_right(served(spoil=disturb(np.s_[:], 100), rows=1, length=1, count=1))


def test_an_unlikely_token_that_is_left_out_of_the_top_ones_fails():
    def drop_fifth(logits):
        np.put_along_axis(logits, np.argsort(-logits, axis=2)[..., 4:5], -50, axis=2)

    with pytest.raises(Nonconformance):
        assert_logprobs_match(served(spoil=drop_fifth), "decode")


def test_disagreement_with_eager_names_the_wrong_party():
    right, wrong = served(1), served(2, disturb(np.s_[:], 10))
    assert_agrees_with_baseline(served(3), right, "compile", "eager")
    with pytest.raises(Nonconformance, match="the wrong one is eager"):
        assert_agrees_with_baseline(right, wrong, "compile", "eager")
    with pytest.raises(Nonconformance, match="the wrong one is compile"):
        assert_agrees_with_baseline(wrong, right, "compile", "eager")


def test_a_mode_agrees_with_an_eager_that_has_the_same_fault():
    wrong = served(2, disturb(np.s_[:1], 100))
    with pytest.raises(Nonconformance):
        assert_logprobs_match(wrong, "decode")
    assert_agrees_with_baseline(wrong, wrong, "compile", "eager")


def test_nothing_to_compare_is_an_error_and_no_pass():
    with pytest.raises(SuiteError):
        assert_served_right([])
    with pytest.raises(SuiteError):
        assert_logprobs_match(served(), "prompt")


WHOLE = Completion(
    Request((1, 2), 2, logprobs=1),
    0,
    (5, 6),
    "length",
    logprobs=Logprobs(np.array([[5], [6]]), -np.ones((2, 1))),
)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({"tokens": ()}, "no tokens"),
        ({"tokens": (5,)}, "after 1 tokens"),
        ({"tokens": (5, 6, 7)}, "after 3 tokens"),
        ({"tokens": (5, VOCABULARY)}, "outside the vocabulary"),
        ({"logprobs": None}, "at 0 positions"),
        (
            {"logprobs": replace(WHOLE.logprobs, values=np.array([[-1.0], [np.nan]]))},
            "not finite at position 1",
        ),
        ({"request": replace(WHOLE.request, logprobs=None)}, "at 2 positions, not 0"),
        ({"request": replace(WHOLE.request, prompt_logprobs=1)}, "prompt logprobs at 0 positions"),
        ({"request": replace(WHOLE.request, stop_token_ids=(5,))}, "not by 'stop' after 1"),
    ],
)
def test_malformed_output_is_named(changes, fault):
    found = malformation(replace(WHOLE, **changes), VOCABULARY, ())
    assert (fault in found) if fault else found is None


def audit_of_worst_tokens(spoil):
    exact = np.random.default_rng(0).normal(0, 2, (6, VOCABULARY)).astype(np.float32)
    score = Score(exact, exact + np.float32(NOISE) * np.cos(exact * 99))
    spoil(score)
    worst = Completion(Request((1,), 6), 0, tuple(np.nan_to_num(exact).argmin(axis=1).tolist()), "length")
    return [audit_one(worst, Scores(score, None), (), ())]


@pytest.mark.parametrize("part", ["exact", "rounded"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_reference_that_is_not_finite_lets_no_token_through(part, value):
    with pytest.raises(Nonconformance, match="6 of 6 tokens"):
        assert_served_right(audit_of_worst_tokens(lambda score: None))
    with pytest.raises(SuiteError, match=r"(?s)not finite.*output position 3"):
        assert_served_right(audit_of_worst_tokens(lambda score: getattr(score, part)[3].fill(value)))


def test_a_reference_that_is_finite_and_wild_lets_no_token_through():
    with pytest.raises(SuiteError, match="too noisy"):
        assert_served_right(audit_of_worst_tokens(lambda score: score.rounded[3, ::2].fill(65504)))


def drawn_with_noise(model, seeds, rounding, noise):
    """The audit of 32 seeded requests, whose logits carry that much honest noise."""
    exact = np.random.default_rng(model).normal(0, 2, (32, 6, VOCABULARY))
    engine, rounded = exact + np.random.default_rng([model, rounding]).normal(0, noise, (2, *exact.shape))
    drawn = (engine + np.random.default_rng([model, seeds, 1]).gumbel(size=exact.shape)).argmax(-1).tolist()
    request = Request((1, 2), 6, temperature=1.0, seed=1)
    return [
        audit_one(Completion(request, row, tuple(own), "length"), Scores(Score(exact[row], rounded[row]), None), (), ())
        for row, own in enumerate(drawn)
    ]


def test_further_rounds_show_a_seed_that_is_lost_in_some_rows():
    def serve(round_):
        first, again, reseeded = (drawn_with_noise(round_, *each, noise=0.03) for each in ((1, 1), (1, 2), (2, 2)))
        return first, again[:22] + reseeded[22:]

    assert_seeds_repeat(*serve(0))
    with pytest.raises(Nonconformance, match=r"(?s)did not repeat.*another first token"):
        assert_seeds_keep_repeating(serve)


@pytest.mark.parametrize("noise", [0.02, 0.12])
def test_seeds_that_repeat_take_no_further_round(noise):
    rounds = []

    def serve(round_):
        rounds.append(round_)
        return [drawn_with_noise(round_, seeds=1, rounding=each, noise=noise) for each in (1, 2, 3)]

    assert_seeds_keep_repeating(serve)
    assert rounds == [0]
