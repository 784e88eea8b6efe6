"""Writes tiny checkpoints and adapters, and locates real checkpoints."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from safetensors.torch import save_file

from vllm_conformance.core.digests import json_digest
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.paths import cache_root
from vllm_conformance.core.traits import Trait
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.models.child import configs, shrinking, tasks, tokenizing, weights
from vllm_conformance.models.recipes import FAR_FROM, Recipe

ADAPTER_RANK = 8
# Not 1, so that an engine that drops the scaling shows.
ADAPTER_SCALING = 2
# The fp32 model, its 16-bit copy and room to work, against weights stored in 16 bits.
MEMORY_PER_STORED_BYTE = 4
HUB_FILES = ("*.json", "*.safetensors", "*.model", "*.txt", "*.jinja", "*.tiktoken", "*.py")


def write_tiny(recipe: Recipe, seed: int, length: int = 0, reads_text: bool = False, vocabulary: int = 0) -> Path:
    config = configs.build_config(recipe)
    if recipe.shrink or "vocab_size" not in recipe.config:
        config.get_text_config().vocab_size = max(config.get_text_config().vocab_size, vocabulary)
    configs.lengthen(config, length)
    far = length > FAR_FROM
    makers = [Path(module.__file__ or "").read_text() for module in (configs, shrinking, tasks, tokenizing, weights)]
    inputs = [
        config.to_json_string(use_diff=False),
        [seed, far, reads_text],
        transformers.__version__,
        Path(__file__).read_text(),
        makers,
    ]
    folder = cache_root() / "checkpoints" / f"{recipe.model_type}-{json_digest(inputs)}"
    if not folder.exists():
        model = build(config, seed, far)
        with _publishing(folder) as staging:
            save(model, staging)
            if reads_text:
                identity = f"{recipe.model_type}-{json_digest([recipe.config, seed])[:8]}"
                tokenizing.text_tokenizer(config.get_text_config().vocab_size, identity).save_pretrained(staging)
    return folder


def model_class(config: Any) -> Any:
    return getattr(transformers, tasks.task_for(config).auto_class)


def build(config: Any, seed: int, far: bool = False) -> Any:
    torch.manual_seed(seed)
    try:
        model = model_class(config).from_config(config, dtype=torch.float32)
    except Exception as error:
        raise UsageError(f"Transformers cannot build the {config.model_type} recipe: {error}") from error
    weights.randomise(model, seed, far)
    return model


@contextlib.contextmanager
def _publishing(folder: Path) -> Iterator[Path]:
    """The folder appears whole or not at all, even when several workers write it at once."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staging = Path(scratch, "checkpoint")
        yield staging
        if not folder.exists():
            with contextlib.suppress(OSError):
                staging.rename(folder)


