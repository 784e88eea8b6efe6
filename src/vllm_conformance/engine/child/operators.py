"""The table of operators: each one's formula, and the shapes of real models that it is called with."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional

from vllm_conformance.core.facts import Keep, Sampled
from vllm_conformance.engine.child.samples import Rounding, Sample, measured
from vllm_conformance.internals import ranks
from vllm_conformance.models.schemes import SCHEMES

if TYPE_CHECKING:
    from vllm_conformance.internals.layers import ActivationName, LayerShop, LinearName, NormName

# One either side of each usual tile.
TOKENS = (1, 2, 3, *(edge + step for edge in (8, 16, 32, 64, 128, 256) for step in (-1, 0, 1)))
WIDTHS = (896, 2880, 4096, 5120, 7168, 16384)
MLP_WIDTHS = (1376, 2880, 11008, 14336, 18944)
# Inputs and outputs.
PRODUCTS = ((4096, 1536), (16384, 256), (896, 4864), (2880, 520))
HEAD_SIZES = (64, 96, 128, 192, 256)
MOST_POSITIONS = 131072
VOCABULARIES = (151665, 50257)
EPSILON = 1e-5


class Bed:
    """Gives seeded values that are exact in the dtype: in fp64 on the host, and a copy on the device."""

    def __init__(self, layers: LayerShop, seed: int, layout: str, keep: Keep | None = None) -> None:
        self.layers, self.layout, self._random = layers, layout, torch.Generator().manual_seed(seed)
        self._keep = keep

    def values(self, *shape: int, size: float = 1.0) -> Any:
        return (torch.randn(shape, generator=self._random, dtype=torch.float32) * size).to(self.layers.dtype)

    def whole_numbers(self, below: int, *shape: int) -> Any:
        return torch.randint(below, shape, generator=self._random)

    def token_counts(self, turn: int, turns: int) -> Sequence[int]:
        """The shapes take turns, so that each count comes once."""
        return {"empty": [0], "strided": [1, 33], "3d": [1, 33]}.get(self.layout, TOKENS[turn::turns])

    def rows(self, tokens: int, *shape: int, size: float = 1.0) -> tuple[Any, Any]:
        """Rows differ in size, so that one that is mixed with another shows."""
        sizes = size * 2 ** self.values(tokens, *[1] * len(shape)).clamp(-1, 1)
        host = self.values(tokens, *shape) * sizes
        if self.layout != "strided":
            return host.double(), host.to(self.layers.device, copy=True)
        # As a part of a fused projection's output is.
        fused = torch.cat([self.values(tokens, 64), host.flatten(1), self.values(tokens, 128)], 1)
        return host.double(), fused.to(self.layers.device)[:, 64:-128].view(tokens, *shape)

    def sample(
        self, what: str, layer: Any, inputs: Sequence[Any], formula: Callable[[Rounding], Sequence[Any]]
    ) -> Sample:
        tokens = len(next(each for each in inputs if torch.is_tensor(each)))
        what = f"{type(layer).__name__} of {what}, {tokens} tokens"
        print(f"Calling {what}", flush=True)  # A crash has no other way to say so.
        call = self.layers.described(layer, inputs) | {"tokens": tokens} if self._keep else {}
        if self._keep:  # Before the call, which may change its inputs or end the process.
            torch.save(call := copy.deepcopy({"what": what, **call}), self._keep.file)
        results = self.layers.call(layer, *inputs, tokens=tokens)
        # A GPU reports a launch that failed only at the next one, which must not be another case's.
        torch.ones(1, device=self.layers.device)
        results = [each for each in (results if isinstance(results, tuple) else [results]) if each is not None]
        return Sample(what, layer, results, formula, call)


def _normed(rows: Any, residual: Any, gains: Any, kept: Rounding) -> list[Any]:
    total = rows if residual is None else kept(rows + residual)
    normed = kept(kept(total * (total.square().mean(-1, keepdim=True) + EPSILON).rsqrt()) * gains)
    return [normed] if residual is None else [normed, total]


def norms(bed: Bed) -> Iterator[Sample]:
    shapes = [(8, size) for size in HEAD_SIZES] if bed.layout == "3d" else [(width,) for width in WIDTHS]
    offsets: dict[NormName, int] = {"RMSNorm": 0, "GemmaRMSNorm": 1}
    for name, offset in offsets.items():
        for turn, shape in enumerate(shapes):
            weight = bed.values(shape[-1], size=0.25) + 1 - offset
            layer, gains = bed.layers.norm(name, weight, EPSILON), weight.double() + offset
            for tokens in bed.token_counts(turn, len(shapes)):
                # Small rows show the epsilon, and large ones a sum of squares that overflows 16 bits.
                rows, given = bed.rows(tokens, *shape, size=(1, 0.004, 40)[tokens % 3])
                yield bed.sample(f"shape {shape}", layer, [given], partial(_normed, rows, None, gains))
                if bed.layout in ("", "empty"):
                    (rows, given), (residual, added) = bed.rows(tokens, *shape), bed.rows(tokens, *shape)
                    formula = partial(_normed, rows, residual, gains)
                    yield bed.sample(f"shape {shape} with a residual", layer, [given, added], formula)


def _gated(act: Callable[[Any], Any], rows: Any, kept: Rounding) -> list[Any]:
    gate, up = rows.chunk(2, -1)
    return [kept(kept(act(gate)) * up)]


def _clamped_swiglu(rows: Any, kept: Rounding) -> list[Any]:
    gate, up = rows[..., ::2].clamp(max=7), rows[..., 1::2].clamp(-7, 7)
    return [kept(kept(up + 1) * kept(gate * kept(kept(1.702 * gate).sigmoid())))]


def _tanh_gelu(rows: Any, kept: Rounding) -> list[Any]:
    inner = kept(math.sqrt(2 / math.pi) * kept(rows + kept(0.044715 * kept(rows**3))))
    return [kept(0.5 * rows * kept(1 + kept(inner.tanh())))]


ACTIVATIONS: tuple[tuple[ActivationName, dict[str, Any], int, Callable[[Any, Rounding], list[Any]]], ...] = (
    ("SiluAndMul", {}, 2, partial(_gated, functional.silu)),
    ("GeluAndMul", {}, 2, partial(_gated, functional.gelu)),
    ("GeluAndMul", {"approximate": "tanh"}, 2, partial(_gated, partial(functional.gelu, approximate="tanh"))),
    ("SwigluOAIAndMul", {}, 2, _clamped_swiglu),
    ("NewGELU", {}, 1, _tanh_gelu),
    ("QuickGELU", {}, 1, lambda rows, kept: [kept(rows * kept(kept(1.702 * rows).sigmoid()))]),
    ("ReLUSquaredActivation", {}, 1, lambda rows, kept: [kept(rows.relu().square())]),
)


def activations(bed: Bed) -> Iterator[Sample]:
    for shift, (name, settings, parts, formula) in enumerate(ACTIVATIONS):
        layer = bed.layers.activation(name, **settings)
        for turn, width in enumerate(MLP_WIDTHS):
            for tokens in bed.token_counts((turn + shift) % len(MLP_WIDTHS), len(MLP_WIDTHS))[:2]:
                shape = (2, parts * width) if bed.layout == "3d" else (parts * width,)
                rows, given = bed.rows(tokens, *shape, size=3)
                yield bed.sample(f"shape {shape} {settings or ''}".strip(), layer, [given], partial(formula, rows))


def _rotated(
    rows: Sequence[Any], positions: Any, size: int, rotated: int, neox: bool, base: float, kept: Rounding
) -> list[Any]:
    # Every implementation holds its angles in fp32, so their error is noise in any dtype.
    wide = torch.float64 if kept(torch.tensor(math.pi, dtype=torch.float64)) == math.pi else torch.float32
    angles = positions.to(wide).outer(1 / base ** (torch.arange(0, rotated, 2, dtype=wide) / rotated)).double()
    cos, sin, results = kept(angles.cos())[:, None], kept(angles.sin())[:, None], []
    first, second = (
        (slice(rotated // 2), slice(rotated // 2, rotated)) if neox else (slice(0, rotated, 2), slice(1, rotated, 2))
    )
    for each in rows:
        heads = each.flatten(1).unflatten(1, (-1, size))
        turned, one, other = heads.clone(), heads[..., first], heads[..., second]
        turned[..., first] = kept(kept(one * cos) - kept(other * sin))
        turned[..., second] = kept(kept(other * cos) + kept(one * sin))
        results.append(turned.view(each.shape))
    return results


def rotaries(shapes: Sequence[tuple[int, int]], bed: Bed) -> Iterator[Sample]:
    """A shape is a head's size and how much of it is rotated."""
    for turn, (size, rotated) in enumerate(shapes):
        for neox, base in ((True, 500000.0), (False, 10000.0)):
            layer = bed.layers.rotary(size, rotated, neox, base, MOST_POSITIONS)
            for tokens in bed.token_counts(turn, len(shapes)):
                positions = bed.whole_numbers(MOST_POSITIONS, tokens) >> bed.whole_numbers(2, tokens) * 10
                positions[:1] = MOST_POSITIONS - 1
                by_head = [(heads, size) if bed.layout == "3d" else (heads * size,) for heads in (28, 4)]
                rows, given = zip(*(bed.rows(tokens, *shape) for shape in by_head), strict=True)
                what = f"head size {size}, {rotated} rotated in {'halves' if neox else 'pairs'}"
                formula = partial(_rotated, rows, positions, size, rotated, neox, base)
                yield bed.sample(what, layer, [positions.to(bed.layers.device), *given], formula)


