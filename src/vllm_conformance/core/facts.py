"""What the child processes report about the stack and a booted engine."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_conformance.core.places import Thrown
from vllm_conformance.core.traffic import Floats

# The capabilities that a platform is asked about at boot.
REFUSABLE = ("prompt-logprobs", "seeds")
PARALLELISMS = ("tensor", "pipeline", "data", "decode-context", "prefill-context")


@dataclass(frozen=True)
class CompilerChoices:
    levels: tuple[int, ...] = ()
    graph_kinds: tuple[str, ...] = ()
    passes: tuple[str, ...] = ()


@dataclass(frozen=True)
class CompilerInForce:
    level: int = 0
    graph_kind: str = ""
    # The setting, such as "none" and "+gelu", and the operators that it left to plain torch.
    custom_ops: tuple[str, ...] = ()
    native_ops: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stack:
    """The installed software, as vLLM itself sees it."""

    # The active platform's class, then its bases; empty if vLLM does not import.
    platform_classes: tuple[str, ...]
    build: dict[str, str]
    device: str = ""
    device_count: int = 0
    # Why the platform could not count its devices. Engines then take turns as if it had one.
    count_error: str = ""
    import_error: str = ""
    # The folders of vLLM and of its platform plugin that hold model code.
    model_sources: tuple[str, ...] = ()
    # The module that serves, and its first words, of which one is {model}.
    server_command: tuple[str, ...] = ()
    # Empty where the devices count from 0.
    device_ids: tuple[str, ...] = ()
    # In bytes; 0 where the platform does not say.
    device_memory: int = 0
    # The names that an engine or its server takes; empty for an endpoint.
    engine_arguments: frozenset[str] = frozenset()
    # How many `logprobs` and `prompt_logprobs` vLLM's own warmup asks for; empty where it does not say.
    warmed_logprobs: dict[str, int] = field(default_factory=dict)
    compiler_choices: CompilerChoices = CompilerChoices()
    # What some mode or kind of model needs and this stack lacks.
    unmet_needs: tuple[str, ...] = ()
    # What stands in for the device; empty on real hardware.
    rehearsal: str = ""
    # The versions of the packages that registered operators as vLLM was imported.
    libraries: dict[str, str] = field(default_factory=dict)
    # The packages of the plugins that are not vLLM's own.
    plugin_packages: tuple[str, ...] = ()
    # The caller's variables that the stack may read. A value that might be a secret is None.
    switches: dict[str, str | None] = field(default_factory=dict)

    @property
    def devices(self) -> tuple[str, ...]:
        return self.device_ids or tuple(map(str, range(self.device_count)))


@dataclass(frozen=True)
class GivenArguments:
    """The user's arguments, by who takes them."""

    engine: dict[str, Any] = field(default_factory=dict)
    server: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ArgumentsInForce:
    """What became of some arguments in one process, by dotted name. One that it does not show is in neither."""

    kept: tuple[str, ...]
    # The value that stands in place of the one asked for.
    overridden: dict[str, str]


