import random
from datetime import date
from functools import cache

import pytest
from report_builders import HPU_LLAMA, LLAMA, LLAMA_BATCH, MISTRAL, case, write_report

from vllm_conformance.cli import main
from vllm_conformance.cli.reports import draft
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.outcome_record import OutcomeRecord
from vllm_conformance.core.paths import FIXTURES
from vllm_conformance.planning.plan import nameable
from vllm_conformance.results.known import Judgement, load_known_failures
from vllm_conformance.results.known.entry import KnownFailure
from vllm_conformance.results.known.loader import MAX_FILE_BYTES

TODAY = date(2030, 6, 15)
COVERED = Judgement(known=True, reason="rounds early")


def entry(**changes):
    fields = {"case": '"cpu/llama/*"', "status": '"fail"', "signature": '"logprobs differ"'}
    fields |= {"reason": '"rounds early"', **changes}
    return "[[failure]]\n" + "".join(f"{key} = {value}\n" for key, value in fields.items() if value)


@pytest.fixture
def load(tmp_path):
    def from_text(text):
        (tmp_path / "known.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_known_failures([tmp_path / "known.toml"])

    return from_text


def judge(known, case_id=LLAMA, status="fail", message="logprobs differ\nby 3", vllm="0.32.0", device="Xeon"):
    return known.judge(case_id, OutcomeRecord(status, message), vllm, device, TODAY)


def problems(known, backends=("cpu",)):
    def release_cases(backend):
        return {"cpu": [LLAMA, MISTRAL], "hpu": [HPU_LLAMA]}.get(backend, [])

    return known.problems(backends, release_cases, "0.32.0", "Xeon", TODAY)


def test_an_entry_covers_its_own_failure_and_no_other(load):
    known = load(entry(link='"https://example.com/1"'))
    assert judge(known) == Judgement(True, "rounds early", "https://example.com/1", "")
    assert judge(known, MISTRAL) == judge(known, status="error") == judge(known, status="unsupported")
    assert judge(known, MISTRAL) == Judgement()
    for other in (judge(known, status="crash"), judge(known, message="out of memory")):
        assert not other.known
        assert "another kind of failure" in other.problem


def test_an_unexpected_pass_names_its_entry(load):
    judgement = judge(load(entry(case=f'"{MISTRAL}"') + entry()), status="pass", message="")
    assert judgement.known
    assert "unexpected pass" in judgement.problem
    assert "known.toml, entry 2" in judgement.problem


def test_any_entry_that_fits_is_enough(load):
    assert judge(load(entry(status='"crash"') + entry(expires="2020-01-01") + entry())) == COVERED


def test_files_add_up(tmp_path):
    (tmp_path / "a.toml").write_text(entry(case=f'["{MISTRAL}", "{LLAMA_BATCH}"]'))
    (tmp_path / "b.toml").write_text(entry(case=f'"{LLAMA}"'))
    known = load_known_failures(sorted(tmp_path.iterdir()))
    assert judge(known) == judge(known, MISTRAL) == judge(known, LLAMA_BATCH) == COVERED


@pytest.mark.parametrize(
    ("versions", "installed", "applies"),
    [
        ("==0.32.0", "0.32.0+cpu", True),
        ("==0.32.0+cpu", "0.32.0", True),
        (">=0.32,<0.33", "0.32.0rc1.dev7+gabc123.cpu", True),
        (">=0.32,<0.33", "0.33.0.dev1", False),
        (">=0.32.0rc2", "0.32.0rc1", False),
        (">=0.32", "dev", False),
    ],
)
def test_version_ranges(load, versions, installed, applies):
    assert judge(load(entry(vllm=f'"{versions}"')), vllm=installed).known is applies


@pytest.mark.parametrize("scope", [{"vllm": '"<0.30"'}, {"device": '"*Gaudi*"'}])
def test_an_entry_for_another_stack_is_inert(load, scope):
    known = load(entry(case='["cpu/llama/*", "cpu/gone/*"]', expires="2020-01-01", **scope))
    assert judge(known) == judge(known, status="pass") == Judgement()
    assert problems(known) == []


@pytest.mark.parametrize(("flags", "blocked"), [({"avx2"}, False), ({"avx2", "avx512_bf16"}, True)])
def test_jambas_failed_boot_is_expected_only_of_the_cpus_that_have_it(flags, blocked):
    known = load_known_failures([FIXTURES / "known-failures" / "cpu-mamba-1.toml"]).on_cpu(flags)
    case_id = "cpu/jamba/compile/bfloat16/mode.dtype"
    assert judge(known, case_id, "blocked", "self.conv1d.weight.size(2)").known is blocked
    assert bool(judge(known, case_id, "pass", "").problem) is blocked


def test_an_entry_holds_through_its_expiry_date(load):
    assert judge(load(entry(expires='"2030-06-15"', device='"xe*"'))) == COVERED
    expired = load(entry(expires="2030-06-14"))
    assert not judge(expired).known
    assert problems(expired) == [judge(expired).problem]
    assert problems(expired)[0].endswith("entry 1 expired on 2030-06-14")
    assert problems(expired, ["hpu"]) == []


@pytest.mark.parametrize(
    ("pattern", "flaw"),
    [
        ("cpu/mistral/*", None),
        ("*llama*", None),
        ("hpu/lama/*", None),
        ("h*/lama/*/*/*", None),
        ("cpu/lama/*", "matches no case of cpu"),
        ("*/lama/*", "matches no case of cpu"),
        ("cpu/llama", "matches no case of cpu"),
        ("cup/llama/*", "starts with 'cup', which is no known backend"),
    ],
)
def test_each_pattern_must_match_the_release_list(load, pattern, flaw):
    found = problems(load(entry(case=f'["{LLAMA}", "{pattern}"]')))
    assert [line.partition("entry 1: ")[2] for line in found] == ([f"the pattern {pattern!r} {flaw}"] if flaw else [])


@pytest.mark.parametrize("text", ["\ufeff" + entry(), entry().replace("\n", "\r\n"), entry().upper()])
def test_ordinary_forms_of_a_typed_file(load, text):
    known = load(text)
    assert judge(known).known
    assert problems(known) == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (entry() + entry(expirs="2030-01-01"), "entry 2: unknown key 'expirs'; did you mean 'expires'"),
        (entry(signature=None), "entry 1: 'signature' is missing"),
        (entry(signature='" "'), "entry 1: 'signature' is empty"),
        (entry(case="[]"), "entry 1: 'case' is empty"),
        (entry(Case='"x"'), "entry 1: 'case' is given twice"),
        (entry(status='"failed"'), "did you mean 'fail'"),
        (entry(status='"error"'), "never be a known failure"),
        (entry(vllm="0.32"), "text in quotes"),
        (entry(vllm='"0.32"'), "not a version range"),
        (entry(expires='"01/02/2030"'), "YYYY-MM-DD"),
        (entry(reason="unquoted"), "not valid TOML.*line 5"),
        (entry().replace("[[failure]]", "[failure]"), "double brackets"),
        (entry().replace("failure", "failures"), "unknown key 'failures'"),
        ("flaky = true\nformat = 2\n", "reads format 1"),
        (entry().encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_mistake_gets_the_file_and_the_cause(load, text, cause):
    with pytest.raises(UsageError, match=rf"known\.toml.*{cause}"):
        load(text)


def test_missing_and_oversized_files_are_refused(load, tmp_path):
    with pytest.raises(UsageError, match=r"absent\.toml: No such file"):
        load_known_failures([tmp_path / "absent.toml"])
    with pytest.raises(UsageError, match="16 MiB"):
        load(b"#" * (MAX_FILE_BYTES + 1))


@pytest.mark.parametrize("seed", range(5))
def test_a_draft_covers_exactly_the_unexpected_failures(load, tmp_path, capsys, seed):
    chance = random.Random(seed)
    messages = ["differs\nby 3", 'a "quoted" C:\\path', "\x1b[31mred\x1b[0m\x00\x7f", "\n naïve 🙂\tx\r\ny"]
    statuses = ["pass", "fail", "crash", "timeout", "blocked", "unsupported", "error"]
    cases = [
        case(f"cpu/{model}/eager/float32/{name}", chance.choice(statuses), message=chance.choice(messages))
        for model in ("llama", "m*", "mistral", "m[1]", "m1")
        for name in ("parity.logprobs", "batch.invariance", "sampling.top-k", "mode.proof")
    ]
    cases[0] |= {"status": "fail", "known": True}

    assert draft([write_report(tmp_path / "report", cases)]) == 0
    known = load(capsys.readouterr().out)

    for each in cases:
        judgement = judge(known, each["id"], each["status"], each["message"])
        drafted = each["status"] in ("fail", "crash", "timeout", "blocked") and not each["known"]
        assert (judgement.known, judgement.problem) == (drafted, "")
        assert judgement.reason.startswith("TODO") is drafted
    assert known.problems(["cpu"], lambda _: [each["id"] for each in cases], "0.32.0", "Xeon", TODAY) == []


def test_a_draft_groups_by_signature_and_says_what_it_left_out(load, tmp_path, capsys):
    explored = "cpu/llama/eager/bfloat16/scheduling.explore"
    cases = [case(LLAMA, "fail"), case(MISTRAL, "fail"), case(LLAMA_BATCH, "error"), case(explored, "crash")]
    draft([write_report(tmp_path / "report", cases)])
    text = capsys.readouterr().out
    assert [each.signature for each in load(text).entries] == ["logprobs differ from the reference"]
    assert f'# Left out: "{LLAMA_BATCH}"' in text
    assert f'# Left out: "{explored}" is in no profile' in text


@pytest.mark.parametrize(("flags", "applies"), [({"avx2"}, True), ({"avx2", "avx_vnni"}, False), ({"asimd"}, False)])
def test_an_entry_can_ask_for_a_processor_without_a_flag(flags, applies):
    entry = KnownFailure("file", (), "fail", "differ", "it saturates", cpu_flag="avx2 !avx_vnni")
    assert entry.applies_on(flags) is applies


cases_of = cache(nameable)


def test_an_entry_for_an_architecture_is_not_dead_in_a_run_that_lacks_it(tmp_path):
    entry = '[[failure]]\ncase = "cpu/{}/*"\nstatus = "crash"\nsignature = "it broke down"\nreason = "a fault"\n'
    (tmp_path / "known.toml").write_text("format = 1\n" + entry.format("AcmeForCausalLM") + entry.format("Lama"))
    [problem] = load_known_failures([tmp_path / "known.toml"]).problems(["cpu"], cases_of, "0.32.0", "", date.max)
    assert "Lama" in problem


@pytest.mark.parametrize("version", ["0.28.0", "0.32.0", "0.36.0"])
def test_each_shipped_pattern_matches_a_case_and_none_expires(version):
    assert shipped().problems(["cpu", "cuda", "rocm", "tpu"], cases_of, version, "", date.max) == []


def shipped():
    return load_known_failures([], sorted((FIXTURES / "known-failures").glob("*.toml")))


def test_no_shipped_entry_is_tied_to_the_releases_that_were_tried():
    assert {bound.operator for each in shipped().entries for bound in each.vllm or ()} == {">=", "<"}


@pytest.mark.parametrize("backend", ["cpu", "hpu"])
@pytest.mark.parametrize("version", ["0.25.1", "0.31.0", "1.4.0.dev3"])
def test_a_fault_of_shared_code_is_known_on_any_release_and_its_pass_fails_nothing(backend, version):
    case_id, wrong = (
        f"{backend}/qwen3.bias/eager/bfloat16/parity.prompt",
        "The engine's logprobs differ from the reference.",
    )
    assert judge(shipped(), case_id, message=wrong, vllm=version).known
    passed = judge(shipped(), case_id, "pass", "", version)
    assert (passed.known, passed.problem) == (False, "")
    assert "biases are not loaded" in passed.fixed


def test_a_fault_that_comes_back_after_its_fix_is_unexpected():
    failure = ("cpu/llama/eager/bfloat16/sampling.seeds-tokens", "fail", "A seeded request did not repeat.")
    assert [judge(shipped(), *failure, version).known for version in ("0.29.0", "0.30.0")] == [True, False]


def test_a_users_entry_stays_strict_beside_a_shipped_one(tmp_path):
    (tmp_path / "known.toml").write_text(entry())
    both = load_known_failures([tmp_path / "known.toml"], [tmp_path / "known.toml"])
    assert "unexpected pass" in judge(both, status="pass", message="").problem


@pytest.mark.parametrize(
    ("culprits", "known"), [(["rank"], True), (["rank", "top_5"], True), (["rank", "vendor_op"], False), ([], False)]
)
def test_an_entry_covers_any_of_its_culprits_and_no_other(load, culprits, known):
    entries = load(entry(culprits='["Rank", "top_*"]'))
    assert (
        entries.judge(LLAMA, OutcomeRecord("fail", "logprobs differ", culprits=culprits), "0.32.0", "", TODAY).known
        is known
    )


@pytest.mark.parametrize(
    ("facts", "known"),
    [
        ({"wrong_requests": [["adapters"], ["adapters", "top-k"]], "gap": 2}, True),
        ({"wrong_requests": [["adapters"], []], "gap": 2}, False),
        ({"wrong_requests": [["adapters", "images"]], "gap": 2}, False),
        ({"wrong_requests": [["adapters"]], "gap": 4}, False),
        ({}, False),
    ],
)
def test_an_entry_can_name_the_requests_that_are_wrong_and_bound_a_gap(load, facts, known):
    entries = load(entry(requests='"Adapters, !images"', max_gap="3"))
    assert entries.judge(LLAMA, OutcomeRecord("fail", "logprobs differ", **facts), "0.32.0", "", TODAY).known is known


def test_the_gate_reports_a_fault_that_is_fixed_upstream_and_holds(tmp_path, capsys):
    assert main(["gate", str(write_report(tmp_path, [case(LLAMA, fixed="It rounded early")]))]) == 0
    assert f"It rounded early: {LLAMA} passed" in capsys.readouterr().out
