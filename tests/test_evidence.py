"""No verdict is green without evidence."""

import re
import shutil
import time
from unittest.mock import MagicMock

import pytest
from report_builders import LLAMA, LLAMA_BATCH, MISTRAL, case, ruling_on, write_report
from running import ROOT

from vllm_conformance.cli import main
from vllm_conformance.core.errors import Crash, OutOfTime, SuiteError, Timeout, Unsupported, looking_into
from vllm_conformance.core.unsupported import Reason, ruled_out
from vllm_conformance.process import progress
from vllm_conformance.process.service import own_fault
from vllm_conformance.reference.client import ReferenceClient
from vllm_conformance.results.known import load_known_failures
from vllm_conformance.results.reader import read_report

SOURCES = [*(ROOT / "src").rglob("*.py"), *(ROOT / "conformance").glob("*.py")]


@pytest.fixture
def gate(capsys):
    return lambda *words: (main(["gate", *map(str, words)]), capsys.readouterr().out)


def unsupported(case_id, reason, *culprits):
    return case(case_id, **ruled_out(reason, "it", culprits=culprits).record.fields())


@pytest.mark.parametrize(
    ("reason", "selection", "shard", "holds"),
    [
        (Reason.ARGUMENTS, {}, None, False),
        (Reason.ARGUMENTS, {}, [1, 2], False),
        (Reason.REFERENCE, {}, [1, 2], False),
        (Reason.REFUSED, {}, None, False),
        (Reason.MODEL, {}, [1, 2], True),
        (Reason.DECLARED, {}, None, True),
        (Reason.DECLARED, {"checks": ["parity", "batch"]}, None, False),
    ],
)
def test_a_selected_core_family_must_be_proved_on_some_model(tmp_path, gate, reason, selection, shard, holds):
    write_report(tmp_path, [case(LLAMA_BATCH), unsupported(LLAMA, reason)], selection=selection, shard=shard)
    assert ruling_on(read_report(tmp_path)).verdict.yes is holds
    assert ("the core family parity was proved on no model" not in gate(tmp_path)[1]) is holds


def test_one_model_is_enough_to_prove_a_family(tmp_path, gate):
    assert gate(write_report(tmp_path, [case(MISTRAL), unsupported(LLAMA, Reason.ARGUMENTS)]))[0] == 0


@pytest.mark.parametrize(("named", "status", "heading"), [(["llama", "mistral"], 1, "Refused"), ([], 0, "Left out")])
def test_a_model_whose_output_nobody_judged_is_not_proved_by_another(tmp_path, gate, named, status, heading):
    cases = [case(MISTRAL), case(LLAMA_BATCH), unsupported(LLAMA, Reason.REFERENCE)]
    found, printed = gate(write_report(tmp_path, cases, selection={"models": named}))
    assert found == status
    assert f"{heading}:\n  cpu: the output of llama was not judged. The reference cannot follow it" in printed


def test_a_model_that_no_engine_served_is_named(tmp_path, gate):
    cases = [case(LLAMA), unsupported(LLAMA_BATCH, Reason.MODEL), unsupported(MISTRAL, Reason.MODEL)]
    assert "Left out:\n  cpu: every case of mistral is unsupported" in gate(write_report(tmp_path, cases))[1]


def test_a_vendors_own_checks_are_named(tmp_path, gate):
    printed = gate(write_report(tmp_path, [case(LLAMA), case("cpu/llama/eager/bfloat16/acme_checks.traces")]))[1]
    assert "Your own checks:\n  cpu: 1 of 1 case passed (acme_checks.traces)" in printed


def test_a_mode_that_did_not_serve_is_not_proved_by_its_passes(tmp_path, gate):
    fell_back = case("cpu/llama/compile/bfloat16/mode.execution", "fail", kind="other-mode")
    printed = gate(write_report(tmp_path, [case(LLAMA), fell_back]))[1]
    assert "Left out:\n  cpu/llama/compile/bfloat16: the mode did not serve" in printed
    assert "`explain` may find it" not in printed


def test_a_refusal_is_said_once_and_is_not_called_worse_than_the_baseline(tmp_path, gate):
    old, new = (
        write_report(tmp_path / "old", [case(LLAMA)]),
        write_report(tmp_path / "new", [case(LLAMA), case(MISTRAL)]),
    )
    status, printed = gate(new, "--baseline", old, "--only-regressions", "--require", "standard")
    headline = printed.splitlines()[0]
    assert (status, headline.partition(":")[0], headline.count("covers 2 of")) == (1, "May not ship", 1)


@pytest.mark.parametrize(
    ("plan", "said"),
    [
        ({}, r"no \(the evidence covers 2 of the [\d,]+ cases of the standard profile on cpu"),
        ({"profile_sizes": {"cpu": 3}}, r"no \(the evidence covers 2 of the 3 cases"),
        ({"profile_sizes": {"cpu": 2}, "beyond_profile": [LLAMA]}, r"no \(the evidence covers 1 of the 2 cases"),
        ({"profile_sizes": {"cpu": 2}}, r"yes \(2 of 2 cases passed, held to the whole standard profile"),
    ],
)
def test_only_a_whole_profile_is_conformant(tmp_path, gate, plan, said):
    status, printed = gate(write_report(tmp_path, [case(LLAMA), case(MISTRAL)], of_plan=plan))
    assert (status, bool(re.search(f"Conformant: {said}", printed))) == (0, True), printed


