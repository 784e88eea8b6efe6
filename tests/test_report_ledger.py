import json
import signal
import subprocess
import sys
from unittest import mock

import pytest
from report_builders import (
    LLAMA,
    LLAMA_BATCH,
    MISTRAL,
    case,
    cell,
    drop_last_lines,
    environment,
    ruling_on,
    write_report,
)

from vllm_conformance import cli
from vllm_conformance.core.errors import UsageError
from vllm_conformance.results.ledger import Ledger, check_vacant
from vllm_conformance.results.reader import MAX_REPORT_BYTES, finished_cases, read_report
from vllm_conformance.session.views import write_views

OPENING = '{"type": "run", "format": 1}\n'


def test_unknown_types_and_fields_survive_a_resume(tmp_path):
    novel = {"type": "power", "watts": 300}
    write_report(tmp_path, [case(LLAMA, colour="green")], extra=[novel])
    Ledger.resume(tmp_path).close(False, {})
    report = read_report(tmp_path)
    assert novel in report.records
    assert report.cases[0]["colour"] == "green"


def test_numbers_that_are_not_finite_are_written_as_null(tmp_path):
    plot = {"limit": 1.0, "values": (0.5, float("inf"))}
    write_report(tmp_path, [case(LLAMA, measurements={"rms": float("nan")}, plot=plot)])
    (stored,) = read_report(tmp_path).cases
    assert stored["measurements"] == {"rms": None}
    assert stored["plot"]["values"] == [0.5, None]


def test_an_existing_report_is_refused_and_left_alone(tmp_path):
    before = (write_report(tmp_path, [case(LLAMA)]) / "results.jsonl").read_bytes()
    with pytest.raises(UsageError, match="--overwrite"):
        check_vacant(tmp_path)
    with pytest.raises(UsageError, match="--overwrite"):
        Ledger.create(tmp_path, overwrite=False)
    assert (tmp_path / "results.jsonl").read_bytes() == before


def test_overwriting_removes_only_the_reports_own_files(tmp_path):
    ledger = Ledger.create(tmp_path, overwrite=False)
    assert ledger.append_log("cpu/llama.log", "one\n") == "logs/cpu/llama.log"
    assert ledger.append_log("logs/cpu/llama.log", "two\n") == "logs/cpu/llama.log"
    ledger.close(False, {})
    write_views(tmp_path)
    assert (tmp_path / "logs/cpu/llama.log").read_text() == "one\ntwo\n"
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "logs/driver.log").write_text("mine")

    Ledger.create(tmp_path, overwrite=True).close(False, {})

    left = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {".lock", "results.jsonl", "notes.txt", "driver.log"}


def test_a_log_stays_inside_the_report(tmp_path):
    ledger = Ledger.create(tmp_path / "report", overwrite=False)
    for name in ("../../out.log", str(tmp_path / "out.log")):
        with pytest.raises(UsageError, match="outside"):
            ledger.append_log(name, "text")
    ledger.close(False, {})


