import random
import shutil
import subprocess
import sys

import pytest
from report_builders import (
    HPU_LLAMA,
    LLAMA,
    LLAMA_BATCH,
    LLAMA_COMPILED,
    MISTRAL,
    case,
    cell,
    drop_last_lines,
    environment,
    write_report,
)

from vllm_conformance.cli import reports as commands
from vllm_conformance.core.errors import UsageError
from vllm_conformance.results.ledger import Ledger


@pytest.fixture
def gate(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*directories, baseline=(), profile=None, output=None):
        status = commands.gate(directories, baseline, profile, output)
        return status, capsys.readouterr().out

    return run


def whole(size):
    return {"profile_sizes": {"cpu": size, "hpu": size}}


def assert_fails(result, *phrases):
    status, said = result
    assert status == 1
    for phrase in ("May not ship: ", *phrases):
        assert phrase in said


def test_whole_shards_are_conformant_and_get_merged_views(gate, tmp_path):
    write_report("one", [case(LLAMA)], shard=[1, 2], of_plan=whole(2))
    write_report("two", [case(MISTRAL)], shard=[2, 2], of_plan=whole(2))
    status, said = gate("two", "one", output=tmp_path / "merged")
    assert status == 0
    assert said.startswith("May ship: ")
    assert "Conformant: yes (2 of 2 cases passed, held to the whole standard profile)" in said
    for name in ("junit.xml", "report.html", "summary.md"):
        view = (tmp_path / "merged" / name).read_text(encoding="utf-8")
        assert "llama" in view and "mistral" in view


def test_merged_views_never_replace_a_runs_own(gate, tmp_path):
    write_report("one", [case(LLAMA)])
    with pytest.raises(UsageError, match="another folder"):
        gate("one", output=tmp_path / "one")


def test_a_known_failure_is_no_regression_and_not_conformant(gate):
    write_report("one", [case(LLAMA, "fail", known=True), case(HPU_LLAMA)], of_plan=whole(1))
    status, said = gate("one")
    assert status == 0
    assert (
        "Conformant: no (cpu has 1 known failure; hpu conforms; "
        "1 of 2 cases passed, held to the whole standard profile)" in said
    )


def limited(passing, unsupported):
    cell = "cpu/llama/eager/bfloat16"
    lacking = [case(f"{cell}/{name}", "unsupported", message="Backend cpu lacks it.") for name in unsupported]
    return [*(case(f"{cell}/{name}") for name in passing), *lacking]


@pytest.mark.parametrize(
    ("passing", "unsupported", "verdict"),
    [
        (
            ["parity.decode", "batch.single"],
            ["parity.prompt", "lora.single"],
            "yes (2 of 4 cases passed, held to the whole standard profile; "
            "2 unsupported, so not proved: lora, parity.prompt)",
        ),
        (
            ["parity.decode"],
            ["lora.single", "lora.several"],
            "no (cpu has limits that remove most of its cases (2 of 3)",
        ),
        (["parity.decode", "own.a", "own.b"], ["lora.single", "lora.several"], "no (cpu has limits that remove most"),
        (
            ["parity.decode", "batch.single"],
            ["recompile.depth"],
            "no (cpu has limits that remove the core family recompile",
        ),
        (
            ["parity.decode", "dispatch.source"],
            ["dispatch.layers"],
            "no (cpu has limits that remove the core family dispatch",
        ),
    ],
)
def test_limits_are_named_and_too_many_are_not_conformant(gate, passing, unsupported, verdict):
    status, said = gate(write_report("one", limited(passing, unsupported), of_plan=whole(len(passing + unsupported))))
    assert status == 0
    assert f"Conformant: {verdict}" in said
    assert f"of {', '.join(unsupported)}: Backend cpu lacks it." in said.partition("Not proved:")[2]
    assert "there is no case of" in said


def test_a_run_level_problem_fails(gate):
    write_report("one", [case(LLAMA)], extra=[{"type": "problem", "message": "entry 2 expired"}])
    assert_fails(gate("one"), "entry 2 expired", "Conformant: no")


