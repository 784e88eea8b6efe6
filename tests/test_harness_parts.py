"""Parts of the harness that a CPU run does not reach."""

from dataclasses import replace

import pytest

from vllm_conformance.backends import known_backends
from vllm_conformance.core import evidence
from vllm_conformance.core.errors import Nonconformance, UsageError
from vllm_conformance.core.traffic import Request, Run, Step
from vllm_conformance.engine import devices
from vllm_conformance.engine.environment import base_environment, reportable
from vllm_conformance.lab.spec import EngineSpec
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.oracle.proofs import assert_mode_ran
from vllm_conformance.workloads.schedules import read_schedule, write_schedule

ROCM = known_backends()["rocm"]
UNCOMPILED, REPLAYED = {"python-layers": 3}, {"whole-graph": 1}


class WouldWait(Exception):
    pass


def claim(count, environment, backend=ROCM):
    def refuse_to_wait():
        raise WouldWait

    return devices.claim(backend, 3, count, environment, refuse_to_wait)


@pytest.fixture
def own_locks(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_engines_get_devices_of_their_own_and_wait_for_them(own_locks):
    with claim(1, {}) as first, claim(2, {}) as second:
        assert (first["HIP_VISIBLE_DEVICES"], second["HIP_VISIBLE_DEVICES"]) == ("0", "1,2")
        with pytest.raises(WouldWait), claim(1, {}):
            pass
    with claim(1, {"CUDA_VISIBLE_DEVICES": "5, 7"}) as among_the_callers:
        assert among_the_callers == {"HIP_VISIBLE_DEVICES": "5", "CUDA_VISIBLE_DEVICES": "5"}


def test_a_device_that_cannot_be_chosen_is_not_shared_but_the_cpu_is(own_locks):
    tpu, cpu = known_backends()["tpu"], known_backends()["cpu"]
    with claim(1, {}, tpu), pytest.raises(WouldWait), claim(1, {}, tpu):
        pass
    with claim(1, {}, cpu) as one, claim(1, {}, cpu) as other:
        assert one == other == {}


def test_the_caller_cannot_turn_usage_reports_on(monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    monkeypatch.setenv("VENDOR_SWITCH", "on")
    wanted = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VENDOR_SWITCH": "on"}
    assert wanted.items() <= base_environment(1).items()


def test_reports_leave_secrets_out():
    shown = {"VLLM_MAX_TOKENS_PER_EXPERT": "4", "PT_HPU_LAZY_MODE": "1"}
    secret = {
        "VLLM_API_KEY": "a",
        "HF_TOKEN": "b",
        "VLLM_S3_SECRET_ID": "c",
        "VLLM_URL": "https://me:d@example.com",
    }
    assert reportable(shown | secret | {"HOME": "/home"}) == shown


def test_a_set_up_overrides_the_backend_which_overrides_the_suite():
    backend = replace(ROCM, engine_args={"max_num_seqs": 32, "kv_cache_memory_bytes": None, "extra": {"a": 1}})
    spec = EngineSpec(backend, built_in_models()["llama"], backend.mode("eager"), "bfloat16")
    checkpoint = Checkpoint("folder", 512, (), None, 64, None, (), frozenset())
    arguments = spec.arguments(checkpoint, {"max_num_seqs": 1, "extra": {"b": 2}}, False)
    assert (arguments["max_num_seqs"], arguments["extra"]) == (1, {"a": 1, "b": 2})
    assert "kv_cache_memory_bytes" not in arguments


def watched(prefill, *decodes):
    return [Run((), (Step(0, 0, 1, (prefill,)), *(Step(0, 1, 0, (signals,)) for signals in decodes)))]


def test_a_declared_fallback_is_shown_and_an_undeclared_one_fails():
    eager = watched(*[UNCOMPILED] * 6)
    shown = evidence.begin()
    assert_mode_ran(eager, ROCM, ROCM.mode("compile"), {"encoder-decoder"})
    assert any("declared fallback to eager" in note for note in shown.notes)
    with pytest.raises(Nonconformance, match="6 of 6 steps did not run in compile"):
        assert_mode_ran(eager, ROCM, ROCM.mode("compile"), ())


def test_a_declared_fallback_that_no_longer_happens_is_reported():
    with pytest.raises(Nonconformance, match="no longer happens"):
        assert_mode_ran(watched(UNCOMPILED, *[REPLAYED] * 5), ROCM, ROCM.mode("compile"), {"encoder-decoder"})


def test_one_silent_step_fails_unless_the_engine_is_draining():
    assert_mode_ran(watched(*[REPLAYED] * 5, {}), ROCM, ROCM.mode("compile"), ())
    with pytest.raises(Nonconformance, match="Decode step 1 "):
        assert_mode_ran(watched(REPLAYED, {}, *[REPLAYED] * 4), ROCM, ROCM.mode("compile"), ())


def test_a_saved_schedule_reads_back_whole_also_as_windows_saves_it(tmp_path, monkeypatch):
    monkeypatch.setenv("VC_CACHE", str(tmp_path))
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