def _product(rows: Any, weight: Any, bias: Any, kept: Rounding) -> list[Any]:
    return [kept(kept(rows @ weight.T) + bias)]


def linears(bed: Bed) -> Iterator[Sample]:
    names: tuple[LinearName, ...] = ("ColumnParallelLinear", "RowParallelLinear", "ReplicatedLinear")
    for turn, (inputs, outputs) in enumerate(PRODUCTS):
        weights = {"weight": bed.values(outputs, inputs, size=inputs**-0.5)}
        weights |= {"bias": bed.values(outputs)} if turn % 2 else {}
        layer, wide = (
            bed.layers.linear(names[turn % 3], weights),
            {name: each.double() for name, each in weights.items()},
        )
        for tokens in bed.token_counts(turn, len(PRODUCTS)):
            rows, given = bed.rows(tokens, *((2, inputs) if bed.layout == "3d" else (inputs,)))
            formula = partial(_product, rows, wide["weight"], wide.get("bias", 0))
            yield bed.sample(f"{inputs} by {outputs}", layer, [given], formula)


def _quantized_product(rows: Any, weight: Any, code: Any, largest: int, kept: Rounding) -> list[Any]:
    """A device may round the inputs as the scheme says, or keep them, so that rounding is noise."""
    if kept(torch.tensor(math.pi, dtype=torch.float64)) != math.pi:
        scales = rows.abs().amax(1, keepdim=True) / largest
        rows = ((rows / scales).to(code).double() if code.is_floating_point else (rows / scales).round()) * scales
    return [kept(rows @ weight.T)]


