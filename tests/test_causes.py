"""One fault gives one line, with an owner only where there is evidence, in every view."""

from xml.etree import ElementTree

import pytest
from report_builders import case, environment, write_report

from vllm_conformance import cli
from vllm_conformance.causes.grouping import causes_in
from vllm_conformance.core.documents import tomllib
from vllm_conformance.results.reader import read_report

DIFFER = {"clause": "The logprobs differ.", "message": "The logprobs differ.", "error": 1.0, "limit": 0.1}
DESIGNS = {"llama": [], "gpt2": [], "phi3": [], "mistral": ["sliding-window"], "gemma2": ["sliding-window"]}
DESIGNS |= {"bloom": ["alibi"]}
CHECKS = ("parity.decode", "batch.single", "sampling.top-k-logprobs", "lora.single")


def ruled_out(*kinds):
    return DIFFER | {"clause": "It chose wrongly.", "error": 0.05, "gap": 2.0, "wrong_requests": [[*kinds, "logprobs"]]}


def crash(frame, origin=None, **more):
    return {"clause": "It raised.", "frame": frame, "place": "a.py in f", "origins": [origin or frame], **more}


def write(folder, failing, plugins=(), extra=(), **more):
    """`failing` takes a model, a mode and a check, and gives the fields of a failure or nothing."""
    cases = []
    for model, mode, check in ((a, b, c) for a in DESIGNS for b in ("eager", "compile") for c in CHECKS):
        fields = {"features": ["lora"] if "lora" in check else [], **(found := failing(model, mode, check) or {})}
        fields["message"] = fields.get("clause", "")
        cases.append(case(f"cpu/{model}/{mode}/bfloat16/{check}", **{"status": "fail" if found else "pass"} | fields))
    boots = [{"type": "boot", "cell": f"cpu/{name}/eager/bfloat16", "designs": own} for name, own in DESIGNS.items()]
    stack = environment() | {"plugin_packages": list(plugins)}
    return write_report(folder, [*cases, *extra], extra=boots, environments=[stack], **more)


def causes(folder, *args, **kwargs):
    return causes_in([read_report(write(folder, *args, **kwargs))])


def past_the_window(model, mode, check):
    return DIFFER if DESIGNS[model] == ["sliding-window"] and mode == "compile" else None


def test_what_fails_because_parity_does_has_its_cause_and_the_line_says_where(tmp_path):
    [cause] = causes(tmp_path, past_the_window)
    assert cause.words == (
        "every model with a sliding window (gemma2, mistral), in compile only: the logprobs differ (parity.decode)"
    )
    assert (len(cause.cases), cause.cases[0]["family"], cause.owner.name) == (8, "parity", "not known")


def test_faults_of_two_designs_a_setting_and_a_feature_are_told_apart(tmp_path):
    def failing(model, mode, check):
        if model == "llama":
            return {"sampling.top-k-logprobs": ruled_out("top-k"), "lora.single": DIFFER}.get(check)
        return DIFFER if DESIGNS[model] else None

    assert sorted(cause.words.partition(":")[0] for cause in causes(tmp_path, failing)) == [
        "bloom, which has ALiBi",
        "every model with a sliding window (gemma2, mistral)",
        "llama, for requests with top-k",
        "llama, with lora",
    ]


def test_two_operators_are_two_causes_and_a_drafted_entry_each(tmp_path, capsys):
    operators = [
        case(
            f"cpu/llama/eager/bfloat16/kernel.{name}", "fail", **DIFFER, culprits=[layer], place=f"{layer}.forward_cpu"
        )
        for name, layer in (("3d-rotary", "RotaryEmbedding"), ("shapes-experts", "FusedMoE"))
    ]
    assert cli.main(["draft", str(write(tmp_path / "run", past_the_window, extra=operators))]) == 0
    (tmp_path / "known.toml").write_text(drafted := capsys.readouterr().out)
    assert len(tomllib.loads(drafted)["failure"]) == 3
    assert cli.main(["gate", str(tmp_path / "run"), "--known-failures", str(tmp_path / "known.toml")]) == 0


@pytest.mark.parametrize(
    ("fields", "setting", "owner"),
    [
        (crash("acme/a.py:1 in f"), {"plugins": ["acme"]}, "the backend's"),
        (crash("vllm/v1/attention/backends/cpu_attn.py:1 in f"), {}, "the backend's"),
        (crash("vllm/model_executor/layers/utils.py:1 in f", "torch/_ops.py:1 in __call__"), {}, "the backend's"),
        (crash("vllm/v1/core/sched/scheduler.py:1 in f"), {}, "vLLM's"),
        (crash("vllm/v1/core/sched/scheduler.py:1 in f"), {"plugins": ["acme"]}, "not known"),
        (
            crash("vllm/config/cache.py:1 in f", status="blocked", on_purpose=True),
            {"selection": {"arguments": {"block_size": 3}}},
            "the configuration's",
        ),
        ({"status": "error", "clause": "The check raised."}, {}, "the suite's"),
    ],
)
def test_an_owner_needs_evidence(tmp_path, fields, setting, owner):
    [cause] = causes(tmp_path, lambda *cell: cell[2] == "batch.single" and {"status": "crash"} | fields, **setting)
    assert cause.owner.name == owner


def test_an_error_in_a_vendors_check_is_not_called_the_suites(tmp_path):
    report = write_report(tmp_path, [case("cpu/llama/eager/bfloat16/acme_checks.traces", "error")])
    [cause] = causes_in([read_report(report)])
    assert cause.owner.name == "not known"


def test_every_view_leads_with_the_verdict_and_has_the_same_cause(tmp_path, capsys):
    [cause] = causes(tmp_path, past_the_window)
    for style in ("terminal", "markdown", "junit"):
        cli.main(["show", str(tmp_path), f"--format={style}"])
        shown = capsys.readouterr().out
        assert -1 < shown.index("May not ship") < shown.index(cause.words) < shown.index("phi3")
    assert {each.get("message") for each in ElementTree.fromstring(shown)[1].iter("failure")} == {str(cause)}


@pytest.mark.parametrize(
    ("now", "status"),
    [
        (DIFFER, 0),
        (None, 0),
        (DIFFER | {"error": 0.5}, 0),
        (DIFFER | {"error": 1.3}, 1),
        (ruled_out("top-k"), 1),
        ({"status": "crash"} | crash("a.py:1 in f"), 1),
        ({"status": "unsupported", "clause": "It lacks it."}, 1),
        ({"status": "error", "clause": "The check raised."}, 1),
    ],
)
def test_only_what_is_worse_than_in_the_baseline_fails(tmp_path, capsys, now, status):
    old = write(tmp_path / "old", past_the_window)
    new = write(tmp_path / "new", lambda *cell: past_the_window(*cell) and now)
    assert cli.main(["gate", str(new), "--baseline", str(old), "--only-regressions"]) == status
    assert capsys.readouterr().out.startswith("Worse than" if status else "No worse than")


def test_one_error_of_the_suite_is_one_cause_in_every_family(tmp_path):
    assert len(causes(tmp_path, lambda *cell: {"status": "error", "clause": "It cannot load the model."})) == 1


def test_a_new_red_case_is_worse_and_there_is_no_comparing_without_a_baseline(tmp_path):
    old = write(tmp_path / "old", past_the_window)
    new = write(tmp_path / "new", past_the_window, extra=[case("cpu/llama/eager/bfloat16/batch.new", "fail")])
    assert cli.main(["gate", str(new), "--baseline", str(old), "--only-regressions"]) == 1
    assert cli.main(["gate", str(new), "--only-regressions"]) == 2