def test_a_killed_shard_is_refused_until_it_is_resumed(gate, tmp_path):
    write_report("one", [case(MISTRAL)], shard=[1, 2])
    drop_last_lines(write_report(tmp_path / "two", [case(LLAMA), case(LLAMA_BATCH)], shard=[2, 2]), 2)
    assert_fails(gate("one", "two"), "two: the report is cut short", f"missing: {LLAMA_BATCH}")
    ledger = Ledger.resume("two")
    ledger.write(case(LLAMA))
    ledger.write(case(LLAMA_BATCH))
    ledger.close(False, {})
    assert gate("one", "two")[0] == 0


def test_an_interrupted_run_is_refused(gate):
    write_report("one", [case(LLAMA)])
    Ledger.resume("one").close(True, {})
    assert_fails(gate("one"), "one: the run was interrupted")


def test_an_empty_report_is_refused_beside_a_good_one(gate, tmp_path):
    write_report("one", [case(LLAMA)])
    write_report("unplanned", [])
    (write_report(tmp_path / "blank", []) / "results.jsonl").write_text("")
    assert_fails(gate("one", "blank"), "blank: the report is empty")
    assert_fails(gate("one", "unplanned"), "unplanned: the report is empty")


def test_a_shard_that_was_dealt_no_case_completes_its_run(gate):
    write_report("one", [case(LLAMA)], shard=[1, 2])
    write_report("two", [], shard=[2, 2])
    assert gate("one", "two")[0] == 0


def test_one_backend_cannot_vouch_for_another(gate):
    write_report("cpu", [case(LLAMA)])
    write_report("hpu", [case(HPU_LLAMA, "blocked", known=True)])
    assert_fails(gate("cpu", "hpu"), "hpu: nothing was proved")


def test_a_copied_report_is_refused(gate):
    shutil.copytree(write_report("one", [case(LLAMA)]), "copy")
    assert_fails(gate("one", "copy"), "copy duplicates 1 case of one")
    assert_fails(gate("one", "one"), "one duplicates 1 case of one")


def test_losing_or_repeating_any_line_that_matters_is_refused(gate, tmp_path):
    path = write_report(tmp_path / "one", [case(LLAMA), case(MISTRAL)]) / "results.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    lost = [lines[:at] + lines[at + 1 :] for at in range(1, len(lines))]
    for damaged in (*lost, lines[:4] + lines[3:], lines + lines):
        path.write_text("".join(damaged))
        assert_fails(gate("one"), "Refused:\n  one: ")


def test_any_split_passes_whole_and_names_a_missing_shard(gate):
    chance = random.Random(0)
    for total in range(2, 7):
        owners = {f"cpu/model{n}/eager/float32/parity.logprobs": chance.randint(1, total) for n in range(6)}
        shards = []
        for number in range(1, total + 1):
            cases = [case(case_id) for case_id, owner in owners.items() if owner == number]
            shards.append(write_report(f"{number}of{total}", cases, shard=[number, total]))
        assert gate(*chance.sample(shards, total))[0] == 0
        for lost in range(total):
            assert_fails(gate(*shards[:lost], *shards[lost + 1 :]), f"missing shard {lost + 1}/{total}")


def test_shards_of_different_runs_do_not_complete_each_other(gate):
    write_report("one", [case(LLAMA)], shard=[1, 2])
    write_report("seeded", [case(MISTRAL)], shard=[2, 2], selection={"seed": 7})
    write_report("hpu", [case(HPU_LLAMA)], shard=[2, 2])
    assert_fails(gate("one", "seeded"), "seeded belongs to another run (seed 0 against 7)")
    assert_fails(gate("one", "hpu"), "missing shard 2/2 of the run in one", "shard 1/2 of the run in hpu")


def test_one_backend_needs_one_build(gate):
    write_report("one", [case(LLAMA)], shard=[1, 2])
    write_report("two", [case(MISTRAL)], shard=[2, 2], build={"torch": "2.14.0"})
    write_report("mixed", [case(LLAMA)], extra=[environment(driver="9")])
    assert_fails(gate("one", "two"), "one and two come from different builds of cpu: torch 2.13.0 against 2.14.0")
    assert_fails(gate("mixed"), "mixed comes from different builds of cpu: driver absent against 9")


