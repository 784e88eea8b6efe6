"""A shrunk configuration keeps the full model's head size, layer pattern and scaling."""

import json

import pytest

from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.catalogue import find_model

pytest.importorskip("transformers")

from vllm_conformance.models.child.configs import build_config


def tiny(model_type):
    return build_config(find_model(f"tiny:{model_type}").recipe)


@pytest.fixture
def from_file(tmp_path):
    def shrink(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return build_config(find_model(str(tmp_path / "config.json")).recipe)

    return shrink


def test_head_size_grouping_and_rope_scaling_are_kept(from_file):
    scaling = {"factor": 4.0, "original_max_position_embeddings": 32768}
    config = from_file(
        model_type="qwen2",
        hidden_size=2560,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rope_theta=1e6,
        rope_scaling={"type": "yarn", **scaling},
        quantization_config={"quant_method": "awq"},
    )
    assert (config.hidden_size, config.num_attention_heads, config.num_key_value_heads) == (320, 4, 2)
    assert config.rope_parameters.items() >= {"rope_type": "yarn", "rope_theta": 1e6, **scaling}.items()
    assert (config.vocab_size, config.num_hidden_layers) == (512, 3)
    assert not hasattr(config, "quantization_config")


def test_longrope_changes_tables_within_the_workloads_reach(from_file):
    factors = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = from_file(model_type="phi3", max_position_embeddings=131072, rope_scaling=factors)
    assert config.rope_parameters["original_max_position_embeddings"] == 64
    assert config.rope_parameters["long_factor"] == factors["long_factor"]


def test_every_kind_of_layer_is_kept_and_the_window_is_crossed():
    config = tiny("gemma3_text")
    assert config.layer_types == ["sliding_attention"] * 5 + ["full_attention"]
    assert (config.sliding_window, config.head_dim) == (40, 256)


def test_a_kind_repeats_after_the_first_layer():
    assert tiny("gemma2").layer_types == ["sliding_attention", "full_attention"] * 2


def test_patterns_that_follow_from_an_index_are_kept():
    assert len(set(tiny("jamba").layers_block_type)) == 2
    deepseek = tiny("deepseek_v3")
    assert deepseek.num_hidden_layers == deepseek.first_k_dense_replace + 1


def test_a_parameter_with_two_names_is_shrunk():
    assert tiny("qwen3_moe").num_experts == 8


def test_a_multimodal_model_gives_its_text_model():
    assert tiny("gemma3").model_type == "gemma3_text"


def test_an_unknown_type_is_refused_by_name():
    with pytest.raises(UsageError, match="no model_type 'no_such_type'"):
        tiny("no_such_type")
