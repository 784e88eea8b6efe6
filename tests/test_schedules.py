"""A schedule, as the suite saves it and as users type and mistype it."""

import json
from dataclasses import fields
from types import SimpleNamespace

import pytest

from vllm_conformance.backends.cpu import CPU
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.traffic import Request
from vllm_conformance.workloads.builder import Workloads
from vllm_conformance.workloads.schedules import ScheduledRequest, read_schedule, write_schedule


@pytest.fixture
def read(tmp_path):
    def one_request(**settings):
        schedule = {"format": 1, "requests": [{"prompt": [3], "max_tokens": 2} | settings]}
        (tmp_path / "schedule.json").write_text(json.dumps(schedule))
        return read_schedule(tmp_path / "schedule.json")[0]

    return one_request


def test_a_saved_schedule_reads_back_whole_also_as_windows_saves_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    requests = [Request((3, 4), 5, temperature=0.5, logit_bias=((7, -5.0),), arrives=2), Request((9,), 1)]
    path = write_schedule(requests)
    assert read_schedule(path) == requests
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_schedule(path) == requests


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "line 1"),
        ('{"format": 2}', '"format": 1'),
        ('{"format": 1, "requests": []}', "one request or more"),
        ('{"format": 1, "requests": [{"prompt": [1], "max_tokens": 1, "topk": 1}]}', "unknown field 'topk'"),
        ('{"format": 1, "requests": [{"prompt": "hi", "max_tokens": 1}]}', "prompt must be"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "schedule.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_schedule(tmp_path / "schedule.json")


def test_a_schedule_has_each_field_of_a_request_with_its_default(read):
    assert set(ScheduledRequest.__struct_fields__) == {each.name for each in fields(Request)} - {
        "adapter",
        "images",
        "embeddings",
        "structured_outputs",
        "kv_transfer",
        "salt",
        "may_be_refused",
    }
    assert read() == read(seed=None, logprobs=None, abort_after=None, ignore_eos=1) == Request((3,), 2)
    assert repr(read(Top_K=4.0, prompt=[3.0])) == repr(Request((3,), 2, top_k=4))


@pytest.mark.parametrize(
    "wrong",
    [
        {"prompt": [1.5]},
        {"prompt": [-1]},
        {"prompt": [True]},
        {"prompt": []},
        {"n": 0},
        {"n": 2},
        {"max_tokens": -1},
        {"min_tokens": 3},
        {"top_p": 0},
        {"temperature": 3},
        {"logprobs": 5, "logprob_token_ids": [4, 5]},
        {"seed": 2**64},
        {"presence_penalty": 2.5},
        {"logit_bias": [5, 1.0]},
        {"stop": [[]]},
        {"abort_after": 0},
    ],
    ids=str,
)
def test_a_value_that_vllm_would_refuse_is_refused_by_name(read, wrong):
    with pytest.raises(UsageError, match=rf"schedule\.json: request 0: {next(iter(wrong))} must be"):
        read(**wrong)


def test_a_number_that_is_not_finite_is_refused(read):
    with pytest.raises(UsageError, match="NaN is not a number"):
        read(temperature=float("nan"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"stop": [[512]]}, "names token 512"), ({"max_tokens": 640}, "641 tokens"), ({"logprobs": 21}, "21 logprobs")],
)
def test_a_request_that_the_engine_cannot_hold_is_not_its_crash(read, settings, cause):
    facts, checkpoint = SimpleNamespace(max_length=640), SimpleNamespace(vocabulary=512)
    workloads = Workloads(
        SimpleNamespace(backend=CPU, facts=facts, checkpoint=checkpoint, chosen={}), 0, "scheduling", "smoke"
    )
    workloads.require_fit([read(stop=[[511]], max_tokens=639, logprobs=20)])
    with pytest.raises(UsageError, match=cause):
        workloads.require_fit([read(**settings)])
