"""Loads a checkpoint in float32, in whatever form it is stored."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.checkpoint import DEQUANTIZED, Checkpoint
from vllm_conformance.models.child import checkpoints, internlm2
from vllm_conformance.models.child.tasks import TASKS
from vllm_conformance.reference.child import dequantizing
from vllm_conformance.reference.child.activations import InputRounding, input_roundings

PLAIN = {
    "dtype": torch.float32,
    # The only one that has every mechanism, soft caps among them.
    "attn_implementation": "eager",
    "experts_implementation": "eager",
    "use_kernels": False,
}
# Transformers pads each sequence to 64 tokens, and most of the suite's are far shorter.
DELTA_RULE_CHUNK = 16


def load(
    selector: str, checkpoint: Checkpoint, config: Any, trust_remote_code: bool
) -> tuple[Any, dict[object, InputRounding]]:
    """The model, and how its quantised layers round their inputs."""
    auto_class = getattr(transformers, TASKS[checkpoint.task].auto_class)
    folder, scheme = Path(checkpoint.path), vars(config).pop("quantization_config", None)
    if checkpoint.has_dequantized:
        folder, scheme = folder / DEQUANTIZED, None
    checkpoints.require_memory(selector, checkpoints.file_sizes(folder))
    is_internlm2 = internlm2.ARCHITECTURE in (config.architectures or ())
    if scheme:
        dequantizing.require_followed(scheme)
    try:
        if not (scheme or is_internlm2):
            return auto_class.from_pretrained(folder, config=config, trust_remote_code=trust_remote_code, **PLAIN), {}
        stored = {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
        tensors = dequantizing.dequantized(stored, scheme) if scheme else stored
        tensors = internlm2.to_llama(tensors, config) if is_internlm2 else tensors
        model, found = auto_class._model_mapping[type(config)].from_pretrained(
            None, config=config, state_dict=tensors, output_loading_info=True, **PLAIN
        )
        if found["missing_keys"]:
            raise ValueError(f"its safetensors files hold no {min(found['missing_keys'])}")
        return model, input_roundings(scheme, dequantizing.quantized_modules(stored)) if scheme else {}
    except Exception as error:
        checkpoints.refuse_remote_code(selector, error)
        raise UsageError(f"model {selector}: the host reference cannot load it: {error}") from error


def shorten_delta_rule_chunks(model: Any) -> None:
    """The rule is computed in fp32 in every dtype, and its chunks only regroup the sums."""
    source: Any = sys.modules[type(model).__module__]
    if rule := getattr(source, "torch_chunk_gated_delta_rule", None):
        source.torch_chunk_gated_delta_rule = partial(rule, chunk_size=DELTA_RULE_CHUNK)
