"""A Feature is an engine option as data. A Setup is one way to boot an engine, with any number of features."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from vllm_conformance.backends.declaration import CAPABILITIES, Backend, Capability
from vllm_conformance.core.errors import Ignored, UsageError
from vllm_conformance.core.facts import CompilerChoices, EngineFacts
from vllm_conformance.core.spelling import require_known
from vllm_conformance.core.traffic import Run
from vllm_conformance.oracle.reference import Reference
from vllm_conformance.reference.protocol import RoundKeysAndValues

Arguments = Mapping[str, Any]


def ignored_option(name: str) -> str:
    """The headline of a failure of this kind."""
    return f"The engine accepted an option and ignored it: {name}."


class PlainEngine(Protocol):
    """The cell's engine without any feature. It boots only if it is asked for its facts."""

    backend: Backend

    @property
    def compiler_choices(self) -> CompilerChoices: ...
    @property
    def facts(self) -> EngineFacts: ...
    @property
    def reference(self) -> Reference: ...
    @property
    def chosen(self) -> dict[str, Any]: ...
    def takes(self, argument: str) -> bool: ...


@dataclass(frozen=True)
class Feature:
    name: str
    engine_args: Arguments | Callable[[PlainEngine], Arguments] = field(hash=False)
    # The proof, from the booted engine. If it is false, every case with this feature fails.
    took_effect: Callable[[EngineFacts], object]
    needs: tuple[Capability, ...] = ()
    # A further proof, from all that a case served, for an option that a configuration can claim and not use.
    shows_in: Callable[[Sequence[Run]], object] | None = None
    # What the reference must do alike.
    reference: RoundKeysAndValues | None = None
    # A backend need not have it: vLLM may refuse it at boot, with a message.
    optional: bool = False
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    # A module that must be installed for it.
    module: str = ""
    # It multiplies the devices that a case needs by this.
    devices: int = 1

    def __post_init__(self) -> None:
        require_known("capability", self.needs, CAPABILITIES)

    def ignored(self, *details: str) -> Ignored:
        return Ignored(ignored_option(self.name), *details)


@dataclass(frozen=True)
class Setup:
    """Each set-up costs a boot. Checks with the same set-up share an engine."""

    name: str
    # Arguments that come with no proof of their own; a Feature is the better way to give one.
    engine_args: Callable[[Any], Arguments] = field(default=lambda plain: {}, compare=False)
    needs: tuple[Capability, ...] = ()
    # Boot the backend's baseline mode, whatever the cell's.
    uncompiled: bool = False
    # Use the plain engine of the baseline mode, in place of a boot.
    borrowed: bool = False
    # Start from the compile cache that the set-up's last boot left.
    keeps_compile_cache: bool = False
    features: tuple[Feature, ...] = ()
    # Boot `vllm serve` and ask it over HTTP, in place of stepping an engine by hand.
    served: bool = False
    # Give a tiny model a byte-level tokenizer and a chat template.
    reads_text: bool = False
    # Make room for the profile's longest context and largest batch.
    large: bool = False
    # The engine has served nothing, and its compilers' caches are empty.
    cold: bool = False
    # Make a tiny model's next token depend mostly on its last, so that a drafter can guess it.
    predictable: bool = False
    # vLLM may refuse its features together, even those that it must take alone.
    combined: bool = False

    def __post_init__(self) -> None:
        require_known("capability", self.needs, CAPABILITIES)

    @classmethod
    def of(cls, features: Iterable[Feature], **settings: Any) -> Setup:
        """Features compose in any order."""
        ordered = tuple(sorted(set(features), key=lambda feature: feature.name))
        if len({feature.reference for feature in ordered} - {None}) > 1:
            raise UsageError("two features ask the reference to round in different ways")
        _joined(feature.engine_args for feature in ordered if isinstance(feature.engine_args, Mapping))
        name = "+".join([*(feature.name for feature in ordered), *(each.replace("_", "-") for each in settings)])
        return cls(name, features=ordered, **settings) if name else PLAIN

    @classmethod
    def joining(cls, setups: Sequence[Setup]) -> Setup:
        """One that has all that these have."""
        flags = ("served", "reads_text", "large", "cold", "predictable")
        joined = cls.of(
            (feature for each in setups for feature in each.features),
            **{name: True for name in flags if any(getattr(each, name) for each in setups)},
        )
        return next((each for each in setups if replace(each, name=joined.name) == joined), joined)

    @property
    def may_be_refused(self) -> bool:
        return bool(self.combined and self.features) or any(feature.optional for feature in self.features)

    @property
    def devices(self) -> int:
        return math.prod(feature.devices for feature in self.features)

    @property
    def all_needs(self) -> tuple[Capability, ...]:
        return (*self.needs, *(need for feature in self.features for need in feature.needs))

    @property
    def suits_an_endpoint(self) -> bool:
        """A running server cannot be given other arguments."""
        return self == Setup(
            self.name, served=self.served, reads_text=self.reads_text, large=self.large, cold=self.cold
        ) and (self.engine_args is PLAIN.engine_args)

    @property
    def reference(self) -> RoundKeysAndValues | None:
        return next((feature.reference for feature in self.features if feature.reference), None)

    def arguments(self, plain: PlainEngine) -> dict[str, Any]:
        sources = (self.engine_args, *(feature.engine_args for feature in self.features))
        return _joined(source if isinstance(source, Mapping) else source(plain) for source in sources)

    def require_in_effect(self, facts: EngineFacts) -> None:
        for feature in self.features:
            if not feature.took_effect(facts):
                resolved = ", ".join(f"{name}={value}" for name, value in facts.resolved().items())
                raise feature.ignored(f"The engine is wrong. It booted with {resolved}.")

    def require_shown_in(self, runs: Sequence[Run]) -> None:
        for feature in self.features:
            if runs and feature.shows_in and not feature.shows_in(runs):
                raise feature.ignored("The engine is wrong: its configuration has the option, and its steps do not.")


PLAIN = Setup("plain")


def _joined(tables: Iterable[Arguments]) -> dict[str, Any]:
    """Nested tables merge. No feature may override another, as the loser's proof would blame the engine."""
    joined: dict[str, Any] = {}
    for name, value in (item for table in tables for item in table.items()):
        earlier = joined.setdefault(name, value)
        if isinstance(earlier, Mapping) and isinstance(value, Mapping):
            joined[name] = value if earlier is value else _joined([earlier, value])
        elif earlier is not value and earlier != value:
            raise UsageError(f"two features set {name}, to {earlier!r} and to {value!r}")
    return joined
