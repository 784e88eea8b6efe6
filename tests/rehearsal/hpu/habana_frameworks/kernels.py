"""The card's fused kernels, in plain torch."""

import enum

import torch
from torch.nn import functional

NO_WINDOW = (-1, -1)


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def apply_rotary_pos_emb(values, cos, sin, positions=None, offset=0, mode=RotaryPosEmbeddingMode.BLOCKWISE):
    assert positions is None and not offset
    if mode == RotaryPosEmbeddingMode.PAIRWISE:
        partners = torch.stack((-values[..., 1::2], values[..., 0::2]), dim=-1).flatten(-2)
    else:
        low, high = values.chunk(2, dim=-1)
        partners = torch.cat((-high, low), dim=-1)
    return (values.float() * cos + partners.float() * sin).to(values.dtype)


class FusedRMSNorm:
    @staticmethod
    def apply(values, weight, epsilon):
        exact = values.float()
        return (exact * (exact.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight).to(values.dtype)


# An operator of its own, as the card's is: Dynamo must not trace into the CPU's choice of a kernel.
@torch.library.custom_op("hpu::stand_in_attention", mutates_args=())
def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, causal: bool, scale: float
) -> torch.Tensor:
    on_host = [each.cpu().float() for each in (query, key, value)]
    bias = None if mask is None else mask.cpu().float()
    mixed = functional.scaled_dot_product_attention(*on_host, bias, is_causal=causal, scale=scale, enable_gqa=True)
    return mixed.to(query.device, query.dtype).contiguous()


@_attention.register_fake
def _(query, key, value, mask, causal, scale):
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


class FusedSDPA:
    @staticmethod
    def apply(query, key, value, mask, dropout, causal, scale, softmax_mode, recompute, lengths, side, *later):
        window, sinks = later[2:] or (NO_WINDOW, None)
        # Under a causal mask, padding on the right reaches no real token, so `lengths` changes nothing.
        assert lengths is None or (causal and side == "right")
        assert sinks is None and not dropout
        if tuple(window) != NO_WINDOW:
            assert causal and mask is None and not window[1]
            # Whether the card counts a token's own key into its window is not published. The plugin takes it so.
            places = torch.arange(key.shape[-2], device=query.device)
            distance = places[-query.shape[-2] :, None] - places
            mask, causal = torch.where((distance >= 0) & (distance < window[0]), 0.0, -torch.inf), False
        return _attention(query, key, value, mask, causal, scale)


def mixture_of_experts(
    hidden_states, expert_routing_table, router_weights, w12, w3, permuted_weights, activation, experts_min, experts_max
):
    assert permuted_weights
    mixed = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert, (gate_and_up, down) in enumerate(zip(w12, w3, strict=True), start=experts_min):
        gate, up = functional.linear(hidden_states, gate_and_up).chunk(2, dim=-1)
        weight = (router_weights * (expert_routing_table == expert)).sum(-1, keepdim=True)
        mixed = mixed + weight * functional.linear(getattr(functional, activation)(gate) * up, down)
    return mixed.to(hidden_states.dtype)


_OPERATORS = torch.library.Library("hpu", "FRAGMENT")
_OPERATORS.define(
    "mixture_of_experts(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w12,"
    " Tensor[] w3, bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor"
)
_OPERATORS.impl("mixture_of_experts", mixture_of_experts, "CompositeImplicitAutograd")
