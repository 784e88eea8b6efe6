"""What tells one engine from another, and the arguments that boot it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from vllm_conformance.backends import Backend, Mode
from vllm_conformance.core.facts import EngineFacts, GivenArguments, devices_for
from vllm_conformance.core.tables import merged, without
from vllm_conformance.core.traffic import LOGPROBS, Request
from vllm_conformance.models.checkpoint import TEXT_ONLY, Checkpoint
from vllm_conformance.models.recipes import SEEDED_WEIGHTS, Model
from vllm_conformance.planning.features import PLAIN, Setup
from vllm_conformance.specs import sizes
from vllm_conformance.specs.given import NOT_FOR_TINY_MODELS, state_arguments

SIBLING = "~"
COMPILER_ARGUMENTS = (
    "compilation_config",
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "optimization_level",
)


@dataclass(frozen=True, eq=False)
class EngineSpec:
    backend: Backend
    model: Model
    mode: Mode
    dtype: str
    setup: Setup = PLAIN
    # The user's arguments.
    given: GivenArguments = field(default_factory=GivenArguments)
    profile: str = "standard"
    # Changes to the caller's variables. None takes one away.
    variables: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def cell(self) -> str:
        return f"{self.backend.name}/{self.model.name}/{self.mode.name}/{self.dtype}"

    @property
    def name(self) -> str:
        return self.cell if self.setup == PLAIN else f"{self.cell}+{self.setup.name}"

    @property
    def log_name(self) -> str:
        """An engine that a check boots beside its own shares that one's log."""
        return f"logs/{self.name.partition(SIBLING)[0].replace('/', '_')}.log"

    @property
    def booted_mode(self) -> Mode:
        baseline = self.backend.baseline
        return self.backend.mode(baseline) if self.setup.uncompiled and baseline else self.mode

    @cached_property
    def chosen(self) -> dict[str, Any]:
        """The arguments of the mode's variant, the recipe and the user. The user's never change a cell's mode."""
        mode, asked = self.booted_mode, self.backend.mode_asked_by(self.given.engine)
        of_user = without(
            without(self._for_model(self.given.engine), asked.engine_args if asked else {}), mode.engine_args
        )
        of_model = self.model.recipe.engine if self.model.recipe else {}
        return merged(mode.variant.engine_args if mode.variant else {}, of_model, of_user)

    @property
    def server_arguments(self) -> dict[str, Any]:
        return self._for_model(self.given.server)

    def _for_model(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return without(arguments, NOT_FOR_TINY_MODELS if self.model.recipe else {})

    @property
    def stated(self) -> dict[str, Any]:
        return merged(self.backend.engine_args, self.booted_mode.engine_args, self.chosen)

    @property
    def length(self) -> int:
        """The longest sequence that the engine is meant to take, if the model can."""
        stated = self.stated.get("max_model_len", 0)
        if stated <= 0 and "vision" in self.model.kinds and not (self.model.recipe or self.setup.large):
            return sizes.ROOM_FOR_REAL_IMAGES
        return int(stated) if stated > 0 else sizes.length(self.chosen, self.profile if self.setup.large else None)

    @property
    def served_model(self) -> Model:
        overrides = self.stated.get("hf_overrides")
        model = replace(self.model, overrides=overrides if isinstance(overrides, Mapping) else {})
        if not model.recipe:
            return model
        counts_up = self.backend.limits.warmup_counts_tokens_up
        return replace(
            model,
            length=self.length if self.length > sizes.MAX_LENGTH else 0,
            reads_text=self.setup.reads_text,
            predictable=self.setup.predictable,
            vocabulary=sizes.highest_position(self.stated, self.length) if counts_up else 0,
        )

    @property
    def sees_layers(self) -> bool:
        return "torch-layers" not in self.backend.limits.lacks

    @property
    def declared_variables(self) -> dict[str, str]:
        """The caller's own values win over these."""
        return {**self.backend.env, **(self.backend.float32_env if self.dtype == "float32" else {})}

    def switches(self, checkpoint: Checkpoint) -> dict[str, str]:
        """The variables that the engine gets whatever the caller has set."""
        tables = [each.env for each in self.backend.provisions_for(checkpoint.traits)]
        tables += [self.model.recipe.env if self.model.recipe else {}, self.booted_mode.env]
        tables += [feature.env for feature in self.setup.features]
        return {name: value for table in tables for name, value in table.items()}

    def _budget_multiple(self, checkpoint: Checkpoint) -> int:
        multiples = [each.budget_multiple for each in self.backend.provisions_for(checkpoint.traits)]
        multiples += [checkpoint.state_chunk] if max(multiples, default=1) > 1 else []
        return math.lcm(self.backend.limits.prompt_padding, *multiples)

    def arguments(
        self, checkpoint: Checkpoint, of_setup: Mapping[str, Any], trust_remote_code: bool, device_memory: int = 0
    ) -> dict[str, Any]:
        length = min(self.length, checkpoint.max_length or self.length)
        tiny, of_task, limits = bool(self.model.recipe), _task_arguments(checkpoint), self.backend.limits
        stated, multiple = merged(of_task, self.stated, of_setup), self._budget_multiple(checkpoint)
        own: dict[str, Any] = {
            # Some plugins choose their implementation by the hub id.
            "model": checkpoint.path if tiny else self.model.selector,
            "dtype": self.dtype,
            **sizes.arguments(stated, length, self.setup.large, multiple, checkpoint.encoder_length),
            "enable_chunked_prefill": True,
            **({"max_logprobs": limits.max_logprobs} if limits.max_logprobs < LOGPROBS else {}),
            **({"block_size": limits.block_size} if limits.block_size else {}),
            **state_arguments(self.served_model, checkpoint),
            "disable_log_stats": False,
            **({"trust_remote_code": True} if trust_remote_code else {}),
            **({"load_format": SEEDED_WEIGHTS} if "unreferenced" in self.model.kinds else {}),
            **of_task,
        }
        of_variant = self.mode.variant.engine_args if self.mode.variant else {}
        if sizes.CACHE_SIZES.isdisjoint([*self.given.engine, *of_variant]):
            rows = (own | self.stated)["max_num_seqs"]
            own["kv_cache_memory_bytes"] = sizes.cache_bytes(checkpoint, tiny, self.dtype, length, rows)
        if checkpoint.max_length and of_setup.get("max_model_len", 0) > checkpoint.max_length:
            of_setup = {**of_setup, "max_model_len": checkpoint.max_length}
        arguments = merged(own, self.backend.engine_args, self.booted_mode.engine_args, self.chosen, of_setup)
        if checkpoint.rope_switch and "draft-model" in self.setup.all_needs:
            # vLLM would stop a LongRoPE drafter at its original length, and count zeros as its drafts from there on.
            arguments = merged(arguments, {"speculative_config": {"max_model_len": arguments["max_model_len"]}})
        if device_memory and sizes.SHARE in arguments and sizes.SHARE not in self.given.engine:
            arguments[sizes.SHARE] = sizes.memory_share(arguments[sizes.SHARE], device_memory)
        return arguments

    def binding_arguments(self, asked: Mapping[str, Any], facts: EngineFacts) -> dict[str, Any]:
        """Those of the arguments that the engine must keep as they are."""
        own = ["max_model_len", "max_num_seqs"]
        own += ["max_num_batched_tokens"] if facts.prefill_chunk else []
        binding = {name: asked[name] for name in own} | self.chosen
        binding |= {sizes.SHARE: asked[sizes.SHARE]} if sizes.SHARE in binding else {}
        if self.mode.base_name != self.backend.default_mode and not self.backend.mode_asked_by(self.given.engine):
            # They were written for the default mode, and vLLM rightly drops them in another.
            return without(binding, dict.fromkeys(COMPILER_ARGUMENTS))
        return binding

    def needs_whole_device(self, arguments: Mapping[str, Any]) -> bool:
        """A neighbour would disturb a timed server, and the free memory by which vLLM sizes a cache."""
        return (self.setup.served and self.setup.cold) or "kv_cache_memory_bytes" not in arguments

    def boots_a_second_engine(self, ranks: int) -> bool:
        return self.setup.devices > ranks and SIBLING not in self.setup.name

    def forked_ranks(self, arguments: Mapping[str, Any]) -> int:
        """Only in the default mode: the baseline tests vLLM's own way, and others set what an import reads."""
        ranks, is_spared = devices_for(arguments), self.mode.name == self.backend.default_mode != self.backend.baseline
        return ranks if self.backend.forkable and is_spared and ranks > 1 else 0

    def regional_warmup(self, arguments: Mapping[str, Any]) -> list[list[Request]]:
        """Dynamo specialises on size 1 and on nothing else: so one token a step, and several."""
        if self.booted_mode.regional != "suite":
            return []
        # A connector that cannot take a one-token prompt should fail `transfer.short`, and not every boot.
        shortest = (3, 4) if arguments.get("kv_transfer_config") else (3,)
        return [[Request((3, 4, 5, 6, 7), 3), Request((8, 9), 3)], [Request(shortest, 3)]]


def _task_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    if "vision" in checkpoint.traits:
        return {"limit_mm_per_prompt": {"image": sizes.MOST_IMAGES, "video": 0, "audio": 0}}
    if checkpoint.task == TEXT_ONLY:
        return {"language_model_only": True}
    if "encoder-decoder" in checkpoint.traits:  # vLLM never splits such a model's prompt.
        return {"enable_chunked_prefill": False}
    if not checkpoint.pooling:
        return {}
    return {
        "runner": "pooling",
        "enable_chunked_prefill": not checkpoint.bidirectional and checkpoint.pooling in ("last", "tokens", "classify"),
        **({"pooler_config": {"task": "token_embed"}} if checkpoint.pooling == "tokens" else {}),
    }
