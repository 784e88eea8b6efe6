"""What a later release of vLLM or its libraries does differently, without an engine."""

import os
import subprocess
import sys
from multiprocessing import Pipe

import pytest
from running import execute

from vllm_conformance.core.errors import Timeout
from vllm_conformance.engine.protocol import Generate
from vllm_conformance.models.schemes import left_unquantized
from vllm_conformance.process import supervision
from vllm_conformance.reference.protocol import RoundKeysAndValues

UNDER_AN_ALIAS = """
import sys, types
from vllm_conformance.backends import backend_for
from vllm_conformance.internals import installed

module = sys.modules["vllm_gaudi.platform"] = types.ModuleType("vllm_gaudi.platform")
module.HpuPlatform = type("ThirdGeneration", (), {"__module__": "vllm_gaudi.generations"})
installed.current_platform = module.HpuPlatform()
print(backend_for(installed.platform_classes()).name)
"""


def test_a_backend_is_found_through_an_alias_of_its_platform():
    result = execute(sys.executable, "-c", UNDER_AN_ALIAS)
    assert result.stdout.split()[-1:] == ["hpu"], result.stderr


def test_a_tap_sees_a_direct_call_of_forward_and_leaves_no_trace():
    import torch

    from vllm_conformance.engine.child.taps import Taps

    layer, taps, seen = torch.nn.Identity(), Taps(), []
    taps.add(layer, lambda forward, value: seen.append(value) or forward(value))
    assert (layer(1), layer.forward(2)) == (1, 2)
    taps.remove()
    assert (layer(3), seen, "forward" in vars(layer)) == (3, [1, 2], False)


def test_an_fp8_checkpoint_lists_its_routers():
    names = ["lm_head", "model.layers.0.mlp.gate", "model.layers.0.mlp.experts.0.gate_proj"]
    assert left_unquantized(f"{name}.weight" for name in names) == names[:2]


class Silent(supervision.Peer):
    def exit_status(self):
        return None


@pytest.mark.parametrize(("program", "least"), [("ninja", 1), ("sleep", 0.1)])
def test_a_step_in_which_a_library_builds_its_kernels_gets_longer(tmp_path, monkeypatch, program, least):
    (tmp_path / program).symlink_to("/bin/sleep")
    ours, _theirs = Pipe()
    peer = Silent(ours, tmp_path / "log")
    peer.pid = os.getpid()
    with subprocess.Popen([tmp_path / program, "60"]) as child:
        with monkeypatch.context() as patch, pytest.raises(Timeout) as hung:
            patch.setattr(os, "kill", lambda pid, signal: None)
            peer.receive(Generate, 0.1, to_build=2)
        child.kill()
    silent_for = float(str(hung.value).split()[-2])
    assert silent_for >= least if program == "ninja" else silent_for == least


def test_the_reference_rounds_the_cache_of_a_language_model_inside_another():
    import torch
    import transformers

    from vllm_conformance.reference.child.rounding import keys_and_values

    tiny = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=tiny, text_config=tiny | {"vocab_size": 8}, attn_implementation="eager"
    )
    model, tokens = transformers.LlavaForConditionalGeneration(config), torch.tensor([[1, 2, 3]])
    with keys_and_values(model, RoundKeysAndValues("e4m3")):
        rounded = model(tokens).logits
    assert not torch.equal(rounded, model(tokens).logits)
