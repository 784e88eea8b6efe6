"""Seeded weights under which a small fault shows in the logprobs.

Transformers' own initialisation will not do: its logits are nearly flat, and its norms and biases neutral.
"""

from __future__ import annotations

import re
import zlib
from typing import Any

import numpy as np
import torch

MOST_PARAMETERS = 10**8
LOGIT_SPREAD = 2.0
# Sharper attention lets single keys matter, such as the one at a window's edge.
QUERY_GAIN = 2.0
QUERY = re.compile(r"\.(q_proj|q_b_proj|query)\.weight$")
FAR_QUERY_GAIN = 6.0
FAR_DECAY = -6.0
# With layers this weak, the last token decides the next about half the time.
PREDICTABLE_GAIN = 0.25
# With Transformers' own decay, a gated-delta layer forgets its state within a token or two.
SLOW_DECAY = -3.0
CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
# Each holds a matrix for each expert, inputs first.
INPUTS_FIRST = ("GptOssExperts", "Llama4TextExperts")
ROUTER = re.compile(r"\.(gate|router|router\.layer|gate\.wg|router\.proj|router\.classifier)\.weight$")
ROUTER_BIAS = re.compile(r"\.(gate\.bias|router\.bias|expert_bias|e_score_correction_bias)$")
WRITES_RESIDUAL = re.compile(
    r"\.(o_proj|out_proj|dense|down_proj|w2|output_linear|dense_4h_to_h|c_proj|fc2)(\.weight|\.bias|_bias)?$"
)


def noise(seed: int, name: str, shape: Any) -> Any:
    """NumPy's stream, unlike torch's, is the same on every host and release."""
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return torch.from_numpy(generator.standard_normal(tuple(shape), dtype=np.float32))


def require_tiny(model: Any) -> None:
    """An architecture that nobody has looked at may have a size that the suite does not know to shrink."""
    if (size := sum(weight.numel() for weight in model.parameters())) > MOST_PARAMETERS:
        raise ValueError(f"shrunk, it still has {size:,} parameters")


def by_shape(seed: int, name: str, shape: Any) -> Any:
    """A weight for a model of which nothing is known but vLLM's names."""
    values = noise(seed, name, shape)
    if len(shape) < 2:
        return values / 4 + (1 if "norm" in name and "bias" not in name else 0)
    return values if "embed_tokens" in name else values * (LOGIT_SPREAD if "lm_head" in name else 1) / shape[-1] ** 0.5


@torch.no_grad()  # type: ignore[untyped-decorator]
def randomise(
    model: Any, seed: int, far: bool = False, routes_by_context: bool = False, predictable: bool = False
) -> None:
    embedding = _embedding(model)
    head: Any = getattr(model.get_output_embeddings(), "weight", None)
    transposed = {id(module.weight) for module in model.modules() if _is_transposed(module)}
    kernels = {id(module.weight) for module in model.modules() if isinstance(module, CONVOLUTIONS)}
    transposed |= {
        id(weight)
        for module in model.modules()
        if type(module).__name__ in INPUTS_FIRST
        for weight in module.parameters()
    }
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    neutral = {name: weight.clone() for name, weight in model.named_parameters() if weight.ndim == 1}
    for name, weight in model.named_parameters():
        values = noise(seed, name, weight.shape)
        if weight is head:
            weight.copy_(values * LOGIT_SPREAD / weight.shape[-1] ** 0.5)
        elif id(weight) in tables:
            weight.copy_(values)
        elif name.endswith("linear_attn.A_log"):
            weight.copy_(values / 4 + SLOW_DECAY)
        elif (name.endswith("mamba.A_log") and weight.ndim > 1) or name.endswith("_proj_bias"):
            weight.copy_(values / 4)
        elif weight.ndim > 1:
            fan_in = (
                weight[0].numel() if id(weight) in kernels else weight.shape[-2 if id(weight) in transposed else -1]
            )
            weight.copy_(values * (QUERY_GAIN if QUERY.search(name) else 1) / fan_in**0.5)
        elif _is_final_norm(name):
            # Random signs stop a tied embedding from voting for itself. Some norms add 1 to the weight.
            weight.add_(noise(seed, f"{name} sign", weight.shape).sign() * (1 + values / 4) - 1)
        elif name.endswith(("mamba.dt_bias", "mamba.dt_proj.bias")):
            # Large steps forget the state at once, and the gated norm then magnifies rounding.
            weight.copy_(values / 4 - 3)
        else:
            weight.add_(values / 4)
    _temper_unscaled_attention(model)
    for name, weight in model.named_parameters() if predictable else ():
        weight.mul_(PREDICTABLE_GAIN if WRITES_RESIDUAL.search(name) else 1)
    if far:
        _make_distant_tokens_matter(model, neutral)
    if embedding is head:
        _lift_tokens_over_biases(model)
    by_token = routers(model)
    if routes_by_context and by_token:
        _route_by_context(model, by_token.popitem()[0], seed)
    _route_by_token(model, by_token, neutral, seed)
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())  # So that every dtype serves the same model.


def _embedding(model: Any) -> Any:
    return getattr(model, "text_model", model).get_input_embeddings().weight


def _temper_unscaled_attention(model: Any) -> None:
    """Gemma 4 leaves the scaling of its scores to its query norm."""
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.mul_(QUERY_GAIN / len(module.q_norm.weight) ** 0.5)


