"""Files that users already hold must keep opening. Add a sample for a new format; never edit these."""

import json
from datetime import date
from pathlib import Path

import pytest
from report_builders import LLAMA, LLAMA_COMPILED, MISTRAL

from vllm_conformance.cli import main
from vllm_conformance.cli.reports import gate
from vllm_conformance.core.documents import tomllib
from vllm_conformance.core.outcome_record import OutcomeRecord
from vllm_conformance.models.catalogue import find_model
from vllm_conformance.results.known import Judgement, load_known_failures
from vllm_conformance.results.reader import read_report
from vllm_conformance.workloads.schedules import read_schedule, write_schedule

STORED = Path(__file__).parent / "stored"
# Written by those commits. In their reports, only the host's name and its folders were replaced.
COMMITS = ("668f74a", "bcda6b3")
RELEASED = STORED / "668f74a"


def assert_holds_every_field(report):
    lines = map(json.loads, (report.directory / "results.jsonl").read_text().splitlines())
    assert all(line.items() <= record.items() for line, record in zip(lines, report.records, strict=True))


def test_a_format_2_report_opens_whole_and_satisfies_its_profile(capsys):
    report = read_report(STORED / "bcda6b3" / "report")
    assert_holds_every_field(report)
    assert main(["gate", str(report.directory), "--require=smoke", f"--baseline={RELEASED / 'report'}"]) == 0
    assert "held to the whole smoke profile" in capsys.readouterr().out
    assert main(["gate", str(report.directory), "--require=standard"]) == 1


def test_a_format_2_reports_outcomes_are_read_and_its_drafted_entries_cover_them():
    report = read_report(STORED / "bcda6b3" / "failures")
    assert_holds_every_field(report)
    found = {case["id"].rpartition("/")[2]: case for case in report.cases if case["model"] == "llama"}
    assert found["transfer.sleep-1"]["why"] == "declared"
    assert next(case["trigger"] for case in report.cases if case["family"] == "combination")
    known = load_known_failures([STORED / "bcda6b3" / "known-failures.toml"])
    for name in ("scheduling.chunked-seed", "lora.other-prefix", "recompile.first-logprobs"):
        assert known.judge(found[name]["id"], OutcomeRecord.of(found[name]), "0.32.0", "", date(2030, 1, 1)).known


def test_a_format_1_report_opens_whole(capsys):
    directory = STORED / "report-format-1"
    report = read_report(directory)
    assert_holds_every_field(report)
    assert report.plan == [each["id"] for each in report.cases] == [LLAMA, LLAMA_COMPILED, MISTRAL]
    assert (report.shard, report.selection["profile"]) == ((1, 1), "standard")
    assert report.environments[0]["build"]["vllm"] == "0.32.0+cpu"
    assert report.cells[0]["steps"]["plain"]["worst"] == 0.02
    assert gate([directory]) == 0
    assert "cpu has 1 known failure" in capsys.readouterr().out


def test_a_format_1_known_failure_file_opens_whole():
    known = load_known_failures([STORED / "known-failures-format-1.toml"])

    def judge(vllm="0.32.0", device="Example device", today=date(2030, 1, 31)):
        return known.judge(LLAMA_COMPILED, OutcomeRecord("fail", "logprobs differ"), vllm, device, today)

    assert judge() == Judgement(True, "The fused kernel rounds early", "https://example.com/issues/1")
    assert judge(vllm="0.33.0") == judge(device="Other") == Judgement()
    assert "expired" in judge(today=date(2030, 2, 1)).problem
    assert [each.text for each in known.entries[1].patterns] == [
        "cpu/mistral/stock/*",
        "cpu/mistral/regional/*",
    ]


def test_the_released_commits_report_opens_whole_and_satisfies_the_same_profile(capsys):
    report = read_report(RELEASED / "report")
    assert_holds_every_field(report)
    assert main(["gate", str(report.directory), "--require=smoke"]) == 0
    assert "91 of 93 cases passed, held to the whole smoke profile" in capsys.readouterr().out
    assert main(["gate", str(report.directory), "--require=standard"]) == 1


def test_the_released_commits_drafted_failures_still_cover_its_report():
    known = load_known_failures([RELEASED / "known-failures.toml"])
    for case in read_report(RELEASED / "report").cases:
        judgement = known.judge(case["id"], OutcomeRecord.of(case), "0.32.0", "", date(2030, 1, 1))
        assert (judgement.known, judgement.problem) == (case["known"], "")


@pytest.mark.parametrize("commit", COMMITS)
def test_a_released_commits_recipe_opens_whole(commit):
    written, recipe = (
        tomllib.loads((STORED / commit / "recipe.toml").read_text()),
        find_model(str(STORED / commit / "recipe.toml")).recipe,
    )
    assert all(getattr(recipe, name) == written[name] for name in written.keys() - {"meant_for", "core"})


@pytest.mark.parametrize("commit", COMMITS)
def test_a_released_commits_schedule_opens_whole(tmp_path, monkeypatch, commit):
    monkeypatch.chdir(tmp_path)
    stored = STORED / commit / "schedule.json"
    assert write_schedule(read_schedule(stored)).read_text() == stored.read_text()


@pytest.mark.parametrize("commit", COMMITS)
def test_a_released_commits_report_that_lacks_cases_satisfies_no_profile(tmp_path, commit):
    records = read_report(STORED / commit / "report").records
    for record in (record for record in records if record["type"] == "plan"):
        record["cases"] = [each for each in record["cases"] if "/batch." not in each]
    kept = (record for record in records if record.get("family") != "batch")
    (tmp_path / "results.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in kept))
    assert (main(["gate", str(tmp_path)]), main(["gate", str(tmp_path), "--require=smoke"])) == (0, 1)
