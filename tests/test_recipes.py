"""Each built-in recipe can show the faults that it is there for. The reference alone proves it."""

import copy
import functools
import inspect
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from vllm_conformance.core.traffic import LOGPROBS
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.oracle.assertions import POSITION_LIMIT, excess
from vllm_conformance.oracle.audit import Errors, rms
from vllm_conformance.reference.protocol import DISTURBING_SEED

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from vllm_conformance.models.child import (  # noqa: E402
    checkpoints,
    configs,
    tasks,
    weights,
)
from vllm_conformance.reference.child import loading, rounding  # noqa: E402
from vllm_conformance.reference.child.routing import Routing  # noqa: E402
from vllm_conformance.reference.child.service import ReferenceService  # noqa: E402

RECIPES = {name: model.recipe for name, model in built_in_models().items() if not (model.kinds or model.moves_settings)}
PROMPT = tuple(np.random.default_rng(0).integers(3, 511, 256).tolist())


def built(recipe):
    config = configs.build_config(recipe)
    config._attn_implementation = config._experts_implementation = "eager"
    return checkpoints.build(config, seed=0, recipe=recipe).eval()


@functools.cache
def model_of(name):
    return built(RECIPES[name])


def logits_of(model, tokens, prompts):
    return tasks.task_for(model.config).reference_logits(model, tokens, prompts)


@torch.no_grad()
def logprobs(model, tokens=PROMPT):
    return logits_of(model, torch.tensor([tokens]), [PROMPT])[0].log_softmax(-1)


@functools.cache
def exact_and_rounded(name):
    in_bf16 = rounding.rounded_copy(model_of(name), torch.bfloat16)
    routing = Routing(share=1)
    with routing.exact():
        exact = logprobs(model_of(name))
    with rounding.AccumulateInFp32(), routing.rounded():
        return exact, logprobs(in_bf16)


def beyond_bound(name, served):
    """What `parity` would say, in bf16, of an engine that gave these logprobs."""
    exact, rounded = exact_and_rounded(name)
    top = served.topk(LOGPROBS).indices
    sizes = (rms((each - exact).gather(-1, top).numpy()) for each in (served, rounded))
    errors = Errors(*sizes, counts=np.full(len(top), LOGPROBS))
    return excess([(SimpleNamespace(request=SimpleNamespace(prompt=PROMPT)), errors)], "prompt", "the noise")


def with_value(recipe, key, value):
    config = copy.deepcopy(dict(recipe.config))
    table, _, inner = key.partition(".")
    if inner:
        value = config.get(table, getattr(configs.build_config(recipe), table)) | {inner: value}
    return replace(recipe, config=config | {table: value})


def test_each_recipe_names_its_mechanism_and_a_parameter():
    assert [name for name, recipe in RECIPES.items() if not (recipe.covers and recipe.sensitive_to)] == []


@pytest.mark.parametrize(("name", "key"), [(name, key) for name in RECIPES for key in RECIPES[name].sensitive_to])
def test_another_value_moves_the_logprobs_past_the_bound(name, key):
    recipe = RECIPES[name]
    changed = built(with_value(recipe, key, recipe.sensitive_to[key]))
    changed.load_state_dict(model_of(name).state_dict())
    assert beyond_bound(name, logprobs(changed))


@pytest.mark.parametrize("name", RECIPES)
def test_outputs_are_varied(name):
    best = exact_and_rounded(name)[0].argmax(-1)
    assert len(best.unique()) >= 32
    assert best.bincount().max() <= len(PROMPT) / 3
    assert (best == torch.tensor(PROMPT)).float().mean() < 0.1


# That model has a single layer, so a swap reaches no other token.
@pytest.mark.parametrize("name", [name for name in RECIPES if name != "qwen3_moe-real-sizes"])
def test_routers_are_far_from_ties(name):
    model = model_of(name)
    routers = weights.routers(model)
    expert_layers = [path for path, _ in model.named_modules() if path.endswith("experts") and "shared" not in path]
    assert len(routers) == len(expert_layers)
    if RECIPES[name].routes_by_context:
        routers.popitem()
    scores = []
    hooks = [
        model.get_submodule(path.removesuffix(".weight")).register_forward_pre_hook(
            lambda _, inputs, weight=weight: scores.append(inputs[0].flatten(0, -2) @ weight.T)
        )
        for path, weight in routers.items()
    ]
    if routers:
        logprobs(model, tuple(range(model.config.vocab_size)))
    for hook in hooks:
        hook.remove()
    assert len(scores) == len(routers)
    for each in scores:
        closest = each.sort().values.diff().min(-1).values
        assert (closest / each.abs().max(-1).values).min() > 16 * torch.finfo(torch.bfloat16).eps


def states_in(cache):
    """Each tensor that the cache keeps between steps, by layer and kind."""
    for index, layer in enumerate(getattr(cache, "self_attention_cache", cache).layers):
        for kind in ("keys", "values", "conv_states", "recurrent_states"):
            state = getattr(layer, kind, None)
            for tensor in state.values() if isinstance(state, dict) else [state]:
                if torch.is_tensor(tensor) and tensor.numel():
                    yield f"layer {index} {kind}", tensor


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "whisper"])
@torch.no_grad()
def test_each_state_that_is_left_from_another_request_moves_a_decode_past_the_bound(name):
    model, (exact, rounded) = model_of(name), exact_and_rounded(name)
    own, other = (model(torch.tensor([part]), use_cache=True).past_key_values for part in (PROMPT[:24], PROMPT[-24:]))
    top = exact.topk(LOGPROBS).indices
    limit, unseen = POSITION_LIMIT * rms((rounded - exact).gather(-1, top).numpy()).max(), []
    assert list(states_in(own))
    for at, (state, stale) in enumerate(states_in(other)):
        cache = copy.deepcopy(own)
        list(states_in(cache))[at][1].copy_(stale)
        steps = (model(torch.tensor([[PROMPT[step]]]), past_key_values=cache, use_cache=True) for step in range(24, 30))
        errors = (each.logits[0, 0].log_softmax(-1) - exact[step] for step, each in enumerate(steps, start=24))
        if not any(rms(error[top[step]].numpy()) > limit for step, error in enumerate(errors, start=24)):
            unseen.append(state)
    assert unseen == []


def test_shorter_chunks_leave_the_delta_rule_as_it_is(monkeypatch):
    model = model_of("qwen3_next")
    source, usual = sys.modules[type(model).__module__], logprobs(model)
    monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", inspect.unwrap(source.torch_chunk_gated_delta_rule))
    loading.shorten_delta_rule_chunks(model)
    assert 0 < (logprobs(model) - usual).abs().max() < 1e-3


def test_whisper_hears_its_audio():
    with torch.no_grad():
        other_audio = logits_of(model_of("whisper"), torch.tensor([PROMPT]), [PROMPT[1:]])[0].log_softmax(-1)
    assert beyond_bound("whisper", other_audio)


@pytest.mark.parametrize("name", [name for name in RECIPES if "speculation" not in built_in_models()[name].lacks])
def test_the_draft_model_has_other_weights(name):
    service = ReferenceService(mock.Mock())
    service._exact = model_of(name)
    plain = logprobs(model_of(name))
    with torch.no_grad(), service._merged([model_of(name)], DISTURBING_SEED):
        assert (logprobs(model_of(name)).argmax(-1) != plain.argmax(-1)).any()


@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if "layer_types" in recipe.config])
def test_a_kind_of_layer_repeats_after_the_first_layer(name):
    later = RECIPES[name].config["layer_types"][1:]
    assert len(set(later)) < len(later)