def _make_distant_tokens_matter(model: Any, neutral: dict[str, Any]) -> None:
    """Spread over thousands of keys, attention would hide a lost block. And a state that forgets would hide anything.

    So the first attention layer picks out a few keys, wherever they lie. Only the first: its inputs carry little
    rounding, which sharp attention magnifies. Every second recurrent head keeps its state for thousands of tokens.
    """
    named = dict(model.named_parameters())
    if query := next((name for name in named if QUERY.search(name)), None):
        norm = QUERY.sub(".q_norm.weight", query)
        if norm in named:  # It would undo a gain in the projection. Some norms add 1 to the weight.
            added = 1 - neutral.get(norm, 1)
            named[norm].add_(added).mul_(FAR_QUERY_GAIN).sub_(added)
        else:
            named[query].mul_(FAR_QUERY_GAIN / QUERY_GAIN)
    for name, weight in named.items():
        if name.endswith(".A_log"):
            weight[::2] = FAR_DECAY


def _lift_tokens_over_biases(model: Any) -> None:
    """LayerNorm's biases would drown a small tied embedding. Make the last norm small in its place."""
    norms = [module for name, module in model.named_modules() if _is_final_norm(f"{name}.weight")]
    if norms and isinstance(norms[-1], torch.nn.LayerNorm):
        scale = LOGIT_SPREAD / model.get_input_embeddings().weight.shape[1] ** 0.5
        for weight in norms[-1].parameters():
            weight.mul_(scale)
        model.get_input_embeddings().weight.div_(scale)


def _is_final_norm(name: str) -> bool:
    return bool(re.fullmatch(r"\D*(norm|ln_f)\w*\.weight", name))


def routing_width(model: Any) -> int:
    """How many leading residual dimensions are kept for the routers."""
    return max((weight.shape[0] for weight in routers(model).values()), default=0)


def routers(model: Any) -> dict[str, Any]:
    hidden = _embedding(model).shape[1]
    return {
        name: weight
        for name, weight in model.named_parameters()
        if ROUTER.search(name) and weight.ndim == 2 and weight.shape[0] < weight.shape[1] == hidden
    }


def _route_by_context(model: Any, router: str, seed: int) -> None:
    """Only the last router may nearly tie, as a swap there reaches no other token. Its bias turns many choices."""
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias") and name.startswith(router.removesuffix("weight")):
            bias.copy_((noise(seed, name, bias.shape) / 8).bfloat16())


def _route_by_token(model: Any, by_token: dict[str, Any], neutral: dict[str, Any], seed: int) -> None:
    """Keep MoE routers far from a tie, where 16-bit rounding would swap an expert.

    Each token's embedding holds evenly spaced scores, in a random order, in dimensions that no layer writes.
    Each router reads those dimensions alone, in an order of its own.
    """
    if not by_token:
        return
    width, embedding = routing_width(model), _embedding(model)
    vocabulary, hidden = embedding.shape
    order = noise(seed, "routing", (vocabulary, width)).argsort()
    embedding[:, :width] = torch.linspace(-1.5, 1.5, width)[order]
    by_context = routers(model).keys() - by_token
    for name, weight in model.named_parameters():
        if WRITES_RESIDUAL.search(name):
            axis = -2 if weight.ndim > 1 and weight.shape[-2] == hidden else -1
            weight.narrow(axis, 0, width).zero_()
        elif weight.shape == (hidden,):
            weight[:width] = neutral[name][:width] - (1 if _is_final_norm(name) else 0)
        elif ROUTER_BIAS.search(name) and f"{name.rpartition('.')[0]}.weight" not in by_context:
            weight.zero_()
    for name, weight in by_token.items():
        experts = weight.shape[0]
        weight.zero_()
        weight[torch.arange(experts), noise(seed, name, (experts,)).argsort()] = 2.0


def _is_transposed(layer: Any) -> bool:
    """GPT-2's linear layers hold their weights with the inputs first."""
    return type(layer).__name__ == "Conv1D"


def as_laid_out(matrix: Any, layer: Any) -> Any:
    return matrix.T if _is_transposed(layer) else matrix


def adapter_factors(model: Any, seed: int, rank: int, with_head: bool = False) -> dict[str, tuple[Any, Any]]:
    """LoRA's A and B for each linear layer of the language model's blocks, routers apart, by module name."""
    width, decoder = routing_width(model), model.get_decoder()
    wanted = {module for name, module in decoder.named_modules() if re.search(r"\d\.", name)}
    wanted |= {model.get_output_embeddings()} if with_head else set()
    factors = {}
    for name, module in model.named_modules():
        is_linear = isinstance(module, torch.nn.Linear) or _is_transposed(module)
        if is_linear and module in wanted and not ROUTER.search(f"{name}.weight"):
            outputs, inputs = as_laid_out(module.weight, module).shape
            # In proportion to the weight, so that real checkpoints are moved as far as tiny ones.
            size = float(module.weight.detach().std()) / 8 / rank**0.5
            a = noise(seed, f"{name} A", (rank, inputs)) / inputs**0.5
            b = noise(seed, f"{name} B", (outputs, rank)) * size * inputs**0.5
            if WRITES_RESIDUAL.search(name):
                b[:width] = 0
            factors[name] = (a.bfloat16().float(), b.bfloat16().float())
    return factors
