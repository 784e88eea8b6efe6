import io
from xml.etree import ElementTree

import pytest
from report_builders import LLAMA, LLAMA_BATCH, LLAMA_COMPILED, MISTRAL, case, drop_last_lines, ruling_on, write_report

from vllm_conformance.cli.reports import show
from vllm_conformance.results.reader import read_report
from vllm_conformance.session.views import write_views
from vllm_conformance.views.matrix import markdown_matrix, terminal_matrix

ABSENT = "cpu/mistral/compile/bfloat16/parity.logprobs"


@pytest.fixture
def mixed(tmp_path):
    cases = [
        case(LLAMA),
        case(LLAMA_BATCH, "unsupported"),
        case(LLAMA_COMPILED, "fail", known=True, reason="rounds early"),
        case(MISTRAL, "crash", message="\x1b[31mdied\x1b[0m <b> \x00 \udcff"),
    ]
    return write_report(tmp_path, cases, plan=[*(each["id"] for each in cases), ABSENT])


@pytest.mark.parametrize(
    ("fields", "holds"),
    [
        ({"status": "pass"}, True),
        ({"status": "unsupported"}, True),
        ({"status": "fail", "known": True}, True),
        ({"status": "blocked", "known": True}, True),
        ({"status": "fail"}, False),
        ({"status": "timeout"}, False),
        ({"status": "error", "known": True}, False),
        ({"status": "pass", "known": True, "problem": "unexpected pass"}, False),
        ({"status": "pass", "problem": "expired"}, False),
    ],
)
def test_a_run_holds_when_nothing_is_unexpected(tmp_path, fields, holds):
    ruling = ruling_on(read_report(write_report(tmp_path, [case(MISTRAL), case(LLAMA, **fields)])))
    assert ruling.verdict.yes is holds
    assert any(cause.cases[0]["id"] == LLAMA for cause in ruling.causes) is not holds


@pytest.mark.parametrize("cases", [[], [case(LLAMA, "unsupported")], [case(LLAMA, "blocked", known=True)]])
def test_a_run_that_proved_nothing_does_not_hold(tmp_path, cases):
    ruling = ruling_on(read_report(write_report(tmp_path, cases)))
    assert not ruling.verdict.yes
    assert "nothing was proved" in ruling.objections[-1]


def test_the_terminal_matrix(mixed):
    assert terminal_matrix([read_report(mixed)]).splitlines()[:5] == [
        "cpu: vLLM 0.32.0+cpu on Example device",
        "  model     eager      compile",
        "  llama     pass 1/1   known 0/1",
        "  mistral   FAIL 0/1   MISSING 0/1",
        "  1 pass, 1 known, 1 unsupported, 1 unexpected, 1 missing",
    ]


def test_markdown_shows_names_as_text(tmp_path):
    write_report(tmp_path, [case("cpu/a|<b>_v2/eager/float32/parity.logprobs"), case("cpu/a_v2/eager/x/y")])
    lines = markdown_matrix([read_report(tmp_path)]).splitlines()
    assert r"| a\|\<b\>\_v2 | ✅ pass 1/1 |" in lines
    assert "| a_v2 | ✅ pass 1/1 |" in lines


def test_junit_is_well_formed_and_red_where_the_verdict_is(mixed):
    write_views(mixed)
    suite = ElementTree.parse(mixed / "junit.xml").find("testsuite[@name='cpu']")
    assert [[child.tag for child in each] for each in suite] == [
        [],
        ["skipped"],
        ["skipped"],
        ["failure"],
        ["error"],
    ]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "2"]
    assert suite.find("*/failure").get("message").startswith("mistral: died <b> \ufffd \ufffd")


def test_junit_fails_for_a_problem_that_belongs_to_no_case(tmp_path):
    write_views(write_report(tmp_path, [case(LLAMA)], extra=[{"type": "problem", "message": "dead pattern"}]))
    assert "dead pattern" in ElementTree.parse(tmp_path / "junit.xml").find(".//failure").text


def test_a_shards_own_views_do_not_blame_it_for_the_others(tmp_path):
    write_views(write_report(tmp_path, [case(LLAMA)], shard=[1, 2]))
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("failures") == "0"
    assert "of shard 1/2 only" in (tmp_path / "summary.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("style", ["terminal", "markdown", "html", "junit"])
def test_show_works_on_a_killed_run(mixed, style, capsys):
    assert show([drop_last_lines(mixed, 1)], style) == 0
    shown = capsys.readouterr().out
    assert "cut short" in shown
    assert "\x1b" not in shown


def test_output_is_utf8_in_any_locale(mixed, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", stdout)
    show([mixed], "markdown")
    assert "✅ pass".encode() in stdout.buffer.getvalue()
