"""vLLM's refusal of something is told from an accident."""

import pytest

from vllm_conformance.backends.cpu import CPU
from vllm_conformance.core.places import CodeLine, Thrown, thrown_in
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.planning import built_in_features as features
from vllm_conformance.planning.features import PLAIN, Setup
from vllm_conformance.specs.refusals import refusal_in
from vllm_conformance.specs.spec import EngineSpec

COMBINED, LORA = Setup.of([features.DRAFT_MODEL], combined=True), Setup.of([features.LORA])


def why(error, setup=PLAIN, model="llama", dtype="bfloat16", function="load", file="/plugin/a.py", on_purpose=True):
    thrown = Thrown(*error.split(": ", 1), CodeLine(file, 1, function), on_purpose)
    spec = EngineSpec(CPU, built_in_models()[model], CPU.mode("eager"), dtype, setup)
    refusal = refusal_in([thrown], spec, lambda: False)
    return refusal and refusal.record.why


@pytest.mark.parametrize(
    ("error", "circumstances"),
    [
        ("ValueError: Unsupported activation: relu. Only silu is supported for now.", {"model": "llama.relu"}),
        ("ValidationError: 1 error\n  Value error, This runner does not yet support: LoRA", {"setup": LORA}),
        ("NotImplementedError: LoRA is not supported for experts here", {"setup": LORA}),
        (
            "AssertionError: All layers should share a group",
            {"setup": COMBINED, "function": "validate_groups", "file": "/vllm/a.py"},
        ),
        ("ValueError: No common block size for 128.", {"setup": COMBINED, "file": "/vllm/v1/worker/utils.py"}),
        ("ValidationError: 1 error\nmode\n  Input should be 'align' or 'none'", {"setup": COMBINED}),
        ("ValueError: torch.float16 is not supported for quantization method mxfp4.", {"model": "mxfp4-moe"}),
        ("ValueError: The model type 'gemma2' does not support float16.", {"dtype": "float16"}),
    ],
)
def test_what_is_turned_down_in_so_many_words_is_a_refusal(error, circumstances):
    assert why(error, **circumstances) == "refused"


@pytest.mark.parametrize(
    ("error", "circumstances"),
    [
        ("ValueError: There is no module or parameter named 'lm_head'", {"model": "bloom.moved"}),
        ("AssertionError: ", {"model": "llama.moved"}),
        ("ValueError: the shapes differ", {"setup": COMBINED}),
        ("ValueError: the shapes differ", {"setup": COMBINED, "file": "/vllm/model_executor/layers/linear.py"}),
        ("RuntimeError: \"addmm\" not implemented for 'Half'", {"setup": COMBINED, "on_purpose": False}),
        ("AssertionError: this layout is not supported", {"setup": LORA}),
        ("ValueError: max_num_seqs=1 is not supported", {"setup": Setup.of([features.ONE_SEQUENCE])}),
        ("ValueError: torch.float16 is not supported for quantization method fp8.", {}),
        ("ValueError: The model type 'gemma2' does not support float16.", {}),
    ],
)
def test_anything_else_is_an_accident(error, circumstances):
    assert why(error, **circumstances) is None


@pytest.mark.parametrize(
    "words",
    [
        "Model architectures ['JambaForCausalLM'] are not supported for now.",
        "Model architecture JambaForCausalLM was supported in vLLM until v0.34.0",
        "Layer 0 does not dispatch through the Transformers attention interface and vLLM has no other",
    ],
)
def test_an_architecture_may_be_absent_from_a_release(words):
    assert why(f"ValueError: {words}") == "release"


@pytest.mark.parametrize(("source", "on_purpose"), [("raise ValueError(", True), ("x = int(text)", False)])
def test_a_workers_exception_is_read_from_the_log(source, on_purpose):
    survived = ["Traceback (most recent call last):", '  File "/vllm/a.py", line 1, in a', "    f()", "OSError: no"]
    ending = [
        "Traceback (most recent call last):",
        '  File "/vllm/v1/executor/loop.py", line 3, in run',
        "    load()",
        '  File "/vllm/model.py", line 9, in load',
        f"    {source}",
        "ValueError: not supported",
    ]
    log = "\n".join(f"(Worker_TP0 pid=7) ERROR 01-02 03:04:05 [executor.py:6] {line}" for line in survived + ending)
    assert thrown_in(log) == [Thrown("ValueError", "not supported", CodeLine("/vllm/model.py", 9, "load"), on_purpose)]
