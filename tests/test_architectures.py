"""Every architecture that the installed vLLM registers has a tiny model, or a reason."""

from unittest import mock

import numpy as np
import pytest
from running import cases, environment, suite

from vllm_conformance.backends.cpu import CPU
from vllm_conformance.core import evidence
from vllm_conformance.core.errors import Nonconformance, UsageError
from vllm_conformance.core.places import CodeLine, Thrown
from vllm_conformance.core.traffic import Completion, Logprobs, Request
from vllm_conformance.oracle.consistency import assert_agrees_with_itself
from vllm_conformance.planning import registry
from vllm_conformance.planning.plan import idle_selectors, plan
from vllm_conformance.planning.registry import architectures, every_model, find_model
from vllm_conformance.planning.selection import Selection
from vllm_conformance.specs.refusals import refusal_in
from vllm_conformance.specs.spec import EngineSpec

REPLACING = """
def register():
    from vllm import ModelRegistry

    ModelRegistry.register_model("Olmo2ForCausalLM", "acme_models:Olmo2")
    ModelRegistry.register_model("MedusaModel", "acme_models:Medusa")
"""


def test_each_has_a_model_or_a_reason():
    models = {model.name for model in every_model()}
    for each in architectures():
        assert (each.name in models, each.served_by in models, bool(each.why_not)).count(True) == 1, each
    assert sum(not each.why_not for each in architectures()) > len(architectures()) / 2


def test_a_name_gives_the_model_that_runs_its_code_or_says_why_there_is_none():
    assert find_model("WhisperForConditionalGeneration").name == "whisper"
    assert find_model("Qwen3VLForConditionalGeneration").kinds == {"vision"}
    assert find_model("BertModel").kinds == {"pooling"}
    assert find_model("OrionForCausalLM").kinds == {"unreferenced"}
    with pytest.raises(UsageError, match="there is no tiny MedusaModel: the suite builds no drafter"):
        find_model("MedusaModel")
    with pytest.raises(UsageError, match="unknown model 'NoSuchForCausalLM'"):
        find_model("NoSuchForCausalLM")


def with_plugin(folder, source):
    (folder / "acme_models.py").write_text(source)
    (info := folder / "acme_models-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-models\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nacme = acme_models:register\n")
    return environment(folder, VC_CACHE=str(folder))


def test_doctor_says_where_a_plugin_fails_to_load(tmp_path):
    result = suite("doctor", env=with_plugin(tmp_path, "def register():\n    import vllm.gone\n"))
    assert result.returncode == 1
    assert "a plugin fails as vLLM loads it" in result.stdout
    assert "acme_models.py:2 in register" in result.stdout


def test_standard_takes_what_a_plugin_replaces_and_release_what_has_code_for_each_vendor(tmp_path):
    listed = suite("list", "--backend=cpu", env=with_plugin(tmp_path, REPLACING))
    models = {case_id.split("/")[1] for case_id in listed.stdout.split()}
    assert {name for name in models if not name.islower()} == {"Olmo2ForCausalLM"}
    assert "the plugin's MedusaModel is not tested, as the suite builds no drafter" in listed.stderr
    assert "KimiLinearForCausalLM" in {case.model.name for case in plan(Selection("release", ("cpu",)))}
    assert all(case.model.name.islower() for case in plan(Selection("standard", ("cpu",))))


def test_a_plan_says_so_if_the_architectures_could_not_be_listed(monkeypatch):
    monkeypatch.setattr(registry, "architectures", mock.Mock(side_effect=UsageError("vLLM cannot list them\nlog")))
    monkeypatch.setattr(registry, "_own_architectures", registry._own_architectures.__wrapped__)
    [warning] = idle_selectors(Selection("release", ("cpu",)))
    assert warning == "Warning: the backend's own architectures are not tested, as vLLM cannot list them"


@pytest.mark.long
def test_each_kind_is_served_and_judged(tmp_path):
    names = ("Qwen3VLForConditionalGeneration", "Mistral3ForConditionalGeneration", "OrionForCausalLM", "BertModel")
    checks = ("parity.decode", "parity.itself", "multimodal.sizes", "pooling.batch")
    words = (*(f"--model={name}" for name in names), *(f"--check={check}" for check in checks))
    assert suite("run", "--backend=cpu", "--mode=eager", *words, "--report", tmp_path).returncode == 0
    assert [case["status"] for case in cases(tmp_path).values()] == ["pass"] * 5


@pytest.mark.parametrize(
    ("model", "error", "file", "why"),
    [
        ("Olmo2ForCausalLM", "AttributeError: 'Olmo2Config' object has no attribute 'a'", "/plugin/a.py", "model"),
        ("Olmo2ForCausalLM", "KeyError: 'a.weight'", "/vllm/model_executor/models/a.py", None),
        ("Mistral3ForConditionalGeneration", "KeyError: 'a.weight'", "/vllm/model_executor/models/a.py", "model"),
        ("Mistral3ForConditionalGeneration", "KeyError: 'a.weight'", "/plugin/a.py", None),
        ("OrionForCausalLM", "AssertionError: 2 heads", "/vllm/model_executor/layers/a.py", "model"),
        ("OrionForCausalLM", "TypeError: no such keyword", "/vllm/model_executor/layers/a.py", None),
        ("OrionForCausalLM", "KeyError: 'a.weight'", "/plugin/a.py", "model"),
    ],
)
def test_a_boot_that_the_suites_own_guess_may_have_ended_blames_nobody(model, error, file, why):
    thrown = Thrown(*error.split(": ", 1), CodeLine(file, 1, "load"), False)
    refusal = refusal_in([thrown], EngineSpec(CPU, find_model(model), CPU.mode("eager"), "bfloat16"), lambda: False)
    assert (refusal and refusal.record.why) == why


@pytest.mark.parametrize(("boots_in_eager", "why"), [(False, "model"), (True, None)])
def test_a_guess_is_blamed_in_another_mode_only_if_eager_does_not_boot_either(boots_in_eager, why):
    thrown = Thrown("AssertionError", "unequal heads", CodeLine("/a/vllm/model_executor/layers/b.py", 1, "c"), True)
    spec = EngineSpec(CPU, find_model("MiniMaxM3SparseForCausalLM"), CPU.mode("compile"), "bfloat16")
    refusal = refusal_in([thrown], spec, lambda: boots_in_eager)
    assert (refusal and refusal.record.why) == why


@pytest.mark.parametrize(("moved", "holds"), [(slice(0), True), (slice(3, 5), True), (slice(30, 39), False)])
def test_a_model_is_held_to_itself_despite_a_few_swapped_experts(moved, holds):
    def logprobs(values):
        return Logprobs(np.zeros((len(values), 1), int), values[:, None])

    values = np.random.default_rng(0).normal(-6, 2, 63)
    other = values.copy()
    other[moved] += 1
    request, tokens = Request((3,) * 40, 24), (3,) * 24
    served = Completion(request, 0, tokens, "length", (), logprobs(values[39:]), logprobs(values[:39]))
    again = Completion(request, 0, (3,), "length", (), None, logprobs(other))
    evidence.begin()
    if holds:
        assert_agrees_with_itself([served], [again], "bfloat16")
    else:
        with pytest.raises(Nonconformance, match="end of the prompt"):
            assert_agrees_with_itself([served], [again], "bfloat16")
