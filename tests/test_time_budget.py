"""Durations, shards of equal length, and runs with a time budget."""

import pytest
from report_builders import LLAMA, LLAMA_BATCH, MISTRAL, case, cell, write_report
from running import LLAMA_EAGER, PLANTED, cases, checks, environment, suite

from vllm_conformance.cli import jobs, main
from vllm_conformance.core.cases import CaseId
from vllm_conformance.core.options import RUN_OPTIONS, SELECTORS
from vllm_conformance.planning.cases import EngineId
from vllm_conformance.planning.durations import Durations, shipped_durations
from vllm_conformance.planning.hindsight import Hindsight
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.selection import Selection
from vllm_conformance.planning.shares import widest_first
from vllm_conformance.results.hindsight import Ran, read_hindsight

STANDARD = plan(Selection("standard", ("cpu",)))


def ordered(hindsight=None):
    known = hindsight or Hindsight()
    return [each.id for own in widest_first(STANDARD, known.failed, known.durations) for each in own]


def ran(name):
    return Ran(CaseId.parse(name), EngineId(CaseId.parse(name).cell, "plain"))


def listed(capsys, *words):
    assert main(["list", "--backend=cpu", *map(str, words)]) == 0
    return [CaseId.parse(line) for line in capsys.readouterr().out.split()]


@pytest.mark.parametrize("count", [2, 4, 8])
def test_shards_of_the_standard_profile_are_equally_long(capsys, count):
    shards = [plan(Selection("standard", ("cpu",), shard=(index, count))) for index in range(1, count + 1)]
    assert sorted(each.id for shard in shards for each in shard) == sorted(each.id for each in STANDARD)
    lengths = [sum(shipped_durations().in_turn(shard)) for shard in shards]
    assert max(lengths) < 1.05 * min(lengths)
    engines = [{each.engine for each in shard} for shard in shards]
    assert sum(map(len, engines)) == len(set.union(*engines))


def test_a_baselines_times_decide_the_shards(tmp_path, capsys):
    models = ("llama", "mistral", "qwen2", "gemma2")
    timed = [case(f"cpu/{each}/eager/bfloat16/parity.decode", seconds=90 if each == "qwen2" else 2) for each in models]
    words = [*(f"--model={each}" for each in models), "--mode=eager", "--check=parity.decode"]
    first = listed(capsys, *words, "--shard=1/2", "--baseline", write_report(tmp_path, timed))
    assert [each.model for each in first] == ["qwen2"]


def test_a_fit_tells_a_boot_from_its_first_case_and_keeps_each_models_total(tmp_path):
    timed = {LLAMA: 7.0, LLAMA_BATCH: 1.0, MISTRAL: 30.0}
    boots = [cell("cpu/llama/eager/bfloat16", boot=5.0), cell("cpu/mistral/eager/bfloat16", boot=5.0)]
    write_report(tmp_path, [case(name, seconds=seconds) for name, seconds in timed.items()], extra=boots)
    durations, ids = read_hindsight([tmp_path]).durations, list(map(ran, timed))
    assert sum(durations.in_turn(ids[:2])) == pytest.approx(8)
    assert sum(durations.in_turn(ids[2:])) == pytest.approx(30)
    alone = Durations({}, {}).fitted([(ids[0], 7.0)], {ids[0].engine: 5.0})
    assert (alone.of_boot(ids[0]), alone.of_case(ids[0])) == (5, 2)


def test_shards_that_were_cut_by_different_times_are_not_one_run(tmp_path, capsys):
    one = write_report(tmp_path / "1", [case(LLAMA)], shard=[1, 2], selection={"durations": "a"})
    other = write_report(tmp_path / "2", [case(MISTRAL)], shard=[2, 2])
    assert main(["gate", str(one), str(other)]) == 1
    assert "durations a against absent" in capsys.readouterr().out
    assert Selection(shard=(1, 2), hindsight=Hindsight("a")).record()["durations"] == "a"


@pytest.mark.parametrize(
    "name", ["fp8-block/eager/bfloat16/quantization.parity", "llama/eager/bfloat16/scheduling.fp8-kv-cache"]
)
def test_what_the_recording_host_could_not_run_is_not_taken_to_be_free(name):
    assert sum(shipped_durations().in_turn([ran(f"cuda/{name}")])) > 0.5


