"""Builds vLLM's pluggable layers as a model does, so that the platform's own version of each is the one that runs.

An export carries this file, so it imports nothing of the suite.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import torch
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation, fused_moe, layernorm, linear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase

Layer = Any
NormName = Literal["RMSNorm", "GemmaRMSNorm"]
ActivationName = Literal["SiluAndMul", "GeluAndMul", "SwigluOAIAndMul", "NewGELU", "QuickGELU", "ReLUSquaredActivation"]
LinearName = Literal["ColumnParallelLinear", "RowParallelLinear", "ReplicatedLinear"]
_numbers = itertools.count()


Builder = TypeVar("Builder", bound=Callable[..., Any])


def _noted(build: Builder) -> Builder:
    """The layer remembers how it was built."""

    @functools.wraps(build)
    def noting(shop: LayerShop, *args: Any, **kwargs: Any) -> Any:
        built = build(shop, *args, **kwargs)
        for part, layer in enumerate(built if isinstance(built, tuple) else [built]):
            vars(layer)["_built_by"] = {"method": build.__name__, "args": args, "kwargs": kwargs, "part": part}
        return built

    return cast(Builder, noting)


class LayerShop:
    """Weights are given on the host. Use it inside `serving`."""

    def __init__(self, worker: WorkerBase, device: Any) -> None:
        self._config = worker.vllm_config
        self.device = device
        self.dtype = self._config.model_config.dtype
        self._adapters: Sequence[int] | None = None

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        registered = self._config.compilation_config.static_forward_context
        theirs = set(registered)
        try:
            with set_current_vllm_config(self._config), torch.inference_mode():
                yield
        finally:
            for name in registered.keys() - theirs:
                del registered[name]

    def call(self, layer: Layer, *inputs: Any, tokens: int) -> Any:
        with set_forward_context(None, self._config, num_tokens=tokens):
            return layer(*inputs)

    def described(self, layer: Layer, inputs: Sequence[Any]) -> dict[str, Any]:
        """A call as tensors and plain values, from which `call_again` can make it."""
        given = [getattr(each, "_built_by", each) for each in inputs]
        return {"layer": layer._built_by, "inputs": given, "adapters": self._adapters}

    def call_again(self, call: Mapping[str, Any]) -> Any:
        def built(how: Mapping[str, Any]) -> Layer:
            made = getattr(self, how["method"])(*how["args"], **how["kwargs"])
            return made[how["part"]] if isinstance(made, tuple) else made

        def on_device(rows: Any) -> Any:
            return torch.empty_strided(rows.shape, rows.stride(), dtype=rows.dtype, device=self.device).copy_(rows)

        layer = built(call["layer"])
        if call["adapters"] is not None:
            self.assign(call["adapters"])
        inputs = (on_device(each) if torch.is_tensor(each) else built(each) for each in call["inputs"])
        return self.call(layer, *inputs, tokens=call["tokens"])

    def _built(self, build: Callable[[], Layer], weights: Mapping[str, Any] = {}) -> Layer:
        with set_default_torch_dtype(self.dtype), torch.device(self.device):
            layer = build()
        for name, parameter in layer.named_parameters():
            if (given := weights.get(name.rpartition(".")[2])) is not None:
                # A device may pad its copy.
                parameter.data.zero_()[tuple(map(slice, given.shape))] = given.to(self.device)
        process_weights_after_loading(layer, self._config.model_config, self.device)
        return layer

    @_noted
    def norm(self, name: NormName, weight: Any, epsilon: float) -> Layer:
        return self._built(lambda: getattr(layernorm, name)(len(weight), eps=epsilon), {"weight": weight})

    @_noted
    def activation(self, name: ActivationName, **settings: Any) -> Layer:
        return self._built(lambda: getattr(activation, name)(**settings))

    @_noted
    def rotary(self, head_size: int, rotated: int, neox: bool, base: float, positions: int) -> Layer:
        settings = {"rope_type": "default", "rope_theta": base, "partial_rotary_factor": rotated / head_size}
        return self._built(lambda: get_rope(head_size, positions, is_neox_style=neox, rope_parameters=settings))

    @_noted
    def linear(self, name: LinearName, weights: Mapping[str, Any], scheme: Mapping[str, Any] | None = None) -> Layer:
        outputs, inputs = weights["weight"].shape
        quantized = scheme and get_quantization_config(scheme["quant_method"]).from_config(dict(scheme))
        settings = {"bias": "bias" in weights, "quant_config": quantized, "prefix": "model.layers.0.mlp.up_proj"}
        return self._built(lambda: getattr(linear, name)(inputs, outputs, **settings), weights)

    @_noted
    def experts(self, weights: Mapping[str, Any], bias: Any, **settings: Any) -> Layer:
        count, width, inner = weights["w2_weight"].shape
        build = fused_moe.FusedMoEFactory if hasattr(fused_moe, "FusedMoEFactory") else fused_moe.FusedMoE
        settings |= {"prefix": f"model.layers.{next(_numbers)}.mlp.experts"}
        settings |= {} if bias is None else {"e_score_correction_bias": bias.float().to(self.device)}
        return self._built(
            lambda: build(num_experts=count, hidden_size=width, intermediate_size=inner, **settings), weights
        )

    @_noted
    def embedding(self, weight: Any) -> Layer:
        return self._built(lambda: VocabParallelEmbedding(*weight.shape), {"weight": weight})

    @_noted
    def logits(self, weight: Any, **settings: Any) -> tuple[Layer, Layer]:
        head = self._built(lambda: ParallelLMHead(*weight.shape), {"weight": weight})
        return self._built(lambda: LogitsProcessor(len(weight), **settings)), head

    @_noted
    def adapted(self, weight: Any, factors: Sequence[tuple[Any, Any]], most_tokens: int) -> Layer:
        from vllm.lora.layers import ColumnParallelLinearWithLoRA
        from vllm.lora.punica_wrapper import get_punica_wrapper

        slots = len(factors) + 1
        config = LoRAConfig(max_loras=slots, max_lora_rank=len(factors[0][0]), lora_dtype=self.dtype)
        punica = get_punica_wrapper(most_tokens, max_batches=most_tokens, device=self.device, lora_config=config)
        theirs, self._config.lora_config = self._config.lora_config, config
        try:
            layer = ColumnParallelLinearWithLoRA(self.linear("ColumnParallelLinear", {"weight": weight}))
            layer.create_lora_weights(slots, config)
        finally:
            self._config.lora_config = theirs
        layer.set_mapping(punica)
        for slot, (a, b) in enumerate(factors):
            layer.set_lora(slot, a.to(self.device), b.to(self.device))
        self._lora = punica, config
        return layer

    def assign(self, adapters: Sequence[int]) -> None:
        """Say which adapter each row has in the next call of the last adapted layer. 0 stands for none."""
        from vllm.lora.layers import LoRAMapping

        (punica, config), self._adapters = self._lora, adapters
        mapping = LoRAMapping(tuple(adapters), tuple(adapters), is_prefill=True)
        punica.update_metadata(mapping, [*range(1, config.max_loras), None], config.max_loras, 512)
        self._give_mask(punica, adapters, config)

    def _give_mask(self, punica: Any, adapters: Sequence[int], config: LoRAConfig) -> None:
        """vllm-gaudi ignores the mapping. Its runner marks each row's columns among all the adapters' ranks instead."""
        if holder := getattr(inspect.getmodule(punica), "LoraMask", None):
            owners = torch.arange(1, config.max_loras + 1).repeat_interleave(config.max_lora_rank)
            holder.setLoraMask((torch.tensor(adapters)[:, None] == owners).to(self.device, self.dtype))
