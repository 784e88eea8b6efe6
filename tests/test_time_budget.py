"""Durations, shards of equal length, and runs with a time budget."""

from itertools import groupby

import pytest
from report_builders import LLAMA, LLAMA_BATCH, MISTRAL, case, cell, write_report
from running import LLAMA_EAGER, PLANTED, cases, checks, environment, suite

from vllm_conformance.cli import main
from vllm_conformance.cli.jobs import default_jobs
from vllm_conformance.core.cases import CaseId
from vllm_conformance.core.options import SELECTORS
from vllm_conformance.planning.durations import Durations, engine_of, shipped_durations
from vllm_conformance.planning.hindsight import Hindsight
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.priorities import likeliest_first, shipped_catches
from vllm_conformance.planning.selection import Selection
from vllm_conformance.results.hindsight import read_hindsight

STANDARD = plan(Selection("standard", ("cpu",)))


def ordered(hindsight=None, changed=()):
    return [each.id for each in likeliest_first(STANDARD, hindsight or Hindsight(), changed, shipped_catches())]


def listed(capsys, *words):
    assert main(["list", "--backend=cpu", *map(str, words)]) == 0
    return [CaseId.parse(line) for line in capsys.readouterr().out.split()]


@pytest.mark.parametrize("count", [2, 4, 8])
def test_shards_of_the_standard_profile_are_equally_long(capsys, count):
    shards = [listed(capsys, f"--shard={index}/{count}") for index in range(1, count + 1)]
    assert sorted(each for shard in shards for each in shard) == sorted(each.id for each in STANDARD)
    lengths = [sum(shipped_durations().in_turn(shard)) for shard in shards]
    assert max(lengths) < 1.05 * min(lengths)
    engines = [{engine_of(each) for each in shard} for shard in shards]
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
    durations, ids = read_hindsight([tmp_path]).durations, list(map(CaseId.parse, timed))
    assert sum(durations.in_turn(ids[:2])) == pytest.approx(8)
    assert sum(durations.in_turn(ids[2:])) == pytest.approx(30)
    alone = Durations({}, {}).fitted({ids[0]: 7.0}, {engine_of(ids[0]): 5.0})
    assert (alone.of_boot(ids[0]), alone.of_case(ids[0])) == (5, 2)


def test_shards_that_were_cut_by_different_times_are_not_one_run(tmp_path, capsys):
    one = write_report(tmp_path / "1", [case(LLAMA)], shard=[1, 2], selection={"durations": "a"})
    other = write_report(tmp_path / "2", [case(MISTRAL)], shard=[2, 2])
    assert main(["gate", str(one), str(other)]) == 1
    assert "durations a against absent" in capsys.readouterr().out
    assert Selection(shard=(1, 2), hindsight=Hindsight("a")).record()["durations"] == "a"


@pytest.mark.parametrize(
    "name", ["awq/eager/bfloat16/quantization.parity", "llama/eager/bfloat16/scheduling.fp8-kv-cache"]
)
def test_what_the_recording_host_could_not_run_is_not_taken_to_be_free(name):
    assert sum(shipped_durations().in_turn([CaseId.parse(f"cuda/{name}")])) > 1


def test_the_order_holds_every_case_and_comes_back_to_few_engines():
    order = ordered()
    assert sorted(order) == sorted(each.id for each in STANDARD)
    assert len(list(groupby(order, engine_of))) < 3 * len(set(map(engine_of, order)))


def test_a_baselines_unexpected_results_come_first(tmp_path):
    failed, known = "cpu/whisper/regional/bfloat16/recompile.depth", "cpu/falcon/regional/bfloat16/recompile.depth"
    write_report(tmp_path, [case(failed, "crash"), case(known, "fail", known=True), case(LLAMA)])
    order = list(map(str, ordered(read_hindsight([tmp_path]))))
    assert order[0] == failed
    assert order.index(known) > 100


@pytest.mark.parametrize(
    ("file", "part", "name"),
    [
        ("vllm/model_executor/models/falcon.py", "model", "falcon"),
        ("vllm_gaudi/lora/punica_wrapper/punica_hpu.py", "family", "lora"),
        ("vllm/v1/spec_decode/eagle.py", "family", "speculation"),
        ("vllm/v1/pool/pooler.py", "family", "pooling"),
    ],
)
def test_a_changed_file_brings_its_cases_forward(file, part, name):
    assert getattr(ordered(changed=[file])[0], part) == name != getattr(ordered()[0], part)


def test_the_changed_files_are_those_that_differ_from_the_baselines(tmp_path):
    sources = {"type": "sources", "files": ["1 vllm/same.py", "2 vllm/edited.py", "3 vllm/gone.py"]}
    hindsight = read_hindsight([write_report(tmp_path, [case(LLAMA)], extra=[sources])])
    now = {"vllm/same.py": "1", "vllm/edited.py": "9", "vllm/new.py": "4"}
    assert hindsight.changed(now) == ["vllm/edited.py", "vllm/gone.py", "vllm/new.py"]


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
    assert main(["gate", str(write_report(tmp_path / "a", smoke)), "--require=smoke"]) == 0
    assert main(["gate", str(write_report(tmp_path / "b", smoke, selection={"time_budget": 9})), "--require=smoke"])
    assert "a run with a time budget satisfies no profile" in capsys.readouterr().out


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "inf"])
def test_a_time_budget_is_a_positive_number(minutes, capsys, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "")  # So that it is put back after `run` sets it.
    assert main(["run", *LLAMA_EAGER, f"--time-budget={minutes}"]) == 2
    assert "minutes above 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    "chosen",
    [{"backend": ["hpu"]}, {"backend": ["cpu"], "model": ["llama"]}, {"backend": ["cpu"], "check": ["server"]}],
)
def test_an_accelerator_or_a_single_model_gets_one_job(chosen):
    assert default_jobs({name: each.get("default") for name, each in SELECTORS.items()} | chosen) == 1


@pytest.mark.parametrize(("cores", "jobs"), [({0}, 1), ({0, 1, 2}, 2)])
def test_smoke_boots_its_server_in_a_second_job_if_there_is_a_core_for_it(monkeypatch, cores, jobs):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: cores)
    monkeypatch.setattr("vllm_conformance.cli.jobs.BYTES_A_JOB", 1)
    defaults = {name: each.get("default") for name, each in SELECTORS.items()}
    assert default_jobs(defaults | {"backend": ["cpu"], "profile": "smoke"}) == jobs


@pytest.mark.long
@pytest.mark.parametrize("jobs", [1, 2])
def test_an_engine_that_hangs_until_the_time_is_up_is_a_timeout(tmp_path, jobs):
    hangs = "cpu/llama/eager/bfloat16/sampling.frequency-penalty-tokens"
    words = [*LLAMA_EAGER, *checks("batch.single", "sampling.frequency-penalty-tokens"), "--step-timeout=1400"]
    env = environment(PLANTED, PLANTED_FAULT="decode-hangs")
    result = suite("run", *words, f"--jobs={jobs}", "--time-budget=0.7", "--report", tmp_path, env=env)
    assert result.returncode == 1, result.stdout
    assert (cases(tmp_path)[hangs]["status"], cases(tmp_path)[hangs]["place"]) == ("timeout", "threading.py in wait")