def test_the_order_holds_every_case_and_asks_each_requirement_early():
    order = ordered()
    assert sorted(order) == sorted(each.id for each in STANDARD)
    assert len({each.requirement for each in order[: len(order) // 2]}) > 0.8 * len(
        {each.requirement for each in order}
    )


def test_a_baselines_unexpected_results_come_first(tmp_path):
    failed, known = "cpu/whisper/regional/bfloat16/recompile.depth", "cpu/llava/regional/bfloat16/recompile.depth"
    write_report(tmp_path, [case(failed, "crash"), case(known, "fail", known=True), case(LLAMA)])
    order = list(map(str, ordered(read_hindsight([tmp_path]))))
    assert order.index(failed) < 30 < 100 < order.index(known)


def test_what_was_left_out_holds_but_is_neither_conformant_nor_a_profile(tmp_path, capsys):
    left_out = {"type": "left_out", "cases": [MISTRAL], "stopped": []}
    parts = {"selection": {"time_budget": 2}, "extra": [left_out]}
    report = str(write_report(tmp_path / "new", [case(LLAMA)], plan=[LLAMA, MISTRAL], **parts))
    baseline = str(write_report(tmp_path / "old", [case(LLAMA), case(MISTRAL)]))
    assert main(["gate", report, "--baseline", baseline]) == 0
    printed = capsys.readouterr().out
    assert "Conformant: no (the evidence left out 1 of 2 cases" in printed
    assert "no case ran on mistral" in printed
    lost = write_report(tmp_path / "lost", [case(LLAMA)], plan=[LLAMA, MISTRAL, LLAMA_BATCH], **parts)
    assert main(["gate", str(lost)]) == 1


def test_a_time_budget_that_had_room_for_everything_still_satisfies_no_profile(tmp_path, capsys):
    smoke = [case(str(each.id)) for each in plan(Selection("smoke", ("cpu",)))]
    assert (
        main(["gate", str(write_report(tmp_path / "a", smoke, selection={"profile": "smoke"})), "--require=smoke"]) == 0
    )
    assert main(
        [
            "gate",
            str(write_report(tmp_path / "b", smoke, selection={"time_budget": 9, "profile": "smoke"})),
            "--require=smoke",
        ]
    )
    assert "a run with a time budget satisfies no profile" in capsys.readouterr().out


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "inf"])
def test_a_time_budget_is_a_positive_number(minutes, capsys, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "")  # So that it is put back after `run` sets it.
    assert main(["run", *LLAMA_EAGER, f"--time-budget={minutes}"]) == 2
    assert "minutes above 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("chosen", "cores", "on_devices", "expected"),
    [
        ({"backend": ["cpu"], "profile": "smoke"}, 1, None, (1, 1)),
        ({"backend": ["cpu"]}, 6, None, (6, 1)),
        ({"backend": ["cpu"], "check": ["server"]}, 6, None, (1, 1)),
        ({"backend": ["cuda"]}, 8, (1, 12), (8, 8)),
        ({"backend": ["hpu"]}, 32, (4, 1), (5, 1)),
        ({"backend": ["tt"]}, 32, None, (1, 1)),
    ],
)
def test_the_workers_follow_the_cores_and_the_room_on_the_devices(monkeypatch, chosen, cores, on_devices, expected):
    monkeypatch.setattr(jobs, "_cores", lambda: cores)
    monkeypatch.setattr(jobs, "BYTES_A_JOB", 1)
    monkeypatch.setattr(jobs.Host, "room_on_devices", lambda *_: on_devices)
    assert (
        jobs.default_jobs({name: each.get("default") for name, each in (SELECTORS | RUN_OPTIONS).items()} | chosen)
        == expected
    )


@pytest.mark.long
@pytest.mark.parametrize("workers", [1, 2])
def test_an_engine_that_hangs_until_the_time_is_up_is_a_timeout(tmp_path, workers):
    hangs = "cpu/llama/eager/bfloat16/sampling.frequency-penalty-tokens"
    words = [*LLAMA_EAGER, *checks("batch.single", "sampling.frequency-penalty-tokens"), "--step-timeout=1400"]
    env = environment(PLANTED, PLANTED_FAULT="decode-hangs")
    result = suite("run", *words, f"--jobs={workers}", "--time-budget=0.7", "--report", tmp_path, env=env)
    assert result.returncode == 1, result.stdout
    assert (cases(tmp_path)[hangs]["status"], cases(tmp_path)[hangs]["place"]) == ("timeout", "threading.py in wait")