def quantized_linears(scheme: str, code: Any, largest: int, bed: Bed) -> Iterator[Sample]:
    for turn, (inputs, outputs) in enumerate(PRODUCTS[:3]):
        codes = bed.values(outputs, inputs, size=largest / 2).float().clamp(-largest, largest).round().to(code)
        scales = (2 ** bed.values(outputs, 1) / largest / inputs**0.5).bfloat16()
        layer = bed.layers.linear("ColumnParallelLinear", {"weight": codes, "weight_scale": scales}, SCHEMES[scheme])
        weight = codes.double() * scales.double()
        for tokens in bed.token_counts(turn, 3):
            rows, given = bed.rows(tokens, inputs)
            formula = partial(_quantized_product, rows, weight, code, largest)
            yield bed.sample(f"{inputs} by {outputs} in {scheme}", layer, [given], formula)


def _adapted(rows: Any, weight: Any, factors: Sequence[tuple[Any, Any]], adapters: Any, kept: Rounding) -> list[Any]:
    updates = (
        kept(kept(rows @ a.double().T) @ b.double().T) * (adapters == id)[:, None]
        for id, (a, b) in enumerate(factors, 1)
    )
    return [kept(kept(rows @ weight.T) + sum(updates))]


def adapters(bed: Bed) -> Iterator[Sample]:
    for turn, (rank, (inputs, outputs)) in enumerate(zip((8, 64, 16), PRODUCTS, strict=False)):
        weight = bed.values(outputs, inputs, size=inputs**-0.5)
        factors = [
            (bed.values(rank, inputs, size=inputs**-0.5), bed.values(outputs, rank, size=rank**-0.5)) for _ in range(3)
        ]
        layer = bed.layers.adapted(weight, factors, max(TOKENS))
        for tokens in bed.token_counts(turn, 3):
            ids, (rows, given) = bed.whole_numbers(4, tokens).repeat_interleave(3)[:tokens], bed.rows(tokens, inputs)
            bed.layers.assign(ids.tolist())
            formula = partial(_adapted, rows, weight.double(), factors, ids)
            yield bed.sample(f"{inputs} by {outputs} at rank {rank}", layer, [given], formula)


