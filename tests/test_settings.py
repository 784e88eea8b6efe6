"""No key that changes a model's output is left at its default by all the recipes of that model."""

import pytest

from vllm_conformance.models.catalogue import built_in_models

pytest.importorskip("transformers")

from settings_experiment import left_at_default

RECIPES = {name: model.recipe for name, model in built_in_models().items() if not model.kinds}
REAL_SIZES = "vLLM's kernels exist for the published sizes only"
EXCUSED = {
    **dict.fromkeys(["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], REAL_SIZES),
    **dict.fromkeys(["linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim"], REAL_SIZES),
    "alibi": "Transformers' eager Falcon adds it twice, so the reference would be the wrong one",
    "mamba_n_groups": "Transformers' Granite norms over all groups, where Mamba-2 and vLLM norm each",
    "use_bidirectional_attention": "it makes an encoder of the model",
}
# InternLM2 borrows Llama's class, and has no such keys.
EXCUSED_TYPES = {"internlm2": {"attention_bias", "mlp_bias"}}
# No stack that the suite has run on serves these, so a recipe that moves their keys could not be tried.
NEVER_SERVED = {"jamba", "deepseek_v32"}
TYPES = sorted({recipe.model_type for recipe in RECIPES.values()} - NEVER_SERVED)


def of_type(model_type):
    return {name: recipe for name, recipe in RECIPES.items() if recipe.model_type == model_type}


@pytest.mark.long
@pytest.mark.parametrize("model_type", TYPES)
def test_every_key_that_matters_is_moved(model_type):
    excused = {*EXCUSED, *EXCUSED_TYPES.get(model_type, ())}
    assert [path for path in left_at_default(of_type(model_type)) if path[-1] not in excused] == []


@pytest.mark.long
def test_the_experiment_finds_a_nested_key_once_its_recipe_is_gone():
    recipes = of_type("llama")
    assert left_at_default(recipes) == {}
    del recipes["llama-yarn.moved"]
    assert list(left_at_default(recipes)) == [("rope_parameters", "attention_factor")]


def test_the_smallest_model_has_every_key_moved():
    assert left_at_default(of_type("gpt2")) == {}
