"""Writes tiny checkpoints and adapters, and locates real checkpoints."""

from __future__ import annotations

import contextlib
import copy
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from safetensors.torch import load_file, save_file

from vllm_conformance.core import seals
from vllm_conformance.core.digests import files_digest, json_digest
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.paths import cache_root
from vllm_conformance.models import schemes
from vllm_conformance.models.child import (
    configs,
    internlm2,
    quantizing,
    sentence_transformers,
    tasks,
    tokenizing,
    vision,
    weights,
)
from vllm_conformance.models.recipes import FAR_FROM, Recipe

WEIGHTS = "model.safetensors"
TOWER = "vision_tower.vision_model."
ADAPTER_RANK = 8
# Not 1, so that an engine that drops the scaling shows.
ADAPTER_SCALING = 2
# The fp32 model, its 16-bit copy and room to work, against weights stored in 16 bits.
MEMORY_PER_STORED_BYTE = 4
# Transformers loads any tokenizer of these as byte-level BPE, whatever its files say.
ALWAYS_BYTE_LEVEL = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp")
HUB_FILES = ("*.json", "*.safetensors", "*.model", "*.txt", "*.jinja", "*.tiktoken", "*.py")


def write_tiny(
    recipe: Recipe, seed: int, length: int = 0, reads_text: bool = False, vocabulary: int = 0, predictable: bool = False
) -> Path:
    config = configs.build_config(recipe)
    if recipe.shrink or "vocab_size" not in recipe.config:
        config.get_text_config().vocab_size = max(config.get_text_config().vocab_size, vocabulary)
    configs.lengthen(config, length)
    if recipe.has_processor:
        vision.number_tokens(config)
    far = length > FAR_FROM
    makers = files_digest([*Path(__file__).parent.glob("*.py"), Path(schemes.__file__)])
    stored = [recipe.model_type, recipe.quantization, recipe.pooling, recipe.routes_by_context, recipe.own_head]
    asked = [seed, far, reads_text, predictable, recipe.architecture]
    inputs = [config.to_json_string(use_diff=False), asked, stored, transformers.__version__, makers]
    folder = cache_root() / "checkpoints" / f"{recipe.model_type}-{json_digest(inputs)}"
    if folder.exists() and seals.damaged(folder):
        _withdraw(folder)
    if not (folder.exists() or recipe.has_reference):
        with _publishing(folder) as staging:
            tokenizing.word_tokenizer(config.get_text_config().vocab_size).save_pretrained(staging)
            stated = json.loads(json.dumps(config, default=vars)) | {"architectures": [recipe.architecture]}
            (staging / "config.json").write_text(json.dumps(stated, indent=2))
    if not folder.exists():
        model = build(config, seed, far, recipe, predictable)
        with _publishing(folder) as staging:
            model.save_pretrained(staging)
            identity = f"{recipe.model_type}-{json_digest([recipe.config, seed])[:8]}"
            _save_tokenizer(config, recipe.has_processor, identity, reads_text, staging)
            tasks.task_for(config).save_processor(config, staging)
            if recipe.pooling in sentence_transformers.MODES:
                sentence_transformers.write_pooling(staging, recipe.pooling, config.hidden_size)
            as_published = recipe.quantization or recipe.own_head or recipe.architecture
            if as_published or recipe.model_type in (internlm2.MODEL_TYPE, "llava"):
                _store_as_published(recipe, config, seed, staging)
    return folder


def build(config: Any, seed: int, far: bool = False, recipe: Recipe | None = None, predictable: bool = False) -> Any:
    task = tasks.task_for(config, recipe.kinds, recipe.pooling) if recipe else tasks.task_for(config)
    torch.manual_seed(seed)
    try:
        construct = partial(getattr(transformers, task.auto_class).from_config, dtype=torch.float32)
        if recipe and recipe.architecture:
            with torch.device("meta"):
                weights.require_tiny(construct(copy.deepcopy(config)))
        model = construct(config)
    except Exception as error:
        raise UsageError(f"Transformers cannot build the {config.model_type} recipe: {error}") from error
    weights.randomise(model, seed, far, bool(recipe and recipe.routes_by_context), predictable)
    return model


def _save_tokenizer(config: Any, sees: bool, identity: str, reads_text: bool, folder: Path) -> None:
    size = config.get_text_config().vocab_size
    if sees:
        tokenizer = tokenizing.text_tokenizer(
            size - len(vision.design_of(config).tokens), identity, config.model_type == "llava"
        )
        vision.processor_for(config, tokenizer).save_pretrained(folder)
    else:
        in_bytes = reads_text or config.model_type in ALWAYS_BYTE_LEVEL
        tokenizer = tokenizing.text_tokenizer(size, identity) if in_bytes else tokenizing.word_tokenizer(size)
        tokenizer.save_pretrained(folder)


def _store_as_published(recipe: Recipe, config: Any, seed: int, folder: Path) -> None:
    """The forms that real checkpoints take, and that Transformers does not save."""
    tensors, stated = load_file(folder / WEIGHTS), json.loads((folder / "config.json").read_text())
    if recipe.architecture:
        stated["architectures"] = [recipe.architecture]
        # Transformers saves some language models one level deeper than they are published.
        tensors = {
            name.replace("language_model.model.model.", "language_model.model."): each for name, each in tensors.items()
        }
    if recipe.model_type == "qwen3_vl_moe":
        tensors = {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}
    if recipe.own_head:
        stated["tie_word_embeddings"] = True
    if recipe.model_type == internlm2.MODEL_TYPE:
        tensors, stated["architectures"] = internlm2.from_llama(tensors, config), [internlm2.ARCHITECTURE]
    if recipe.model_type == "llava":
        tensors = {re.sub(r"^vision_tower\.(?!vision_model)", TOWER, name): each for name, each in tensors.items()}
    if recipe.quantization:
        scheme = schemes.SCHEMES[recipe.quantization]
        if scheme["quant_method"] == "fp8":
            # This format has no patterns, and an engine may take a router that is not listed for quantised.
            scheme = scheme | {"modules_to_not_convert": schemes.left_unquantized(tensors)}
        stated |= {"quantization_config": scheme, "dtype": "bfloat16"}
        tensors = quantizing.quantized(tensors, scheme, seed)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(stated, indent=2))


@contextlib.contextmanager
def _publishing(folder: Path) -> Iterator[Path]:
    """The folder appears whole or not at all, even when several workers write it at once."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staging = Path(scratch, "checkpoint")
        yield staging
        seals.seal(staging)
        if not folder.exists():
            with contextlib.suppress(OSError):
                staging.rename(folder)


def _withdraw(folder: Path) -> None:
    """In one step, so that no other worker finds half of it."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, contextlib.suppress(FileNotFoundError):
        folder.rename(Path(scratch, "damaged"))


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
        stated = transformers.PreTrainedConfig.get_config_dict(folder)[0]
        if stated.get("model_type") == internlm2.MODEL_TYPE:
            del stated["model_type"]
            return transformers.LlamaConfig(**stated | {"auto_map": {}, "attention_bias": stated.get("bias", False)})
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        refuse_remote_code(str(folder), error)
        raise UsageError(f"model {folder}: Transformers cannot read its configuration: {error}") from error


def write_adapter(model: Any, seed: int, folder: Path, with_head: bool = False, prefix: str = "") -> None:
    """In the layout that PEFT saves."""
    factors = weights.adapter_factors(model, seed, ADAPTER_RANK, with_head)
    tensors = {
        f"base_model.model.{prefix}{name}.lora_{part}.weight": tensor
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