def _routed(scores: Any, bias: Any, settings: dict[str, Any]) -> Any:
    """Each token's share for each expert."""
    shares = scores.sigmoid() if settings.get("scoring_func") == "sigmoid" else scores.softmax(1)
    ranked = shares if bias is None else shares + bias
    if settings.get("use_grouped_topk"):
        groups = ranked.unflatten(1, (settings["num_expert_group"], -1))
        best = groups.topk(1 if bias is None else 2).values.sum(2).topk(settings["topk_group"]).indices
        ranked = groups.masked_fill(
            groups.new_ones(groups.shape[:2]).scatter(1, best, 0).bool()[..., None], -9
        ).flatten(1)
    shares = shares * torch.zeros_like(shares).scatter(1, ranked.topk(settings["top_k"]).indices, 1)
    return shares / shares.sum(1, keepdim=True) if settings["renormalize"] else shares


def _mixed(rows: Any, shares: Any, weights: dict[str, Any], kept: Rounding) -> list[Any]:
    mixed = torch.zeros_like(rows)
    for expert in shares.any(0).nonzero()[:, 0]:
        own = shares[:, expert] > 0
        [inner] = _gated(functional.silu, kept(rows[own] @ weights["w13_weight"][expert].double().T), kept)
        output = kept(inner @ weights["w2_weight"][expert].double().T)
        mixed[own] = kept(mixed[own] + kept(output * kept(shares[own, expert, None])))
    return [mixed]


_GROUPED = {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 4}
# Experts, width, inner width, and the routing.
MIXTURES: tuple[tuple[int, int, int, dict[str, Any]], ...] = (
    (256, 256, 128, {"top_k": 8, "renormalize": True, "scoring_func": "sigmoid", **_GROUPED}),
    (160, 256, 128, {"top_k": 6, "renormalize": False, **_GROUPED}),
    (128, 512, 128, {"top_k": 8, "renormalize": True}),
    (60, 256, 384, {"top_k": 4, "renormalize": False}),
    (8, 2048, 768, {"top_k": 2, "renormalize": True}),
)


