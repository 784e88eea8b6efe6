"""A verdict counts only evidence of one thing, and an old or cut report is never taken for a new one."""

import json
import subprocess
from datetime import date

import pytest
from report_builders import LLAMA, LLAMA_BATCH, MISTRAL, case, environment, write_report

from vllm_conformance import cli
from vllm_conformance.core.outcome_record import OutcomeRecord
from vllm_conformance.core.paths import FIXTURES
from vllm_conformance.core.version import from_git
from vllm_conformance.engine.environment import reportable, switches_in
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.models.content import content_of
from vllm_conformance.models.recipes import read_recipe
from vllm_conformance.planning.plan import nameable
from vllm_conformance.results.known import load_known_failures
from vllm_conformance.results.ledger import Ledger
from vllm_conformance.results.reader import read_report

IDENTITY = {"suite_code": "a1", "models": {"mine": "b2"}, "arguments": {}, "switches": {}, "known_failures": "c3"}


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = cli.main(words)
        return status, "".join(capsys.readouterr())

    return run


def report(name, cases, device="Example device", identity=(), **options):
    own = environment() | {"device": device, "identity": IDENTITY | dict(identity)}
    return write_report(name, cases, environments=[own], **options)


def test_each_commit_has_a_later_version(tmp_path, monkeypatch):
    def commit(day):
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"2030-01-0{day}T00:00:00Z")
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        subprocess.run(["git", "-C", tmp_path, *author, "commit", "-q", "--allow-empty", "-m", "."], check=True)
        return from_git(tmp_path)

    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    assert "0.2" < commit(1) < commit(2)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"suite_code": "z9"}, "suite code a1 against z9"),
        ({"models": {"mine": "z9"}}, "model mine b2 against z9"),
        ({"switches": {"VLLM_PLUGINS": ""}}, "VLLM_PLUGINS absent against empty"),
        ({"known_failures": "z9"}, "known failures c3 against z9"),
        ({"arguments": {"block_size": 16}}, "arguments {} against {'block_size': 16}"),
    ],
)
def test_shards_of_different_things_do_not_merge(command, change, named):
    report("one", [case(LLAMA)], shard=[1, 2])
    report("two", [case(MISTRAL)], shard=[2, 2], identity=change)
    status, said = command("gate", "one", "two")
    assert (status, named in said) == (1, True), said


def test_shards_from_two_devices_are_two_halves_of_nothing(command):
    report("one", [case(LLAMA)], "Gaudi 2", shard=[1, 2])
    report("two", [case(MISTRAL)], "Gaudi 3", shard=[2, 2])
    status, said = command("gate", "one", "two")
    assert status == 1
    assert "it ran on Gaudi 3" in said


def test_whole_runs_on_two_devices_are_two_columns(command, tmp_path):
    report("one", [case(LLAMA)], "Gaudi 2")
    report("two", [case(LLAMA, "fail", known=True, reason="rounds early")], "Gaudi 3")
    assert command("gate", "one", "two", "--output=merged")[0] == 0
    table = (tmp_path / "merged" / "summary.md").read_text().partition("Features by backend")[2]
    assert "| feature | cpu@Gaudi 2 | cpu@Gaudi 3 |" in table.replace("\\", "")


def test_a_models_content_follows_its_file_and_not_its_name(tmp_path):
    def content(text):
        (tmp_path / "mine.toml").write_text(text)
        return content_of(read_recipe(tmp_path / "mine.toml"))

    recipe = 'model_type = "llama"\n[config]\nnum_hidden_layers = 2\n'
    assert content(recipe) == content(f"# A remark.\n{recipe}") != content(recipe.replace("2", "3"))
    assert len({content_of(model) for model in built_in_models().values()}) > 20


def test_a_switch_shows_its_change_and_a_place_does_not():
    def switches(**variables):
        return switches_in(reportable(variables))

    assert switches(VLLM_KERNEL="old") != switches(VLLM_KERNEL="new")
    assert switches(VLLM_CACHE_ROOT="/a", HABANA_VISIBLE_MODULES="0") == switches(VLLM_CACHE_ROOT="/b")


def test_a_run_that_could_not_start_supersedes_the_old_report_and_loses_nothing(command, tmp_path):
    report("one", [case(LLAMA)])
    assert command("gate", "one", "--output=merged")[0] == 0
    with pytest.raises(SystemExit):
        command("run", "--report=one", "--overwrite", "--modle=llama")
    status, said = command("gate", "one")
    assert (status, "superseded" in said, "started at 20" in said) == (1, True, True)
    assert [each["id"] for each in read_report("one").cases] == [LLAMA]

    assert command("gate", "absent", "--output=merged")[0] == 2
    assert "superseded" in (tmp_path / "merged" / "summary.md").read_text()
    assert "**Holds, but" in (tmp_path / "merged" / "summary.md.superseded").read_text()


def test_a_crash_that_passes_after_resuming_is_flaky(command):
    write_report("one", [case(LLAMA, "crash", message="It died.")], plan=[LLAMA, LLAMA_BATCH])
    for _ in range(2):
        Ledger.resume("one").close(interrupted=True)
    ledger = Ledger.resume("one")
    for case_id in (LLAMA, LLAMA_BATCH):
        ledger.write(case(case_id))
    ledger.close()
    status, said = command("gate", "one")
    assert status == 1
    assert "flaky: before the run was resumed, it ended in crash: It died." in said


