"""A report is held to the revision of a profile that it was run with."""

import pytest
from report_builders import case, write_report

from vllm_conformance.cli import main
from vllm_conformance.planning import revisions
from vllm_conformance.planning.plan import whole_profile

FIRST = revisions.revisions()[0]
LATE = "mode.backend"


def test_the_newest_revision_names_every_model_and_requirement():
    required = revisions.required_cases("cpu", "release", revisions.current_revision())
    assert required == whole_profile("cpu", "release"), "add a revision to fixtures/revisions.toml"


@pytest.mark.parametrize(
    ("revision", "status", "said"),
    [
        (None, 0, "held to the whole smoke profile at revision 1"),
        (2, 1, "at revision 2, the smoke profile requires 2 more cases"),
        (3, 2, "needs a newer vllm-conformance"),
    ],
)
def test_a_profile_that_grows_asks_more_only_of_newer_reports(tmp_path, monkeypatch, capsys, revision, status, said):
    grown = [revisions.Revision(FIRST.models, FIRST.requirements - {LATE}), revisions.Revision(requirements={LATE})]
    monkeypatch.setattr(revisions, "revisions", lambda: grown)
    cases = [case(each) for each in revisions.required_cases("cpu", "smoke", 1)]
    assert main(["gate", str(write_report(tmp_path, cases, revision=revision)), "--require=smoke"]) == status
    assert said in "".join(capsys.readouterr())


def test_a_requirement_that_joins_smoke_is_asked_only_of_newer_reports():
    joined, last = "cpu/llama/eager/bfloat16/kernel.shapes-rotary", revisions.current_revision()
    assert joined in revisions.required_cases("cpu", "smoke", last)
    assert joined not in revisions.required_cases("cpu", "smoke", last - 1)
    assert joined in revisions.required_cases("cpu", "standard", last - 1)