def experts(bed: Bed) -> Iterator[Sample]:
    for turn, (count, width, inner, settings) in enumerate(MIXTURES):
        weights = {
            "w13_weight": bed.values(count, 2 * inner, width, size=width**-0.5),
            "w2_weight": bed.values(count, width, inner, size=inner**-0.5),
        }
        bias = bed.values(count, size=0.1).double() if settings.get("scoring_func") else None
        layer = bed.layers.experts(weights, bias, **settings)
        for tokens in bed.token_counts(turn, len(MIXTURES)):
            (rows, given), scores = bed.rows(tokens, width), _clear_scores(bed, tokens, count, bias, settings)
            formula = partial(_mixed, rows, _routed(scores.double(), bias, settings), weights)
            yield bed.sample(f"{count} experts, {settings}", layer, [given, scores.to(bed.layers.device)], formula)


def _clear_scores(bed: Bed, tokens: int, count: int, bias: Any, settings: dict[str, Any]) -> Any:
    """Router scores whose choice of experts no rounding can turn."""
    found = bed.values(0, count)
    while len(found) < tokens:
        scores = bed.values(2048, count)
        shaken = (_routed(scores.double() + bed.values(2048, count, size=0.03), bias, settings) > 0 for _ in range(24))
        chosen = _routed(scores.double(), bias, settings) > 0
        found = torch.cat([found, scores[torch.stack([(each == chosen).all(1) for each in shaken]).all(0)]])
    return found[:tokens]


def _logits(rows: Any, weight: Any, cap: float | None, kept: Rounding) -> list[Any]:
    logits = kept(rows @ weight.T)
    return [kept(kept(kept(logits / cap).tanh()) * cap) if cap else logits]


def vocabularies(bed: Bed) -> Iterator[Sample]:
    for size, cap in zip(VOCABULARIES, (None, 30.0), strict=True):
        weight = bed.values(size, 128)
        (processor, head), table, wide = (
            bed.layers.logits(weight, soft_cap=cap),
            bed.layers.embedding(weight),
            weight.double(),
        )
        for tokens in (0,) if bed.layout == "empty" else (1, 9, 33):
            rows, given = bed.rows(tokens, 128)
            yield bed.sample(f"{size} words", processor, [head, given], partial(_logits, rows, wide, cap))
            ids = size - 1 - bed.whole_numbers(size, tokens) * torch.arange(tokens).clamp(max=1)
            yield bed.sample(f"{size} words", table, [ids.to(bed.layers.device)], partial(_looked_up, wide, ids))


def _looked_up(table: Any, ids: Any, kept: Rounding) -> list[Any]:
    return [table[ids]]


OPERATORS: dict[str, Callable[[Bed], Iterator[Sample]]] = {
    "norm": norms,
    "activation": activations,
    "rotary": partial(rotaries, [*((size, size) for size in HEAD_SIZES), (128, 64), (256, 64)]),
    "odd-rotary": partial(rotaries, [(80, 32), (80, 20), (72, 72), (112, 112), (120, 120)]),
    "linear": linears,
    "int8-linear": partial(quantized_linears, "w8a8-dynamic", torch.int8, 127),
    "fp8-linear": partial(quantized_linears, "fp8-channel", torch.float8_e4m3fn, 448),
    "lora": adapters,
    "experts": experts,
    "vocabulary": vocabularies,
}


def sampled(worker: Any, name: str, seed: int, keep: Keep | None) -> list[Sampled]:
    """A name is one of OPERATORS, with a layout after a plus if it has one."""
    from vllm_conformance.internals.layers import LayerShop

    operator, _, layout = name.partition("+")
    layers = LayerShop(worker, next(ranks.model_of(worker).parameters()).device)
    with layers.serving():
        return measured(OPERATORS[operator](Bed(layers, seed, layout, keep)), layers.dtype, keep)
