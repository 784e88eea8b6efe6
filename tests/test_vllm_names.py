"""Every vLLM name that the suite uses exists: in the installed vLLM, or in each wheel in the folder VC_WHEELS.

The source is read and never imported, so a wheel for any hardware will do.
"""

import ast
import os
import shutil
import zipfile
from dataclasses import fields
from pathlib import Path
from unittest.mock import Mock

import pytest

from vllm_conformance.backends import known_backends
from vllm_conformance.cli import doctor
from vllm_conformance.core.traffic import Request
from vllm_conformance.drift.uses import installed_vllm, uses
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.planning.discovery import all_requirements
from vllm_conformance.specs.spec import EngineSpec

# A file of vLLM, a text in it, what a later release might have in its place, and the name that is then missing.
RENAMES = [
    ("entrypoints/llm.py", "def wake_up(", "def rouse(", "vllm.entrypoints.llm.LLM.wake_up"),
    ("lora/request.py", "load_inplace", "reload", "vllm.lora.request.LoRARequest(load_inplace=)"),
    ("outputs.py", "num_cached_tokens", "cache_hits", "vllm.outputs.RequestOutput.num_cached_tokens"),
    ("config/lora.py", "max_lora_rank", "top_rank", "vllm.config.lora.LoRAConfig.max_lora_rank"),
    (
        "model_executor/layers/activation.py",
        "QuickGELU",
        "BriskGELU",
        "vllm.model_executor.layers.activation.QuickGELU",
    ),
    (
        "compilation/piecewise_backend.py",
        "PiecewiseBackend",
        "Pieces",
        "vllm.compilation.piecewise_backend.PiecewiseBackend",
    ),
    ("v1/spec_decode/metrics.py", "num_draft_tokens", "drafted", "vllm:spec_decode_num_draft_tokens"),
]
# Fields of SamplingParams that `scheduling` does not vary, and why.
EXCUSED = {
    "max_tokens": "every churning schedule varies it",
    **dict.fromkeys(
        ["detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"],
        "changes the text alone, which `server` judges",
    ),
    **dict.fromkeys(
        ["flat_logprobs", "output_kind", "stream_interval", "routed_experts_prompt_start"],
        "changes how results are handed over",
    ),
    **dict.fromkeys(["skip_clone", "output_text_buffer_length", "skip_reading_prefix_cache"], "internal"),
    **dict.fromkeys(
        ["extra_args", "watermarking", "trace_decode_token_ids", "thinking_token_budget"],
        "acts only with an engine option or a parser that the suite does not set",
    ),
    "structured_outputs": "`structured` sends it beside each of the other fields",
    "repetition_detection": "the scheduler applies it, the same on every backend",
    **dict.fromkeys(["prompt_logprob_token_ids", "prompt_logprob_start"], "needs the V2 model runner"),
}


def sources():
    if wheels := os.environ.get("VC_WHEELS"):
        return {wheel.name: zipfile.Path(wheel, "vllm/") for wheel in sorted(Path(wheels).glob("vllm-*.whl"))}
    return {"installed": installed_vllm()}


@pytest.fixture(params=sources(), scope="module")
def vllm(request):
    return sources()[request.param]


def class_in(vllm, file, name):
    tree = ast.parse((vllm / file).read_text(encoding="utf-8"))
    return next(node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.name == name)


def declared_fields(vllm, file, name):
    return {node.target.id for node in class_in(vllm, file, name).body if isinstance(node, ast.AnnAssign)}


def test_no_name_is_missing(vllm):
    found = uses(vllm)
    assert len(found) > 150
    assert [str(use) for use in found if not use.present] == []


@pytest.mark.skipif("VC_WHEELS" in os.environ, reason="it changes a copy of the installed vLLM")
def test_doctor_names_what_a_release_has_renamed_before_it_starts_anything(tmp_path, monkeypatch, capsys):
    def all_but_source(folder, names):
        return [name for name in names if "." in name and not name.endswith(".py")]

    copy = shutil.copytree(installed_vllm(), tmp_path / "vllm", ignore=all_but_source, copy_function=os.symlink)
    for file, old, new, _ in RENAMES:
        text = (copy / file).read_text(encoding="utf-8")
        (copy / file).unlink()
        (copy / file).write_text(text.replace(old, new), encoding="utf-8")
    monkeypatch.setattr(doctor, "installed_vllm", lambda: copy)
    monkeypatch.setattr(doctor, "EnginePool", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        doctor.examine()
    printed = capsys.readouterr().out
    assert [name for *_, name in RENAMES if f"  {name}, used in " not in printed] == []


def test_engine_arguments_of_every_backend_mode_and_recipe(vllm):
    checkpoint = Checkpoint("folder", 512, (), None, 64, None, (), frozenset())
    used, compilation = set(), set()
    for backend in known_backends().values():
        for mode in backend.all_modes:
            for model in built_in_models().values():
                arguments = EngineSpec(backend, model, mode, "bfloat16").arguments(checkpoint, {}, False)
                used |= arguments.keys()
                compilation |= arguments.get("compilation_config", {}).keys()
    assert used - declared_fields(vllm, "engine/arg_utils.py", "EngineArgs") == set()
    assert compilation - declared_fields(vllm, "config/compilation.py", "CompilationConfig") == set()


def test_each_sampling_field_is_covered_or_excused(vllm):
    present = {name for name in declared_fields(vllm, "sampling_params.py", "SamplingParams") if name[0] != "_"}
    used = {field.name for field in fields(Request)} - {
        "prompt",
        "adapter",
        "arrives",
        "abort_after",
        "images",
        "embeddings",
        "kv_transfer",
        "salt",
        "may_be_refused",
    }
    assert used - present == set()
    covered = {name for name in present if f"scheduling.field-{name.replace('_', '-')}" in all_requirements()}
    assert present - covered - EXCUSED.keys() == set()