def test_a_live_run_locks_its_folder_and_a_killed_one_leaves_it_readable(tmp_path):
    script = (
        "import json, sys; from vllm_conformance.results.ledger import Ledger\n"
        "ledger = Ledger.create(sys.argv[1], False); ledger.write(json.loads(sys.argv[2]))\n"
        "print(flush=True); input()"
    )
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}\n{script}"]
    with subprocess.Popen(
        [*command, tmp_path, json.dumps(case(LLAMA))], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as run:
        run.stdout.readline()
        with pytest.raises(UsageError, match="another run"):
            Ledger.create(tmp_path, overwrite=True)
        with pytest.raises(UsageError, match="another run"):
            Ledger.resume(tmp_path)
        run.kill()
        assert run.wait() == -signal.SIGKILL
    report = read_report(tmp_path)
    assert (report.cases, report.ended) == ([case(LLAMA)], False)
    Ledger.resume(tmp_path).close(False, {})


def test_resume_keeps_finished_cells_only(tmp_path):
    finished = cell("cpu/mistral/eager/bfloat16")
    extra = [finished, cell("cpu/llama/eager/bfloat16"), {"type": "problem", "message": "dead pattern"}]
    write_report(tmp_path, [case(MISTRAL), case(LLAMA)], plan=[MISTRAL, LLAMA, LLAMA_BATCH], extra=extra)
    write_views(tmp_path)

    ledger = Ledger.resume(tmp_path)
    report = read_report(tmp_path)
    ledger.close(False, {})

    assert (report.cases, report.cells) == ([case(MISTRAL)], [finished])
    assert (report.problems, report.ended) == ([], False)
    assert not (tmp_path / "junit.xml").exists()


def test_a_report_cut_at_any_byte_reads_fails_and_resumes(tmp_path):
    ids = [MISTRAL, LLAMA, LLAMA_BATCH]
    path = write_report(tmp_path, [case(each) for each in ids]) / "results.jsonl"
    whole = path.read_bytes()
    plan_ends = whole.index(b'{"type": "environment"')
    for length in range(len(whole) - 1):
        path.write_bytes(whole[:length])
        report = read_report(tmp_path)
        assert not ruling_on(report).verdict.yes, length
        if length >= plan_ends and length % 23 == 0:
            ledger = Ledger.resume(tmp_path)
            ledger.write(environment())
            for case_id in sorted(set(ids) - finished_cases(report)):
                ledger.write(case(case_id))
            ledger.close(False, {})
            assert ruling_on(read_report(tmp_path)).verdict.yes, length


def test_resuming_with_another_plan_does_not_hold(tmp_path):
    drop_last_lines(write_report(tmp_path, [case(LLAMA), case(MISTRAL)]), 2)
    ledger = Ledger.resume(tmp_path)
    ledger.write({"type": "plan", "cases": [LLAMA], "shard": None, "selection": {}})
    ledger.close(False, {})
    assert ruling_on(read_report(tmp_path)).objections == [f"Refused: {tmp_path}: the file holds more than one run"]


def test_line_ends_a_byte_order_mark_and_blank_lines_change_nothing(tmp_path):
    path = write_report(tmp_path, [case(LLAMA)]) / "results.jsonl"
    expected = read_report(tmp_path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert read_report(tmp_path) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<html>", ":1: not a report"),
        ('{"type": "case"}\n', ":1: not a report"),
        ('{"type": "run", "format": 3}\n', "newer vllm-conformance"),
        (OPENING + "{oops\n" + OPENING, ":2: a damaged report"),
        (OPENING + "[]\n", ":2: not a JSON object"),
        (OPENING + json.dumps(case(LLAMA, "ok")), "status 'ok'"),
        (OPENING + json.dumps(case(LLAMA, known="false")), "'known'"),
        (OPENING + '{"type": "plan", "cases": ["llama"]}', "not a case id"),
        (OPENING + '{"type": "plan", "cases": [], "shard": [3, 2]}', "shard"),
        (OPENING + '{"type": "cell", "cell": "a", "steps": {"plain": 1}}', "steps"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_is_not_resumed(tmp_path, text, cause):
    (tmp_path / "results.jsonl").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_report(tmp_path)
    with pytest.raises(UsageError, match=cause):
        Ledger.resume(tmp_path)
    assert (tmp_path / "results.jsonl").read_text() == text


def test_an_oversized_report_is_refused_unread(tmp_path):
    with (tmp_path / "results.jsonl").open("wb") as file:
        file.truncate(MAX_REPORT_BYTES + 1)
    with pytest.raises(UsageError, match="1024 MiB"):
        read_report(tmp_path)


def test_a_wrong_path_says_what_to_name(tmp_path):
    write_report(tmp_path / "one", [case(LLAMA)])
    for path, cause in (("two", "no such folder"), (".", "subfolders"), ("one/results.jsonl", "is a file")):
        with pytest.raises(UsageError, match=cause):
            read_report(tmp_path / path)


@pytest.mark.parametrize(
    ("error", "line"), [(OSError(28, "No space left on device"), "No space left"), (MemoryError(), "out of memory")]
)
def test_a_host_that_runs_short_gives_no_verdict(tmp_path, capsys, monkeypatch, error, line):
    write_report(tmp_path / "one", [case(LLAMA)])
    monkeypatch.setattr("pathlib.Path.write_text", mock.Mock(side_effect=error))
    assert cli.main(["gate", str(tmp_path / "one"), f"--output={tmp_path / 'merged'}"]) == 2
    [said] = capsys.readouterr().err.splitlines()
    assert line in said
