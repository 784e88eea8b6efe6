"""Parts of the harness that a CPU run does not reach."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from vllm_conformance import internals
from vllm_conformance.backends import known_backends
from vllm_conformance.cli import doctor
from vllm_conformance.core import evidence
from vllm_conformance.core.errors import Nonconformance
from vllm_conformance.core.facts import ServedLayer, Stack
from vllm_conformance.core.secrets import WITHHELD, shown
from vllm_conformance.core.traffic import Run, Step
from vllm_conformance.engine import devices
from vllm_conformance.engine.child import stack
from vllm_conformance.engine.environment import base_environment, reportable
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.oracle.proofs import assert_mode_ran, repeated_layers
from vllm_conformance.planning.deployments import HAND_OVER
from vllm_conformance.planning.features import PLAIN, Setup
from vllm_conformance.pool.pool import EnginePool
from vllm_conformance.process import progress
from vllm_conformance.process.supervision import log_tail
from vllm_conformance.specs.spec import SIBLING, EngineSpec

ROCM = known_backends()["rocm"]
UNCOMPILED, REPLAYED = {"python-layers": 3}, {"whole-graph": 1}


class WouldWait(Exception):
    pass


def refuse_to_wait():
    raise WouldWait


def claim(count, environment, backend=ROCM, sharers=1):
    return devices.claim(backend, ["0", "1", "2"], count, environment, refuse_to_wait, sharers)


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


def test_sharers_spread_over_the_devices_and_then_wait(own_locks):
    with ExitStack() as engines:
        given = [engines.enter_context(claim(1, {}, sharers=2))["HIP_VISIBLE_DEVICES"] for _ in range(6)]
        assert given == ["0", "1", "2", "0", "1", "2"]
        with pytest.raises(WouldWait), claim(1, {}, sharers=2):
            pass


def test_ranks_never_share_a_device_with_each_other(own_locks):
    with claim(2, {}, sharers=2), claim(2, {}, sharers=2) as second:
        assert second["HIP_VISIBLE_DEVICES"] == "2,0"


@pytest.mark.parametrize(("first", "second"), [(1, 4), (4, 1)])
def test_an_engine_that_does_not_share_has_its_device_alone(own_locks, first, second):
    one_device = {"HIP_VISIBLE_DEVICES": "0"}
    with claim(1, one_device, sharers=first), pytest.raises(WouldWait), claim(1, one_device, sharers=second):
        pass
    with claim(1, one_device, sharers=second) as afterwards:
        assert afterwards == {}


def test_one_engine_at_a_time_holds_a_device_while_it_waits_for_another(own_locks):
    first = EngineSpec(ROCM, built_in_models()["llama"], ROCM.mode("eager"), "bfloat16", Setup.of([HAND_OVER]))
    second = replace(first, setup=replace(first.setup, name=f"{first.setup.name}{SIBLING}second"))
    assert [spec.boots_a_second_engine(1) for spec in (first, second, replace(first, setup=PLAIN))] == [
        True,
        False,
        False,
    ]
    turn = partial(devices.turn_to_hold_and_wait, ROCM, refuse_to_wait)
    with turn(), claim(3, {}), pytest.raises(WouldWait), turn():
        pass


@pytest.mark.parametrize(
    ("setup", "arguments", "is_alone"),
    [
        (PLAIN, {"kv_cache_memory_bytes": 1}, False),
        (Setup("server", served=True), {"kv_cache_memory_bytes": 1}, False),
        (Setup("timed", served=True, cold=True), {"kv_cache_memory_bytes": 1}, True),
        (PLAIN, {"gpu_memory_utilization": 0.1}, True),
    ],
)
def test_timed_engines_and_those_that_size_their_cache_do_not_share(setup, arguments, is_alone):
    spec = EngineSpec(ROCM, built_in_models()["llama"], ROCM.mode("eager"), "bfloat16", setup)
    assert spec.needs_whole_device(arguments) == is_alone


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
    harmless = {"VLLM_MAX_TOKENS_PER_EXPERT": "4", "PT_HPU_LAZY_MODE": "1"}
    secret = {
        "VLLM_API_KEY": "a",
        "HF_TOKEN": "b",
        "VLLM_S3_SECRET_ID": "c",
        "VLLM_URL": "https://me:d@example.com",
    }
    found = reportable(harmless | secret | {"HOME": "/home"})
    assert {name: value for name, value in found.items() if not value.startswith("(withheld, mark ")} == harmless
    assert "HOME" not in found


def test_a_set_up_overrides_the_backend_which_overrides_the_suite():
    backend = replace(ROCM, engine_args={"max_num_seqs": 32, "kv_cache_memory_bytes": None, "extra": {"a": 1}})
    spec = EngineSpec(backend, built_in_models()["llama"], backend.mode("eager"), "bfloat16")
    checkpoint = Checkpoint("folder", 512, (), None, 64, None, (), frozenset())
    arguments = spec.arguments(checkpoint, {"max_num_seqs": 1, "extra": {"b": 2}}, False)
    assert (arguments["max_num_seqs"], arguments["extra"]) == (1, {"a": 1, "b": 2})
    assert "kv_cache_memory_bytes" not in arguments


@pytest.mark.parametrize(("positions", "length"), [(None, 2048), (4096, 2048), (1024, 1024)])
def test_a_set_up_gets_no_more_positions_than_the_model_has(positions, length):
    spec = EngineSpec(ROCM, built_in_models()["llama"], ROCM.mode("eager"), "bfloat16")
    checkpoint = replace(Checkpoint("folder", 512, (), None, 64, None, (), frozenset()), max_length=positions)
    assert spec.arguments(checkpoint, {"max_model_len": 2048}, False)["max_model_len"] == length


def watched(prefill, *decodes):
    return [Run((), (Step(0, 0, 1, (prefill,)), *(Step(0, 1, 0, (signals,)) for signals in decodes)))]


def test_a_declared_fallback_is_shown_and_an_undeclared_one_fails():
    eager = watched(*[UNCOMPILED] * 6)
    said = evidence.begin()
    assert_mode_ran(eager, ROCM, ROCM.mode("compile"), {"encoder-decoder"})
    assert any("declared fallback to eager" in note for note in said.notes)
    with pytest.raises(Nonconformance, match="6 of 6 steps did not run in compile"):
        assert_mode_ran(eager, ROCM, ROCM.mode("compile"), ())


def test_a_declared_fallback_that_no_longer_happens_is_reported():
    with pytest.raises(Nonconformance, match="no longer happens"):
        assert_mode_ran(watched(UNCOMPILED, *[REPLAYED] * 5), ROCM, ROCM.mode("compile"), {"encoder-decoder"})


def test_one_silent_step_fails_unless_the_engine_is_draining():
    assert_mode_ran(watched(*[REPLAYED] * 5, {}), ROCM, ROCM.mode("compile"), ())
    with pytest.raises(Nonconformance, match="Decode step 1 "):
        assert_mode_ran(watched(REPLAYED, {}, *[REPLAYED] * 4), ROCM, ROCM.mode("compile"), ())


def test_a_boots_arguments_are_shown_without_their_secrets():
    arguments = {"hf_token": "a", "max_num_batched_tokens": 192, "extra": {"url": "s3://me:b@host", "sizes": (1, 2)}}
    assert shown("", arguments | {"auth": {"user": "c"}, "path": Path("model"), "pass_config": {"fuse": True}}) == {
        "hf_token": WITHHELD,
        "max_num_batched_tokens": 192,
        "extra": {"url": WITHHELD, "sizes": [1, 2]},
        "auth": WITHHELD,
        "path": "model",
        "pass_config": {"fuse": True},
    }


@pytest.mark.parametrize(
    ("length", "switch", "long_rope", "padded"),
    [(13, None, False, 16), (13, 64, True, 72), (13, 4096, True, 4104), (13, 64, False, 16), (59, 60, False, 60)],
)
def test_the_reference_pads_to_the_engines_side_of_longropes_switch(length, switch, long_rope, padded):
    service = pytest.importorskip("vllm_conformance.reference.child.service")
    assert service.padded_length(length, switch, long_rope) == padded


def test_a_device_count_that_raises_is_kept_with_its_cause(monkeypatch):
    installed = SimpleNamespace(
        platform_classes=lambda: ("acme.Platform",),
        version=lambda: "1",
        device_name=lambda: "Acme",
        device_count=lambda: 1 // 0,
        model_sources=tuple,
        server_command=tuple,
        argument_fields=dict,
        server_arguments=frozenset,
        warmed_logprobs=dict,
        compiler_choices=tuple,
        device_memory=int,
    )
    monkeypatch.setattr(internals, "installed", installed, raising=False)
    monkeypatch.setattr(stack, "source_digest", lambda packages: "")
    assert stack.inspect_stack().count_error.startswith("ZeroDivisionError")


@pytest.mark.parametrize("heading", ["Fatal Python error: Illegal instruction", "Current thread 0x1:"])
def test_a_fatal_signal_or_a_hang_is_shown_by_its_innermost_calls(tmp_path, heading):
    calls = [f'  File "layer{depth}.py", line 1 in forward' for depth in range(40)]
    log = tmp_path / "engine.log"
    log.write_text("\n".join(["booted", heading, "Current thread 0x1:", *calls]))
    shown = log_tail(log)
    assert (heading in shown, "layer0.py" in shown, "layer39.py" in shown) == (True, True, False)


def test_a_long_wait_names_the_running_case(monkeypatch):
    said, now = [], [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    notices = progress.Progress(said.append)
    notices.begin("cpu/llama/eager/bfloat16/batch.drain")
    with notices.during("boot", "booting") as waiting:
        now[0] = 6
        waiting()
    assert said == ["cpu/llama/eager/bfloat16/batch.drain: booting (6 s)"]


@pytest.mark.parametrize("backend", ["cuda", "xpu"])
def test_whispers_whole_graphs_are_its_declared_fallback_though_they_would_prove_the_asked_mode_too(backend):
    gpu, said = known_backends()[backend], evidence.begin()
    assert_mode_ran(watched(UNCOMPILED, *[REPLAYED] * 5), gpu, gpu.mode("compile"), {"encoder-decoder"})
    assert any("declared fallback to graphs" in note for note in said.notes)


def test_doctor_says_first_which_modes_the_stack_cannot_offer(monkeypatch, capsys):
    build, need = {"a-plugin-with-a-long-name": "2.6.3"}, "Intel's fork of torch"
    found = Stack(("vllm_gaudi.platform.HpuPlatform",), build, unmet_needs=(need,))
    monkeypatch.setattr(EnginePool, "stack", lambda pool: found)
    assert doctor.examine() == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"This stack does not have {need}, so these will be unsupported: mode lazy, mode lazy-")
    assert "a-plugin-with-a-long-name  2.6.3" in printed


@pytest.mark.parametrize(("own", "threads"), [(None, "1"), ("3", "3"), ("3,1", "3")])
def test_numba_gets_as_many_threads_as_torch(monkeypatch, own, threads):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", own) if own else monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert base_environment(workers=10**4)["NUMBA_NUM_THREADS"] == threads


def test_layers_repeat_within_their_own_list_and_type():
    tower = [ServedLayer(f"tower.layers.{index}", "patches", ()) for index in range(3)]
    language = [ServedLayer(f"model.layers.{index}", "tokens", ()) for index in range(4)]
    repeats = repeated_layers([*tower, *language], ["full", "sliding", "full", "sliding"])
    assert [layer.name for layer in repeats] == ["tower.layers.2", "model.layers.3"]