@dataclass(frozen=True)
class Rank:
    platform_classes: tuple[str, ...]
    # Those of most weights; None where torch cannot see the weights.
    dtype: str | None
    device_type: str | None
    # Compiled models that the boot wrote to vLLM's cache, and read from it.
    models_saved: int
    models_loaded: int
    # Each of these is empty or None where the worker does not show it.
    runner: str = ""
    model_class: str = ""
    attention_backends: tuple[str, ...] = ()
    kv_cache_bytes_per_value: int | None = None
    tensor_parallel_size: int | None = None
    # The size of each other group that it belongs to, by kind of parallelism.
    groups: dict[str, int] = field(default_factory=dict)
    # The classes that serve its quantised layers.
    quantized_kernels: tuple[str, ...] = ()
    custom_ops: tuple[str, ...] = ()
    # Those that torch computes with on the host.
    threads: int = 0
    # The source files of the model's modules.
    model_files: tuple[str, ...] = ()
    # The modules that vLLM compiles, each by itself.
    compiled_modules: int = 0
    # The model asks vLLM not to save it once compiled.
    declines_compile_cache: bool = False
    # Why the suite could not reach the model, and why each probe that could not attach failed.
    model_out_of_reach: str = ""
    unattached: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class CacheGroups:
    """Each group of layers takes blocks of its own from the one cache."""

    # The block size of each group that grows with a request.
    growing: tuple[int, ...]
    # In the other groups together: the blocks that a request holds, and those that vLLM reckons with at boot.
    fixed: int = 0
    reserved: int = 0

    def held_by(self, tokens: int) -> int:
        """The most blocks that a request of this length holds."""
        return self.fixed + self._grown(tokens)

    def needed_for(self, longest: int) -> int:
        """vLLM wants room for its longest request, a spare block for each window, and one that holds nothing."""
        return self.reserved + self._grown(longest) + len(self.growing) + 1

    def _grown(self, tokens: int) -> int:
        return sum(-(-tokens // size) for size in self.growing)


@dataclass(frozen=True)
class EngineFacts:
    """The configuration in force after boot, which need not be the one asked for."""

    dtype: str
    block_size: int
    max_length: int
    max_sequences: int
    # The most prompt tokens that a step computes; None where prompts are never split.
    prefill_chunk: int | None
    prefix_caching: bool
    tensor_parallel_size: int

    ranks: tuple[Rank, ...]
    # "vllm" or "transformers".
    model_implementation: str = "vllm"
    kv_cache_dtype: str = "auto"
    kv_cache_blocks: int | None = None
    # None where the scheduler is out of reach.
    cache_groups: CacheGroups | None = None
    lora_slots: int = 0
    speculation_method: str | None = None
    grammar_engine: str = "auto"
    quantization: str | None = None
    takes_embeddings: bool = False
    # How many ranks each kind of parallelism spans, if more than one.
    parallel: dict[str, int] = field(default_factory=dict)
    # The class that drives the workers, and the connector that the scheduler has built.
    executor: str = ""
    connector: str = ""
    can_sleep: bool = False
    state_cache_mode: str = ""
    async_scheduling: bool = False
    # The operators that run in the platform's own version, and the compiler's optional passes that are on.
    custom_ops: tuple[str, ...] = ()
    compiler_passes: tuple[str, ...] = ()
    compiler: CompilerInForce = CompilerInForce()
    # The batch sizes that device graphs were captured at.
    capture_sizes: tuple[int, ...] = ()
    # The platform's own words for each capability that it refuses in a request.
    refused: dict[str, str] = field(default_factory=dict)
    # vLLM's own words for each field of a request that it refuses because this engine speculates.
    refused_fields: dict[str, str] = field(default_factory=dict)
    breakable_graphs: bool = False
    enforces_eager: bool = False
    # What the suite changed in this engine, by name.
    changes: dict[str, str] = field(default_factory=dict)
    # The arguments that the engine was given.
    asked: dict[str, Any] = field(default_factory=dict)

    @property
    def kv_cache_bytes_per_value(self) -> int | None:
        """Of the cache's own tensors; None if no rank shows them."""
        return max(filter(None, (rank.kv_cache_bytes_per_value for rank in self.ranks)), default=None)

    def resolved(self) -> dict[str, Any]:
        """What vLLM made of the arguments, as a report shows it."""
        unshown = ("ranks", "changes", "asked", "cache_groups", "compiler")
        plain = {name: value for name, value in vars(self).items() if name not in unshown}
        return {
            "attention_backend": _listed(name for rank in self.ranks for name in rank.attention_backends),
            "runner": _listed(rank.runner for rank in self.ranks),
            "model_class": _listed(rank.model_class for rank in self.ranks),
            "quantized_kernels": _listed(name for rank in self.ranks for name in rank.quantized_kernels),
            "ranks": len(self.ranks),
            "kv_cache_bytes_per_value": self.kv_cache_bytes_per_value,
            **plain,
        }


def parallel_sizes(settings: Mapping[str, Any]) -> dict[str, int]:
    """From vLLM's arguments, or from its configuration, which has the same names."""
    sizes = {kind: settings.get(f"{kind.replace('-', '_')}_parallel_size") or 1 for kind in PARALLELISMS}
    sizes["expert"] = sizes["tensor"] * sizes["data"] if settings.get("enable_expert_parallel") else 1
    return {kind: size for kind, size in sizes.items() if size > 1}


def devices_for(arguments: Mapping[str, Any]) -> int:
    """The other kinds share out ranks that are there already."""
    sizes = parallel_sizes(arguments)
    return math.prod(sizes.get(kind, 1) for kind in ("tensor", "pipeline", "data", "prefill-context"))


def _listed(names: Iterable[str]) -> str | None:
    return ", ".join(sorted(set(names) - {""})) or None


@dataclass(frozen=True)
class Compilation:
    function: str
    # The failed guard, or the key that missed a cache.
    cause: str = ""
    # The wrapped module that was running, where there was one.
    module: str = ""

    def __post_init__(self) -> None:
        # A probe may well give a cache key as it is, and only text crosses to the report.
        for name, value in vars(self).items():
            object.__setattr__(self, name, "" if value is None else str(value))


@dataclass(frozen=True)
class Compiled:
    compiler: str
    rank: int
    what: Compilation

    def __str__(self) -> str:
        cause = f"; guard: {self.what.cause}" if self.what.cause else ""
        module = f" in {self.what.module}" if self.what.module else ""
        return f"{self.compiler} on rank {self.rank}: {self.what.function}{module}{cause}"


@dataclass(frozen=True)
class ServedLayer:
    name: str
    # Equal for layers of the same class and structure.
    shape: str
    graphs: tuple[Compilation, ...]


@dataclass(frozen=True)
class LayerCall:
    name: str
    # The relative RMS distance of its output from that of the same call in the first, unwrapped pass.
    distance: float


@dataclass(frozen=True)
class WrappingTrial:
    """One request served twice unwrapped, then once with the layers wrapped."""

    plain: tuple[LayerCall, ...]
    wrapped: tuple[LayerCall, ...]
    same_tokens: bool
    raised: Thrown | None = None
    # Source lines, as PATH:LINE: TEXT, where the wrapped pass took another turn.
    lines: tuple[str, ...] = field(default=())


@dataclass(frozen=True)
class Sampled:
    """One call of an operator. By row: its RMS distance from fp64, and that of plain arithmetic in its dtype."""

    what: str
    errors: Floats
    noise: Floats
    # The layer's class, the function or class that did its work, and what was wrong beyond the values.
    layer: str
    operator: str
    fault: str = ""


@dataclass(frozen=True)
class Keep:
    """Where to save the first call of an operator that crashes, or that errs by more than so many times the noise."""

    file: str
    times_noise: float
