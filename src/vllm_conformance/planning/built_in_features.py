"""The engine options that the suite's own checks turn on. Checks know this module as `features`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from vllm_conformance.core.facts import CacheGroups, EngineFacts
from vllm_conformance.core.traffic import Run
from vllm_conformance.planning.deployments import TWO_RANKS as TWO_RANKS
from vllm_conformance.planning.features import PLAIN as PLAIN
from vllm_conformance.planning.features import Arguments, Feature, PlainEngine, Setup
from vllm_conformance.reference.protocol import DraftingMethod, RoundKeysAndValues

DRAFTED_TOKENS = 3
SHORTEST_EDGE = 128

ONE_SEQUENCE = Feature(
    "one-sequence",
    {"max_num_seqs": 1},
    took_effect=lambda facts: facts.max_sequences == 1,
    shows_in=lambda runs: all(step.decoding <= 1 for run in runs for step in run.steps),
)


def _stores_one_byte(facts: EngineFacts) -> bool:
    measured = facts.kv_cache_bytes_per_value
    return measured == 1 if measured else "fp8" in facts.kv_cache_dtype


FP8_KV_CACHE = Feature(
    "fp8-kv-cache",
    {"kv_cache_dtype": "fp8"},
    took_effect=_stores_one_byte,
    needs=("fp8-kv-cache",),
    reference=RoundKeysAndValues("e4m3"),
)


def block_edge(facts: EngineFacts) -> int:
    """A length at which a request needs a new block."""
    return facts.block_size * -(-SHORTEST_EDGE // facts.block_size)


def _groups(facts: EngineFacts) -> CacheGroups:
    return facts.cache_groups or CacheGroups((facts.block_size,))


def _small_cache(facts: EngineFacts, length: int, blocks: int) -> Arguments:
    return {"max_model_len": length, "num_gpu_blocks_override": max(blocks, _groups(facts).needed_for(length))}


def _few_blocks(plain: PlainEngine) -> Arguments:
    """Room for eight prompts that end at a block's edge, but not for what they grow into."""
    facts, edge = plain.facts, block_edge(plain.facts)
    return _small_cache(facts, min(2 * edge, facts.max_length), 8 * _groups(facts).held_by(edge) + 1)


FEW_BLOCKS = Feature(
    "few-blocks",
    _few_blocks,
    took_effect=lambda facts: 0 < (facts.kv_cache_blocks or 0) <= facts.asked["num_gpu_blocks_override"],
    needs=("preemption",),
)


def _slots(count: int) -> dict[str, int]:
    return {"enable_lora": True, "max_lora_rank": 8, "max_loras": count, "max_cpu_loras": count + 1}


def _lora(name: str, slots: int) -> Feature:
    return Feature(name, _slots(slots), took_effect=lambda facts: facts.lora_slots == slots, needs=("lora",))


LORA = _lora("lora", 3)
ONE_LORA = _lora("one-lora", 1)
# Where a release has this switch, the output layer takes no adapter without it, and gives no prompt logprobs with it.
ADAPTS_HEAD = "enable_lora_embedding_modules"
LORA_ON_HEAD = replace(
    LORA,
    name="lora-on-head",
    engine_args=lambda plain: _slots(3) | ({ADAPTS_HEAD: True} if plain.takes(ADAPTS_HEAD) else {}),
)


def _drafted(runs: Sequence[Run]) -> bool:
    return any(run.counters.get("vllm:spec_decode_num_draft_tokens") for run in runs)


def _draft_model(plain: PlainEngine) -> Arguments:
    model = plain.reference.draft_model()
    return {"speculative_config": {"method": "draft_model", "model": model, "num_speculative_tokens": DRAFTED_TOKENS}}


NGRAM = Feature(
    "ngram",
    {
        "speculative_config": {
            "method": "ngram",
            "num_speculative_tokens": DRAFTED_TOKENS,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": 3,
        }
    },
    # A backend may run it under a name of its own, such as ngram_gpu.
    took_effect=lambda facts: "ngram" in (facts.speculation_method or ""),
    needs=("ngram-speculation",),
    shows_in=_drafted,
)