@pytest.mark.parametrize(("version", "noted"), [("0.30.0", True), ("0.32.0+gaudi", False)])
def test_backends_may_differ_in_build(gate, version, noted):
    write_report("cpu", [case(LLAMA)])
    write_report("hpu", [case(HPU_LLAMA)], build={"vllm": version})
    status, said = gate("cpu", "hpu")
    assert status == 0
    assert ("different vLLM releases" in said) is noted


def test_a_narrowed_run_cannot_pass_for_a_profile(gate):
    write_report("one", [case(LLAMA)], of_plan=whole(2))
    write_report("two", [case(MISTRAL)], selection={"models": ["mistral"]}, of_plan=whole(2))
    assert_fails(gate("one", profile="standard"), "covers 1 of the 2 cases of the standard profile")
    for profile in ("smoke", "standard"):
        assert f"held to the whole {profile} profile" in gate("one", "two", profile=profile)[1]
    assert_fails(gate("one", "two", profile="release"), "and not of release")


@pytest.mark.parametrize(
    ("suite", "gone", "size", "status"),
    [
        ("new", MISTRAL, 1, 0),
        ("old", MISTRAL, 1, 1),
        ("new", MISTRAL, 2, 1),
        ("new", LLAMA_COMPILED, 1, 1),
        ("new", "cpu/llama/eager/bfloat16/acme_checks.traces", 1, 1),
    ],
)
def test_a_case_that_a_later_suite_no_longer_plans_has_not_vanished(gate, suite, gone, size, status):
    def by(code):
        return [environment() | {"identity": {"suite_code": code}}]

    write_report("old", [case(LLAMA), case(gone)], environments=by("old"))
    write_report("new", [case(LLAMA)], environments=by(suite), of_plan=whole(size))
    found, said = gate("new", baseline=["old"])
    assert (found, "No longer in the profile" in said) == (status, not status)


@pytest.mark.parametrize(
    ("was", "now", "heading", "status"),
    [
        ("pass", "fail", "Regressions", 1),
        ("pass", "blocked", "Regressions", 1),
        ("pass", None, "Vanished", 1),
        ("fail", None, "Vanished", 1),
        ("pass", "unsupported", "Turned unsupported", 1),
        ("fail", "unsupported", "Turned unsupported", 1),
        ("fail", "pass", "Fixes", 0),
        ("fail", "fail", None, 0),
        ("unsupported", "pass", None, 0),
        (None, "pass", None, 0),
    ],
)
def test_the_baseline_names_what_changed(gate, was, now, heading, status):
    for name, state in (("old", was), ("new", now)):
        changing = [case(LLAMA, state, known=state in ("fail", "blocked"))] if state else []
        write_report(name, [case(MISTRAL), *changing])
    result, said = gate("new", baseline=["old"])
    assert result == status
    assert f"{heading}:\n  {LLAMA}" in said if heading else "Regressions" not in said


def test_a_partial_baseline_is_refused(gate):
    write_report("old", [case(LLAMA)], shard=[1, 2])
    write_report("new", [case(LLAMA)])
    assert_fails(gate("new", baseline=["old"]), "Baseline refused:\n  missing shard 2/2")


def test_a_new_build_is_listed_and_does_not_fail(gate):
    name = "cpu/llama/eager/bfloat16"
    write_report("old", [case(LLAMA)], extra=[cell(name, boot=10)])
    write_report("new", [case(LLAMA)], extra=[cell(name, boot=90)], build={"vllm": "0.33.0"})
    status, said = gate("new", baseline=["old"])
    assert status == 0
    assert "cpu: vllm 0.33.0 against 0.32.0+cpu in the baseline" in said
    assert "boot" not in said


def test_the_gate_imports_nothing_heavy():
    script = f"import sys; sys.path[:] = {sys.path!r}; import {commands.__name__}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"vllm", "torch", "numpy", "pytest"} & set(loaded.split())
