"""The suite writes each quantised format as its makers do, and the reference reads it back."""

import json
from unittest import mock

import pytest

from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.catalogue import built_in_models, find_model
from vllm_conformance.models.content import content_of
from vllm_conformance.models.schemes import SCHEMES
from vllm_conformance.reference.protocol import Conditions, Passage

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

from vllm_conformance.models.child import packing, quantizing  # noqa: E402
from vllm_conformance.reference.child import activations, dequantizing  # noqa: E402
from vllm_conformance.reference.child.service import ReferenceService  # noqa: E402

DENSE, EXPERTS = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.experts.down_proj"
WEIGHT = torch.randn(256, 384, generator=torch.Generator().manual_seed(0)) / 16


def stored_and_read(scheme):
    tensors = {EXPERTS: WEIGHT.T[None].repeat(2, 1, 1)} if scheme == "mxfp4" else {f"{DENSE}.weight": WEIGHT}
    stored = quantizing.quantized(tensors, SCHEMES[scheme], seed=0)
    [read] = dequantizing.dequantized(stored, SCHEMES[scheme]).values()
    return stored, read


def test_every_scheme_has_a_built_in_model():
    assert {model.recipe.quantization for model in built_in_models().values()} == {"", *SCHEMES}


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "gptq-act-order"])
def test_what_is_read_is_the_weight_but_for_a_gain_in_each_group(scheme):
    stored, read = stored_and_read(scheme)
    groups = (each.unflatten(-1, (-1, 32)) for each in (read[0].T if scheme == "mxfp4" else read, WEIGHT))
    assert torch.cosine_similarity(*groups, dim=-1).mean() > 0.97
    scales = next(each for name, each in stored.items() if name.endswith(("weight_scale", "scales", "scale_inv")))
    scales = 2 ** (scales.float() - 127) if scheme == "mxfp4" else scales.float()
    assert scales.numel() == 1 or scales.max() >= 4 * scales.min()


def test_activation_order_scatters_each_group():
    stored, read = stored_and_read("gptq-act-order")
    groups = stored[f"{DENSE}.g_idx"]
    assert groups.bincount().tolist() == [64] * 6
    assert (groups.diff() < 0).sum() > 100
    assert torch.equal(read.sort().values, stored_and_read("gptq")[1].sort().values)


def test_compressed_tensors_reads_what_the_reference_reads_with_zero_points_too():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = json.loads(json.dumps(SCHEMES["w4a16"]))
    scheme["config_groups"]["group_0"]["weights"]["symmetric"] = False
    group = QuantizationScheme.model_validate(scheme["config_groups"]["group_0"])
    theirs = BaseCompressor.get_value_from_registry("pack-quantized")
    zeros = (torch.arange(256 * 6).view(256, 6) % 7 - 3).to(torch.int8)
    parts = theirs.compress(
        {"weight": WEIGHT, "weight_scale": torch.full((256, 6), 0.02), "weight_zero_point": zeros}, group
    )
    [read] = dequantizing.dequantized({f"{DENSE}.{name}": each for name, each in parts.items()}, scheme).values()
    torch.testing.assert_close(read, theirs.decompress(parts, group)["weight"])


def test_transformers_reads_the_same_mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, read = stored_and_read("mxfp4")
    theirs = convert_moe_packed_tensors(stored[f"{EXPERTS}_blocks"], stored[f"{EXPERTS}_scales"])
    assert torch.equal(theirs.float(), read)


def test_the_first_code_takes_the_lowest_bits():
    assert packing.packed(torch.tensor([1, 2, 3, 4, 5, 6, 7, 15]), 4).item() == 0xF7654321 - 2**32


@pytest.mark.parametrize(
    ("scheme", "parts", "rounded"),
    [
        ("w8a8-static", {"input_scale": torch.tensor([0.5])}, [0.5, 63.5, -64.0]),
        ("w8a8-dynamic", {}, [0.0, 100.0, -254.0]),
        ("fp8-tensor", {"input_scale": torch.tensor(1.0)}, [0.6875, 96.0, -256.0]),
        # Only where the engine's own kernel does so.
        ("awq", {}, [0.0, 100.0, -254.0]),
    ],
)
def test_a_layers_inputs_are_rounded_as_its_scheme_says(scheme, parts, rounded):
    model = torch.nn.Sequential()
    model.layers = torch.nn.ModuleList([torch.nn.ModuleDict({"down_proj": torch.nn.Linear(3, 3, bias=False)})])
    layer = model.layers[0]["down_proj"].requires_grad_(False)
    layer.weight.copy_(torch.eye(3))
    with activations.RoundInputs(model, activations.input_roundings(SCHEMES[scheme], {DENSE: parts})):
        assert layer(torch.tensor([0.7, 100.0, -254.0])).tolist() == pytest.approx(rounded)


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes quantisation"),
        (SCHEMES["w4a16"] | {"format": "nvfp4-pack-quantized"}, "the nvfp4-pack-quantized format"),
        (SCHEMES["fp8-channel"] | {"kv_cache_scheme": {"num_bits": 8}}, "a quantised KV cache"),
        (SCHEMES["gptq"] | {"bits": 3}, "3-bit weights"),
    ],
)
def test_a_format_that_the_reference_does_not_follow_gets_one_sentence(scheme, cause):
    with pytest.raises(UsageError, match=f"cannot judge a checkpoint with {cause}"):
        dequantizing.require_followed(scheme)


@torch.no_grad()  # Puts back the switch that the service turns off.
def test_any_format_is_judged_by_the_plain_weights_that_lie_beside_it(tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, architectures=["LlamaForCausalLM"])
    stated = config.to_dict() | {"quantization_config": {"quant_method": "acme"}}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    model, service, seen = find_model(str(tmp_path)), ReferenceService(mock.Mock()), []
    with pytest.raises(UsageError, match=r"acme quantisation.* subfolder dequantized/"):
        service.prepare(model, 0, False)

    for plain in (transformers.LlamaForCausalLM(config), transformers.LlamaForCausalLM(config)):
        plain.save_pretrained(tmp_path / "dequantized")
        checkpoint = service.prepare(model, 0, False)
        [scores] = service.score([Passage((3, 4, 5), (6,))], Conditions("bfloat16"))
        logits = plain(torch.tensor([[3, 4, 5]])).logits[0, -1]
        assert scores.output.exact[0] == pytest.approx(logits.tolist(), abs=1e-5)
        seen.append((checkpoint.scorer, content_of(model)))
    assert (checkpoint.path, checkpoint.quantization) == (str(tmp_path), "acme")
    assert all(first != second for first, second in zip(*seen, strict=True))
