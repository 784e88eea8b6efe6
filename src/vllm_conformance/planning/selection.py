"""The user's selectors, checked and spelled one way."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_conformance.backends import known_backends
from vllm_conformance.backends.declaration import DTYPES
from vllm_conformance.core.cases import PROFILES
from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.catalogue import find_model
from vllm_conformance.models.recipes import Model
from vllm_conformance.planning.discovery import all_requirements, families

DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
}


@dataclass(frozen=True)
class Selection:
    """An empty selector leaves the choice to the profile."""

    profile: str = "standard"
    backends: tuple[str, ...] = ()
    models: tuple[Model, ...] = ()
    modes: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    shard: tuple[int, int] | None = None
    seed: int = 0
    # Requirements that gate nothing, and run only when their option is given.
    extras: tuple[str, ...] = ()

    def record(self) -> dict[str, Any]:
        """What the shards of one run have in common."""
        lists = {"backends": self.backends, "modes": self.modes, "dtypes": self.dtypes, "checks": self.checks}
        lists["models"] = tuple(model.name for model in self.models)
        return {"profile": self.profile, "seed": self.seed} | {key: sorted(value) for key, value in lists.items()}


def select(options: Mapping[str, Any], marked: Iterable[str] = ()) -> Selection:
    """`options` holds each selector under its name; `marked` adds the backends that `-m` names."""
    known = known_backends()
    backends = _valid("backend", [*options["backend"], *marked], known)
    among = [known[name] for name in backends or known]
    modes = dict.fromkeys(mode.name for backend in among for mode in backend.modes)
    dtypes = [dtype for dtype in DTYPES if any(dtype in backend.dtypes for backend in among)]
    if options["seed"] < 0:
        raise UsageError("the seed must be 0 or more")
    extras = (name for name in ("explore", "replay") if options.get(name))
    return Selection(
        profile=_valid("profile", [options["profile"]], PROFILES)[0],
        backends=backends,
        models=_models(options["model"]),
        modes=_valid("mode", options["mode"], modes),
        dtypes=_valid("dtype", [DTYPE_ALIASES.get(name.lower(), name) for name in options["dtype"]], dtypes),
        checks=tuple(dict.fromkeys(map(_check, options["check"]))),
        shard=None if options["shard"] is None else _shard(options["shard"]),
        seed=options["seed"],
        extras=tuple(f"scheduling.{name}" for name in extras),
    )


def _valid(kind: str, given: Iterable[str], valid: Collection[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in given))
    for name in names:
        if name not in valid:
            raise UsageError(f"unknown {kind} {name!r}; valid: {', '.join(valid)}")
    return names


def _check(name: str) -> str:
    family, dot, _ = name.partition(".")
    [family] = _valid("family", [family], families())
    if not dot:
        return family
    return _valid("requirement", [name], [id for id in all_requirements() if id.startswith(f"{family}.")])[0]


def _models(selectors: Iterable[str]) -> tuple[Model, ...]:
    models: dict[str, Model] = {}
    for model in map(find_model, selectors):
        if (other := models.setdefault(model.name, model)) != model:
            raise UsageError(f"{other.selector} and {model.selector} would share the name {model.name}; rename one")
    return tuple(models.values())


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"a shard is I/N with I from 1 to N, such as 1/4; {text!r} is not")
    return int(match[1]), int(match[2])
