"""When a check of the sampler may take a small sample."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from vllm_conformance.core import evidence
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.selection import Selection
from vllm_conformance.session.samples import SampleSize

CASES = {str(case.id): case for case in plan(Selection("release", ("cpu",), checks=("sampling",)))}
FIRST, SECOND = (f"cpu/{model}/eager/bfloat16/sampling.top-k-tokens" for model in ("llama", "qwen2"))


def sample_of(case, passes, known=False, alone=False, runner="V1", vocabulary=512, **facts):
    usual = {"model_implementation": "vllm", "async_scheduling": False, "max_sequences": 72}
    engine = SimpleNamespace(
        facts=SimpleNamespace(ranks=[SimpleNamespace(runner=runner)], **usual | facts),
        checkpoint=SimpleNamespace(vocabulary=vocabulary),
    )
    return SampleSize(CASES.get(case, case), engine, passes, lambda: known, alone)


@pytest.fixture
def passes():
    sample_of(FIRST, found := {}).passed()
    return found


def test_a_sample_is_small_only_after_a_pass_and_the_case_names_that_pass():
    passes, shown = {}, evidence.begin()
    first = sample_of(FIRST, passes)
    assert [each.size(48, again=8) for each in (first, sample_of(SECOND, passes))] == [48, 48]
    assert not shown.notes
    first.passed()
    sample_of(SECOND, passes).passed()
    assert sample_of(SECOND.replace("qwen2", "mistral"), passes).size(48, again=8) == 8
    assert shown.notes == [f"a small sample, as this sampler passed the full one in {FIRST}"]


@pytest.mark.parametrize(
    "other", [("eager", "compile"), ("bfloat16", "float32"), ("top-k", "top-p"), ("tokens", "logprobs")]
)
def test_a_pass_says_nothing_of_another_mode_dtype_or_requirement(passes, other):
    assert sample_of(SECOND.replace(*other), passes).is_full


@pytest.mark.parametrize(
    "difference",
    [
        {"runner": "V2"},
        {"vocabulary": 1283},
        {"model_implementation": "transformers"},
        {"async_scheduling": True},
        {"max_sequences": 8},
        {"known": True},
    ],
    ids=str,
)
def test_another_sampler_or_a_known_failure_gets_the_full_sample(passes, difference):
    assert not sample_of(SECOND, passes).is_full
    assert sample_of(SECOND, passes, **difference).is_full


@pytest.mark.parametrize("reason", ["known", "alone"])
def test_a_case_that_may_be_repeating_a_failure_takes_both_samples(passes, reason):
    assert sample_of(SECOND, {}, **{reason: True}).small_one_too().size(48, again=8) == 8
    assert sample_of(SECOND, {}).small_one_too() is sample_of(SECOND, passes).small_one_too() is None


def test_a_users_model_neither_takes_nor_gives_a_shortcut(passes):
    own = replace(CASES[SECOND], model=replace(CASES[SECOND].model, name="mine"))
    assert sample_of(own, passes).is_full
    sample_of(own, none := {}).passed()
    assert sample_of(FIRST, none).is_full