def test_a_report_is_no_baseline_for_itself_or_for_its_copy(tmp_path, gate):
    one, other = (write_report(tmp_path / name, [case(LLAMA)]) for name in ("one", "other"))
    for baseline in (one, shutil.copytree(one, tmp_path / "copy")):
        status, said = gate(one, "--baseline", baseline)
        assert (status, "no baseline for itself" in said) == (1, True)
    assert gate(one, "--baseline", other)[0] == 0


@pytest.mark.parametrize(("now", "status"), [(["not"], 0), (["not", "enum"], 1)])
def test_a_refusal_is_shown_apart_and_may_not_grow(tmp_path, gate, now, status):
    schema = "cpu/llama/eager/bfloat16/structured.schema-x"
    old = write_report(tmp_path / "old", [case(LLAMA), case(schema, notes=["vLLM refuses some schemas with if, not"])])
    new = write_report(tmp_path / "new", [case(LLAMA), unsupported(schema, Reason.REFUSED, *now)])
    found, said = gate(new, "--baseline", old)
    assert found == status
    assert "Refused, and not declared:\n  cpu: 1 unsupported case of structured.schema-x" in said


def test_a_pair_that_no_case_served_together_is_not_proved(tmp_path, gate):
    apart = [{"outcome": "apart", "of": pair} for pair in (["draft", "pp2"], ["lora", "tp2"])]
    right = [{"outcome": "right", "of": ["lora", "ngram", "tp2"]}]
    write_report(tmp_path, [case(LLAMA, meetings=apart), case(MISTRAL, meetings=right)])
    assert "cpu: never served together: draft + pp2\n" in gate(tmp_path)[1]


def test_one_function_makes_a_case_unsupported():
    assert [file.name for file in SOURCES if re.search(r"(?<!class )\b(Unsupported|Refused)\(", file.read_text())] == []


def test_each_shipped_scope_tells_its_fault_by_more_than_words():
    entries = load_known_failures(sorted((ROOT / "fixtures" / "known-failures").glob("*.toml"))).entries
    marks = ("place", "culprits", "max_error", "max_gap", "requests")
    assert [each.origin for each in entries if each.is_scope and not any(getattr(each, mark) for mark in marks)] == []
    # `max_error` says nothing of a failure that has only a gap.
    of_tokens = (each for each in entries if "rules out" in " ".join([each.signature, *each.more_signatures]))
    assert [each.origin for each in of_tokens if each.is_scope and not (each.max_gap or each.requests)] == []


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def wait_in_silence(clock, waiter, seconds):
    began = clock[0]
    with waiter.during("serving", "") as waiting:
        while clock[0] - began < seconds:
            if waiting(clock[0] - began):
                return "hung"
            clock[0] += 0.5
    return "answered"


@pytest.mark.parametrize(
    ("longest", "budget_left", "silence", "ending"),
    [(1, 40, 999, "hung"), (1, 5, 999, "hung"), (1, 5, 9, "answered"), (60, 40, 999, "stopped"), (1, 0, 9, "stopped")],
)
def test_the_end_of_a_time_budget_tells_a_hang_from_a_slow_step(clock, longest, budget_left, silence, ending):
    waiter = progress.Progress(lambda text: None)
    wait_in_silence(clock, waiter, longest)
    waiter.deadline = clock[0] + budget_left
    try:
        found = wait_in_silence(clock, waiter, silence)
    except OutOfTime:
        found = "stopped"
    assert found == ending
    assert clock[0] <= waiter.deadline + progress.OVERTIME_SECONDS + 1


def test_a_failure_outlives_a_time_budget_that_ends_while_it_is_taken_apart():
    with pytest.raises(OutOfTime) as end, looking_into(crash := Crash("It died.")):
        raise OutOfTime
    assert end.value.found is crash


def test_an_outcome_keeps_its_facts_when_it_gains_details():
    crash = Crash("It died.", "Of a signal.", frame="a.py:1 in f", place="a.py in f")
    amended = crash.amended("Again.", trigger=("lora",))
    assert str(amended) == "The smallest set that fails is: lora.\nIt died.\nOf a signal.\nAgain."
    assert (amended.frame, amended.record.place, amended.record.clause) == ("a.py:1 in f", "a.py in f", "It died.")


def raised_in_a_child(error):
    try:
        raise error
    except Exception as caught:
        return own_fault("The suite failed in a child process", caught)


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        (raised_in_a_child(KeyError("rope_theta")), Unsupported),
        (raised_in_a_child(OSError(28, "No space left on device")), SuiteError),
        (raised_in_a_child(MemoryError()), SuiteError),
        (Crash("The engine's process died."), SuiteError),
        (Timeout("The engine hung."), SuiteError),
    ],
)
def test_an_accident_of_the_host_does_not_rule_an_architecture_out(tmp_path, ending, outcome):
    (tmp_path / "log").touch()
    child = MagicMock(log=tmp_path / "log", **{"receive.side_effect": ending})
    with pytest.raises(outcome):
        ReferenceClient(lambda: child, progress.Progress(print), 0, False).checkpoint(MagicMock())