def save(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    tokenizing.word_tokenizer(model.config.get_text_config().vocab_size).save_pretrained(folder)
    tasks.task_for(model.config).save_processor(model.config, folder)


def locate(selector: str) -> Path:
    if Path(selector).is_dir():
        return Path(selector)
    import huggingface_hub
    from huggingface_hub import errors

    listed = {}
    with contextlib.suppress(Exception):  # Offline, the files may still be in the cache.
        files = huggingface_hub.model_info(selector, files_metadata=True).siblings
        listed = {file.rfilename: file.size or 0 for file in files}
    require_memory(selector, listed)  # Before a download that could take hours.
    try:
        return Path(huggingface_hub.snapshot_download(selector, allow_patterns=list(HUB_FILES)))
    except errors.GatedRepoError as error:
        raise UsageError(f"model {selector} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"model {selector} is not a folder here, and the hub did not give it: {cause}") from error


def file_sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}


def require_memory(selector: str, sizes: Mapping[str, int]) -> None:
    # A checkpoint may hold its weights in several formats, of which one is loaded.
    stored = max(
        sum(size for name, size in sizes.items() if name.startswith(stem) and name.endswith(suffix))
        for stem, suffix in (("model", ".safetensors"), ("pytorch_model", ".bin"))
    )
    needed = stored * MEMORY_PER_STORED_BYTE / 2**30
    present = psutil.virtual_memory().total / 2**30
    if needed > present:
        raise UsageError(
            f"model {selector} is too large for the host reference: it needs about {needed:.0f} GiB "
            f"of memory and the host has {present:.0f}. "
            "Give --model its config.json to test a tiny model of the same design."
        )


def refuse_remote_code(selector: str, error: Exception) -> None:
    if "trust_remote_code" in str(error):
        raise UsageError(f"model {selector} runs code of its own; --trust-remote-code allows that") from error


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        refuse_remote_code(str(folder), error)
        raise UsageError(f"model {folder}: Transformers cannot read its configuration: {error}") from error


def describe(folder: Path, whole: Any) -> Checkpoint:
    config = whole.get_text_config()
    layer_types = tuple(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ())
    heads = getattr(config, "num_attention_heads", None)
    latent = getattr(config, "kv_lora_rank", None)
    traits: dict[Trait, object] = {
        "encoder-decoder": whole.is_encoder_decoder,
        "moe": any(getattr(config, name, 0) for name in shrinking.EXPERT_COUNTS),
        "mla": latent,
        "recurrent": any("mamba" in kind or "linear" in kind for kind in layer_types) or not heads,
        "gated-delta": getattr(config, "linear_num_value_heads", None),
        "alibi": _has_alibi(config),
    }
    stops = [getattr(config, "eos_token_id", None)]
    with contextlib.suppress(OSError):
        stops.append(transformers.GenerationConfig.from_pretrained(folder).eos_token_id)
    eos = {token for stop in stops if stop is not None for token in (stop if isinstance(stop, list) else [stop])}
    rope = getattr(config, "rope_parameters", None) or {}
    head_size = None if latent or not heads else config.to_dict().get("head_dim") or config.hidden_size // heads
    kv_heads = config.to_dict().get("num_key_value_heads") or heads or 0
    cached = latent + config.qk_rope_head_dim if latent else 2 * kv_heads * head_size if head_size else 0
    return Checkpoint(
        path=str(folder),
        vocabulary=config.vocab_size,
        eos=tuple(sorted(eos)),
        max_length=next(filter(None, (getattr(config, name, None) for name in configs.LENGTH_NAMES)), None),
        head_size=head_size,
        window=getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None),
        layer_types=layer_types,
        traits=frozenset(trait for trait, holds in traits.items() if holds),
        task=tasks.task_for(whole).name,
        rope_switch=rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None,
        heads=heads or 0,
        model_type=whole.model_type,
        state_chunk=getattr(config, "mamba_chunk_size", None) or getattr(config, "chunk_size", None) or 1,
        cache_values_per_token=cached * getattr(config, "num_hidden_layers", 0),
    )


def _has_alibi(config: Any) -> bool:
    switches = (getattr(owner, "alibi", False) for owner in (config, getattr(config, "attn_config", None)))
    return config.model_type == "bloom" or any(switches) or getattr(config, "position_embedding_type", "") == "alibi"


def write_adapter(model: Any, seed: int, folder: Path) -> None:
    """In the layout that PEFT saves."""
    factors = weights.adapter_factors(model, seed, ADAPTER_RANK)
    tensors = {
        f"base_model.model.{name}.lora_{part}.weight": tensor
        for name, pair in factors.items()
        for part, tensor in zip("AB", pair, strict=True)
    }
    config = {
        "peft_type": "LORA",
        "r": ADAPTER_RANK,
        "lora_alpha": ADAPTER_RANK * ADAPTER_SCALING,
        "target_modules": sorted({name.rpartition(".")[2] for name in factors}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    # Replaced, not rewritten: an engine may still have the old file mapped.
    save_file(tensors, folder / "next")
    (folder / "next").replace(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
