"""What a backend says about itself. A declaration holds facts: it cannot set an outcome or a tolerance."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, get_args

from vllm_conformance.core.spelling import require_known
from vllm_conformance.core.tables import leaves, merged
from vllm_conformance.core.traits import TRAITS

DTYPES = ("bfloat16", "float16", "float32")
# The head size of the core models. A backend that lacks it names real checkpoints in their place.
PORTABLE_HEAD_SIZE = 64
# A vendor's probe may define others.
COMMON_SIGNALS = ("python-layers", "dynamo", "inductor", "compiled-model", "whole-graph", "graph-pieces")

Capability = Literal[
    "prompt-logprobs",
    "seeds",
    "allowed-token-ids",
    "torch-layers",
    "lora",
    "ngram-speculation",
    "draft-model",
    "tensor-parallel",
    "fp8-kv-cache",
    "preemption",
    "chunked-prefill",
    "prefix-caching",
    "compile-cache",
    "prompt-embeddings",
    "pipeline-parallel",
    "data-parallel",
    "expert-parallel",
    "context-parallel",
    "drafting-heads",
    "kv-connector",
    "sleep",
    "weight-reload",
]
CAPABILITIES: tuple[Capability, ...] = get_args(Capability)


@dataclass(frozen=True)
class Proof:
    """The signals that a mode leaves in every engine step, on every rank. Probes define the signals."""

    any_of: tuple[str, ...]
    none_of: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        # A wrong name in `any_of` fails every step. One in `none_of` would forbid nothing.
        if isinstance(self.none_of, str):
            raise ValueError(f"none_of takes a tuple of signals, such as ({self.none_of!r},)")
        near_misses = (name for name in self.none_of if difflib.get_close_matches(name, COMMON_SIGNALS, cutoff=0.9))
        require_known("signal", near_misses, COMMON_SIGNALS)


@dataclass(frozen=True)
class Need:
    """Software without which a mode cannot be offered."""

    what: str
    # Called in a process that has imported vLLM.
    met: Callable[[], bool]


@dataclass(frozen=True)
class Variant:
    """Another way in which the backend is shipped, such as with another attention backend."""

    name: str
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    # The traits of the models that it does not serve.
    not_for: tuple[str, ...] = ()
    # The built-in models that it is meant for, if not all.
    models: tuple[str, ...] = ()
    needs: tuple[Need, ...] = ()
    dtypes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_known("trait", self.not_for, TRAITS)

    def of(self, mode: Mode) -> Mode:
        return replace(
            mode,
            name=f"{mode.name}+{self.name}",
            engine_args=merged(mode.engine_args, self.engine_args),
            env={**mode.env, **self.env},
            variant=self,
            needs=(*mode.needs, *self.needs),
            dtypes=self.dtypes or mode.dtypes,
        )


@dataclass(frozen=True)
class Mode:
    name: str
    prefill: Proof
    decode: Proof
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    # Who wraps the layers in torch.compile, one by one: the suite, the backend itself, or nobody.
    regional: Literal["suite", "backend"] | None = None
    # "module:Class" of each Probe that this mode needs beside the backend's.
    probes: tuple[str, ...] = ()
    # Why the backend compiles on demand in this mode, with no warmup for `recompile` to hold it to.
    no_warmup: str = ""
    variant: Variant | None = None
    needs: tuple[Need, ...] = ()
    # Those of the backend's dtypes that it serves, if not all; the usual one first.
    dtypes: tuple[str, ...] = ()
    # Why its graphs break inside the model by design. Without a reason, a mode that compiles claims whole graphs.
    breaks_graphs: str = ""

    def __post_init__(self) -> None:
        require_known("value of regional", filter(None, [self.regional]), ("suite", "backend"))

    @property
    def base_name(self) -> str:
        return self.name.partition("+")[0]


@dataclass(frozen=True)
class Gap:
    """A combination that the backend does not serve. A case falls into it if all that is named applies."""

    reason: str
    trait: str = ""
    capability: str = ""
    dtype: str = ""

    def __post_init__(self) -> None:
        require_known("trait", filter(None, [self.trait]), TRAITS)
        require_known("capability", filter(None, [self.capability]), CAPABILITIES)
        require_known("dtype", filter(None, [self.dtype]), DTYPES)
        if not (self.trait or self.capability):
            raise ValueError("a gap must name a trait or a capability")

    def __str__(self) -> str:
        models, dtype = self.trait and f" for {self.trait} models", self.dtype and f" in {self.dtype}"
        return f"{self.capability or 'support'}{models}{dtype}: {self.reason}"


@dataclass(frozen=True)
class Provision:
    """What the backend needs in order to serve a model with `trait`."""

    trait: str
    env: Mapping[str, str] = field(default_factory=dict)
    # The prefill budget must be a multiple of this, and of the chunk in which the model updates its state.
    budget_multiple: int = 1
    needs: tuple[Need, ...] = ()

    def __post_init__(self) -> None:
        require_known("trait", [self.trait], TRAITS)


@dataclass(frozen=True)
class Limits:
    max_logprobs: int = 20
    head_sizes: tuple[int, ...] | None = None
    # None leaves the block size to the platform, whose choice reaches its production kernels.
    block_size: int | None = None
    # Each capability that the backend lacks, with the reason that the report shows.
    lacks: Mapping[Capability, str] = field(default_factory=dict)
    gaps: tuple[Gap, ...] = ()
    # The only values of `model_type` that it serves, where it has model code of its own.
    model_types: tuple[str, ...] | None = None
    # It pads each prompt to a multiple of this, and counts the padding toward the length limit.
    prompt_padding: int = 1
    # Its warmup uses positions as token ids, so a tiny model's vocabulary must reach as far as they do.
    warmup_counts_tokens_up: bool = False
    # Each `quant_method` or compressed-tensors `format` that it does not serve, with the reason.
    quantizations_lacked: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_known("capability", self.lacks, CAPABILITIES)


@dataclass(frozen=True)
class Fallback:
    """By design, a model with `trait` is served in mode `to` when one of `modes` is asked for."""

    trait: str
    modes: tuple[str, ...]
    # The name of one of the backend's modes, or a mode that cannot be asked for.
    to: str | Mode
    reason: str

    def __post_init__(self) -> None:
        require_known("trait", [self.trait], TRAITS)


@dataclass(frozen=True)
class Backend:
    name: str
    # Qualified names of vLLM platform classes. Each covers its aliases and its subclasses.
    platforms: tuple[str, ...]
    modes: tuple[Mode, ...]
    default_mode: str
    # The mode that the others are compared to; None where the backend has no true eager mode.
    baseline: str | None
    # The usual dtype first.
    dtypes: tuple[str, ...]
    # "module:Class" of each Probe that watches every mode.
    probes: tuple[str, ...]
    limits: Limits = Limits()
    fallbacks: tuple[Fallback, ...] = ()
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    # torch's name for the device that holds the weights; None where torch cannot see them.
    device_type: str | None = None
    # The variable that limits a process to some devices; None where engines share the host.
    device_env: str | None = None
    # Variables that mean the same, and that must agree with it.
    device_env_aliases: tuple[str, ...] = ()
    # Hub ids that replace the built-in models where tiny ones cannot load.
    checkpoints: tuple[str, ...] = ()
    # True if a fork of a process that has imported vLLM can boot an engine in any mode.
    forkable: bool = False
    # Distributions whose versions identify the build, beside vLLM, its plugins and torch.
    packages: tuple[str, ...] = ()
    # What `doctor` advises when the backend is not active.
    setup_hint: str = ""
    # Each runs in the default mode, as the mode DEFAULT+VARIANT.
    variants: tuple[Variant, ...] = ()
    provisions: tuple[Provision, ...] = ()
    # The ids that `device_env` takes for this machine's devices, where they need not count from 0.
    device_ids: Callable[[], Sequence[str]] | None = None
    # Says what stands in for the device if the plugin runs without one, and gives "" otherwise.
    stand_in: Callable[[], str] | None = None
    # The packages, by the names under which they are imported, whose code or kernels must serve in each engine.
    libraries: tuple[str, ...] = ()
    # By design, its kernels may round the inputs of layers with quantised weights to 8 bits.
    may_round_inputs: bool = False
    # Variables without which float32 would be computed in a narrower format.
    float32_env: Mapping[str, str] = field(default_factory=dict)
    # The declarations that it extends, the nearest first.
    bases: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        names = [mode.name for mode in self.modes]
        named = [self.default_mode, *filter(None, [self.baseline])]
        named += [name for fallback in self.fallbacks for name in fallback.modes]
        named += [fallback.to for fallback in self.fallbacks if isinstance(fallback.to, str)]
        head_sizes = self.limits.head_sizes or (PORTABLE_HEAD_SIZE,)
        rules = {
            "its name must be a lower-case identifier, as it becomes a pytest marker": (
                re.fullmatch(r"[a-z][a-z0-9_]*", self.name)
            ),
            "mode names must be distinct, of lower-case letters, digits and hyphens": (
                len(set(names)) == len(names) and all(re.fullmatch(r"[a-z0-9-]+", name) for name in names)
            ),
            "variants need distinct names, of lower-case letters, digits and hyphens, and must change something": (
                len({variant.name for variant in self.variants}) == len(self.variants)
                and all(
                    re.fullmatch(r"[a-z0-9-]+", each.name) and (each.engine_args or each.env) for each in self.variants
                )
            ),
            f"it refers to modes that it does not define: {sorted(set(named) - set(names))}": (
                set(named) <= set(names)
            ),
            f"its dtypes must be some of {', '.join(DTYPES)}": (self.dtypes and set(self.dtypes) <= set(DTYPES)),
            "a mode can serve only dtypes of the backend": (
                set(self.dtypes).issuperset(
                    chain(*(each.dtypes for each in self.modes), *(each.dtypes for each in self.variants))
                )
            ),
            "each mode needs a signal that proves it ran": (
                all(mode.prefill.any_of and mode.decode.any_of for mode in self.modes)
            ),
            "its default mode must warm up, or `recompile` would never judge what users run": (
                not any(mode.no_warmup for mode in self.modes if mode.name == self.default_mode)
            ),
            "libraries takes a tuple of names": not isinstance(self.libraries, str),
            "it needs a probe, or `recompile` would pass on nothing": self.probes,
            "max_logprobs must be 1 or more, or `parity` would compare nothing": self.limits.max_logprobs >= 1,
            f"without head size {PORTABLE_HEAD_SIZE} it must name checkpoints to test": (
                PORTABLE_HEAD_SIZE in head_sizes or self.checkpoints
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"backend {self.name!r}: {rule}")

    def extended(self, name: str, **changes: Any) -> Backend:
        """A backend that differs only so. Tables are merged with this one's, and any other field is replaced."""
        changes |= {key: merged(getattr(self, key), changes.get(key, {})) for key in ("env", "engine_args")}
        changes.setdefault("fallbacks", self._fallbacks_from(changes.get("modes", self.modes)))
        return replace(self, **changes, name=name, bases=(self.name, *self.bases))

    def _fallbacks_from(self, modes: Sequence[Mode]) -> tuple[Fallback, ...]:
        """vLLM may still fall back to a mode that can no longer be asked for."""
        kept = [mode.name for mode in modes]
        return tuple(
            replace(each, modes=own, to=each.to if each.to in kept else self.served_as(each))
            for each in self.fallbacks
            if (own := tuple(name for name in each.modes if name in kept))
        )

    def fallback(self, mode: Mode, traits: Collection[str]) -> Fallback | None:
        return next((each for each in self.fallbacks if each.trait in traits and mode.base_name in each.modes), None)

    def served_as(self, fallback: Fallback) -> Mode:
        return self.mode(fallback.to) if isinstance(fallback.to, str) else fallback.to

    def provisions_for(self, traits: Collection[str]) -> list[Provision]:
        return [each for each in self.provisions if each.trait in traits]

    @property
    def all_modes(self) -> tuple[Mode, ...]:
        default = next(mode for mode in self.modes if mode.name == self.default_mode)
        return (*self.modes, *(variant.of(default) for variant in self.variants))

    def mode_asked_by(self, arguments: Mapping[str, Any]) -> Mode | None:
        """The mode whose own arguments are all among these, as `enforce_eager` asks for eager."""
        given = list(leaves(arguments))
        own = (mode for mode in self.modes if mode.engine_args and mode.regional != "suite")
        return next((mode for mode in own if all(leaf in given for leaf in leaves(mode.engine_args))), None)

    def mode(self, name: str) -> Mode:
        return next(mode for mode in self.all_modes if mode.name == name)
