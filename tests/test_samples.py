"""When a check of the sampler may take a small sample."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import Nonconformance, Outcome, Unproved
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.selection import Selection
from vllm_conformance.session.samples import SampledCase, Samples

CASES = {str(case.id): case for case in plan(Selection("release", ("cpu",), checks=("sampling",)))}
FIRST, SECOND = (f"cpu/{model}/eager/bfloat16/sampling.top-k-tokens" for model in ("llama", "qwen2"))
KNOWN, NEW, TOO_SMALL = Nonconformance("known"), Nonconformance("new"), Unproved("too small")


def take(samples, case, full=None, small=None, known=False, runner="V1", vocabulary=512, **facts):
    """The samples taken, and then the failure if there is one. `full` and `small` are what each sample raises."""
    usual = {"model_implementation": "vllm", "async_scheduling": False, "max_sequences": 72}
    engine = SimpleNamespace(
        facts=SimpleNamespace(ranks=[SimpleNamespace(runner=runner)], **usual | facts),
        checkpoint=SimpleNamespace(vocabulary=vocabulary),
    )
    taken = []

    def check(sample):
        taken.append(sample.size("full", again="small"))
        if failure := sample.size(full, again=small):
            raise failure

    try:
        samples.take(SampledCase(CASES.get(case, case), engine, check, (lambda each: each is KNOWN) if known else None))
    except Outcome as failure:
        taken.append(failure)
    return taken


@pytest.fixture
def fresh():
    return Samples(is_only_model=False)


@pytest.fixture
def passed():
    take(samples := Samples(is_only_model=False), FIRST)
    return samples


@pytest.fixture
def failed_as_known():
    take(samples := Samples(is_only_model=False), FIRST, full=KNOWN, known=True)
    return samples


def test_a_sample_is_small_after_a_pass_and_the_case_names_that_pass(fresh):
    shown = evidence.begin()
    assert take(fresh, FIRST) == ["full"]
    assert not shown.notes
    assert take(fresh, SECOND) == take(fresh, SECOND.replace("qwen2", "mistral")) == ["small"]
    assert shown.notes == [f"a small sample, as this sampler passed the full one in {FIRST}"]


@pytest.mark.parametrize("known", [False, True])
def test_what_only_the_full_sample_shows_fails_on_every_model(fresh, known):
    assert take(fresh, FIRST, full=NEW, known=known) == take(fresh, SECOND, full=NEW, known=known) == ["full", NEW]


def test_a_small_sample_can_fail_and_one_that_proves_nothing_gives_way_to_the_full_one(passed):
    assert take(passed, SECOND, small=NEW) == ["small", NEW]
    assert take(passed, SECOND, small=TOO_SMALL) == ["small", "full"]
    assert take(passed, SECOND, small=TOO_SMALL, full=TOO_SMALL) == ["small", "full", TOO_SMALL]


@pytest.mark.parametrize(
    "other", [("eager", "compile"), ("bfloat16", "float32"), ("top-k", "top-p"), ("tokens", "logprobs")]
)
def test_a_pass_says_nothing_of_another_mode_dtype_or_requirement(passed, other):
    assert take(passed, SECOND.replace(*other)) == ["full"]


@pytest.mark.parametrize(
    "difference",
    [
        {"runner": "V2"},
        {"vocabulary": 1283},
        {"model_implementation": "transformers"},
        {"async_scheduling": True},
        {"max_sequences": 8},
    ],
    ids=str,
)
def test_another_sampler_gets_the_full_sample(passed, difference):
    assert take(passed, SECOND, **difference) == ["full"]


def test_a_case_that_may_be_repeating_a_failure_takes_both_samples(passed):
    assert take(passed, SECOND, small=KNOWN, known=True) == ["full", "small", KNOWN]
    assert take(Samples(is_only_model=True), SECOND, small=NEW) == ["full", "small", NEW]


def test_a_known_failure_that_has_shown_in_full_needs_only_a_small_sample_to_show_again(failed_as_known):
    shown = evidence.begin()
    assert take(failed_as_known, SECOND, small=KNOWN, known=True) == ["small", KNOWN]
    assert shown.notes == [f"a small sample, as this sampler failed the full one as known in {FIRST}"]


@pytest.mark.parametrize("small", [None, NEW, TOO_SMALL])
def test_a_known_failure_that_the_small_sample_lacks_is_sought_in_the_full_one(failed_as_known, small):
    assert take(failed_as_known, SECOND, full=KNOWN, small=small, known=True) == ["small", "full", KNOWN]


def test_a_known_failure_spares_no_model_that_is_expected_to_pass(failed_as_known):
    assert take(failed_as_known, SECOND) == ["full"]


def test_a_users_model_neither_takes_nor_gives_a_shortcut(fresh, passed):
    own = replace(CASES[SECOND], model=replace(CASES[SECOND].model, name="mine"))
    assert take(passed, own) == take(fresh, own) == take(fresh, FIRST) == ["full"]