def test_a_baseline_says_how_much_it_covers_and_what_it_is(command):
    report("old", [case(LLAMA)], "Gaudi 2", selection={"seed": 7})
    report("new", [case(LLAMA), case(MISTRAL)], "Gaudi 3")
    said = command("gate", "new", "--baseline=old")[1]
    assert "1 of 2 cases compared with the baseline of vLLM 0.32.0+cpu on Gaudi 2, seed 7" in said
    assert "device Gaudi 3 against Gaudi 2 in the baseline" in said


def wrong(case_id, error):
    return case(case_id, "fail", measurements={"RMS error": error})


def crashed(function):
    return case(LLAMA, "crash", message=f"The engine raised IndexError.\nRaised at /lib/runner.py:7 in {function}.")


@pytest.mark.parametrize(
    ("drafted", "later", "objection"),
    [
        (wrong(LLAMA, 0.1), wrong(LLAMA, 0.12), ""),
        (wrong(LLAMA, 0.1), wrong(LLAMA, 0.5), "an error of at most 0.15, and this one is 0.5"),
        (wrong(LLAMA, 0.1), wrong(LLAMA, float("nan")), "and this one is inf"),
        (crashed("sample"), crashed("sample"), ""),
        (crashed("sample"), crashed("attend"), "it at runner.py in sample, and not at runner.py in attend"),
    ],
)
def test_a_drafted_entry_excuses_a_saved_failure_and_no_worse_one(command, tmp_path, drafted, later, objection):
    report("first", [drafted])
    (tmp_path / "known.toml").write_text(command("draft", "first")[1].replace("TODO:", "Traced:"))
    before = (report(tmp_path / "later", [later, case(MISTRAL)]) / "results.jsonl").read_bytes()
    status, said = command("gate", "later", "--known-failures=known.toml")
    assert (status, objection in said) == (int(bool(objection)), True), said
    assert (tmp_path / "later" / "results.jsonl").read_bytes() == before


SCOPED = """[[failure]]
scope = "cpu/llama/eager/*/parity.*"
status = "fail"
signature = ["logprobs differ", "tokens differ"]
reason = "rounds early"
"""


@pytest.mark.parametrize(("failing", "left_out", "status"), [(2, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_an_entry_with_a_scope_is_stale_when_all_of_that_passes(command, tmp_path, failing, left_out, status):
    (tmp_path / "known.toml").write_text(SCOPED)
    ids = command("list", "--backend=cpu", "--model=llama", "--mode=eager", "--check=parity")[1].split()
    messages = ["logprobs differ", "tokens differ"][:failing]
    cases = [case(each, "fail", message=messages.pop()) if messages else case(each) for each in ids[left_out:]]
    report("one", cases)
    outcome, said = command("gate", "one", "--known-failures=known.toml")
    assert outcome == status, said
    assert ("nothing fails in the scope" in said) == bool(status)
    assert said.count(": rounds early: ") == bool(failing)


def test_a_combination_that_kept_a_trigger_apart_does_not_clear_its_entry(tmp_path):
    (tmp_path / "known.toml").write_text(SCOPED.replace("parity", "combination") + 'trigger = "lora + ngram"')
    known, case_id = load_known_failures([tmp_path / "known.toml"]), "cpu/llama/eager/bfloat16/combination.with-ngram"

    def judged(*together):
        passed = case(case_id, meetings=[{"outcome": "right", "of": list(together)}])
        return known.scopes("cpu", [passed], [case_id], "0.32.0", "")[0]["judged"]

    assert (judged("ngram"), judged("lora", "ngram")) == (0, 1)
    # The reader of a report takes no boolean for a count.
    assert type(judged("lora", "ngram")) is int


def test_the_shipped_entry_for_the_fp8_cache_does_not_excuse_a_wrong_scale():
    known = load_known_failures([FIXTURES / "known-failures" / "cpu.toml"])
    failure = (LLAMA.replace("parity.logprobs", "scheduling.fp8-kv-cache"), "fail")
    stack = ("The engine's logprobs differ from the reference.", "0.32.0", "", date.today())
    # The second is the error of the planted fault `fp8-cache-wrong-scale`.
    assert [
        known.judge(failure[0], OutcomeRecord(failure[1], stack[0], error=error), *stack[1:]).known
        for error in (0.17, 0.86)
    ] == [True, False]


def test_a_report_of_format_1_says_what_it_cannot_say(command, tmp_path):
    path = write_report(tmp_path / "old", [case(LLAMA)]) / "results.jsonl"
    opening, rest = path.read_text().split("\n", 1)
    path.write_text(f"{json.dumps(json.loads(opening) | {'format': 1})}\n{rest}")
    status, said = command("gate", "old")
    assert (status, "a report of format 1 cannot say which code" in said) == (0, True)


def test_an_entry_whose_cases_left_the_profiles_is_neither_dead_nor_stale(command, tmp_path):
    left = "cpu/phi3/stock/*/sampling.top-k-*"
    (tmp_path / "known.toml").write_text(
        SCOPED.replace('"cpu/llama/eager/*/parity.*"', f'["{left}", "cpu/*/sampling.*"]')
    )
    known = load_known_failures([tmp_path / "known.toml"])
    assert known.problems(["cpu"], nameable, "0.32.0", "", date.today()) == []
    report("one", [case(each) for each in command("list", "--backend=cpu")[1].split()])
    assert command("gate", "one", "--known-failures=known.toml")[0] == 0
