"""What the child processes report about the stack, a model and a booted engine."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm_conformance.probes import Compilation


@dataclass(frozen=True)
class Stack:
    """The installed software, as vLLM itself sees it."""

    # The active platform's class, then its bases; empty if vLLM does not import.
    platform_classes: tuple[str, ...]
    build: dict[str, str]
    device: str = ""
    device_count: int = 0
    import_error: str = ""
    # The folders of vLLM and of its platform plugin that hold model code.
    model_sources: tuple[str, ...] = ()


@dataclass(frozen=True)
class Checkpoint:
    path: str
    vocabulary: int
    eos: tuple[int, ...]
    max_length: int | None
    head_size: int | None
    window: int | None
    layer_types: tuple[str, ...]
    traits: frozenset[str]
    # Differs whenever the reference could score otherwise: by the files, the code or the CPU.
    scorer: str = ""


@dataclass(frozen=True)
class Rank:
    platform_classes: tuple[str, ...]
    # Those of most weights; None where torch cannot see the weights.
    dtype: str | None
    device_type: str | None
    # Compiled models that the boot wrote to vLLM's cache, and read from it.
    models_saved: int
    models_loaded: int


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
    raised: str = ""
    # Source lines, as PATH:LINE: TEXT, where the wrapped pass took another turn.
    lines: tuple[str, ...] = field(default=())