DRAFT_MODEL = Feature(
    "draft",
    _draft_model,
    took_effect=lambda facts: facts.speculation_method == "draft_model",
    needs=("draft-model",),
    shows_in=_drafted,
)


def _drafting_head(method: DraftingMethod) -> Feature:
    def arguments(plain: PlainEngine) -> Arguments:
        folder = plain.reference.drafting_head(method)
        config = {"method": method, "num_speculative_tokens": DRAFTED_TOKENS}
        # An MTP layer is part of the model's own checkpoint.
        own = {"model": folder}
        return {"speculative_config": config, **own} if method == "mtp" else {"speculative_config": config | own}

    return Feature(
        method,
        arguments,
        took_effect=lambda facts: (facts.speculation_method or "").endswith(method),
        needs=("drafting-heads",),
        shows_in=_drafted,
        optional=True,
    )


EAGLE, EAGLE3, MTP = _drafting_head("eagle"), _drafting_head("eagle3"), _drafting_head("mtp")


def _room_beyond_a_block(plain: PlainEngine) -> Arguments:
    """vLLM makes a block as large as a recurrent state, and one in float32 can take the whole usual length."""
    wanted = plain.facts.block_size + SHORTEST_EDGE
    length = min(wanted, plain.reference.checkpoint.max_length or wanted)
    return {"max_model_len": length} if length > plain.facts.max_length and "max_model_len" not in plain.chosen else {}


def state_cache(mode: str) -> Feature:
    """A way to keep recurrent state for the prefix cache. Not every release or model has each."""

    def arguments(plain: PlainEngine) -> Arguments:
        # A release that offers no choice always aligns.
        choice = {"mamba_cache_mode": mode} if mode != "align" or plain.takes("mamba_cache_mode") else {}
        return {**choice, "enable_prefix_caching": True, **_room_beyond_a_block(plain)}

    return Feature(
        f"states-{mode}",
        arguments,
        took_effect=lambda facts: facts.state_cache_mode == mode if facts.state_cache_mode else facts.prefix_caching,
        optional=True,
    )


def _scarce_cache(plain: PlainEngine) -> Arguments:
    """More blocks than a byte can count, and few enough to fill."""
    return _small_cache(plain.facts, 2048, max(300, 2**13 // plain.facts.block_size))


REUSED_BLOCKS = replace(FEW_BLOCKS, name="reused-blocks", engine_args=lambda plain: _small_cache(plain.facts, 256, 24))
SCARCE_CACHE = replace(FEW_BLOCKS, name="scarce-cache", engine_args=_scarce_cache)


def _grammar_engine(name: str) -> Feature:
    arguments = {"structured_outputs_config": {"backend": name}}
    return Feature(name, arguments, took_effect=lambda facts: facts.grammar_engine == name)


XGRAMMAR = _grammar_engine("xgrammar")
GUIDANCE = _grammar_engine("guidance")

PROMPT_EMBEDDINGS = Feature(
    "prompt-embeddings",
    {"enable_prompt_embeds": True},
    took_effect=lambda facts: facts.takes_embeddings,
    needs=("prompt-embeddings",),
)

# A host's kernels split their work only if they have several threads. Waiting ones must not spin on a small host.
THREADS = Feature(
    "threads",
    {},
    took_effect=lambda facts: all(rank.threads >= 4 or rank.device_type != "cpu" for rank in facts.ranks),
    env={"OMP_NUM_THREADS": "4", "MKL_DYNAMIC": "false", "OMP_WAIT_POLICY": "passive"},
)
MOST_ROWS = 1040
THOUSAND_ROWS = Feature(
    "thousand-rows",
    {"max_num_seqs": MOST_ROWS, "num_gpu_blocks_override": MOST_ROWS + 64, "kv_cache_memory_bytes": 2**29},
    took_effect=lambda facts: facts.max_sequences == MOST_ROWS,
)
ONE_CACHE = Feature(
    "one-cache",
    {"disable_hybrid_kv_cache_manager": True},
    took_effect=lambda facts: len(_groups(facts).growing) == 1 and not _groups(facts).fixed,
)

# Set-ups that checks of more than one family share.
TEXT = Setup("text", reads_text=True)
SERVER = Setup("server", served=True, reads_text=True)
