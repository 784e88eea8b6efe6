"""The user's selectors, checked and spelled one way."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_conformance.backends import known_backends
from vllm_conformance.backends.declaration import DTYPES
from vllm_conformance.core.cases import PROFILES
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.secrets import remember_secrets, shown
from vllm_conformance.engine.http.address import server_url
from vllm_conformance.models.recipes import Model
from vllm_conformance.planning.discovery import all_requirements, families
from vllm_conformance.planning.engine_arguments import Entry, as_table, name_of, read_entries
from vllm_conformance.planning.hindsight import Hindsight
from vllm_conformance.planning.registry import EVERY, every_model, find_model

# The arguments that name a checkpoint.
CHECKPOINT = ("model", "model_tag")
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
    # Those of them that only `all` stands for. Each gets fewer checks than one that is named.
    surveyed: frozenset[str] = frozenset()
    modes: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    shard: tuple[int, int] | None = None
    seed: int = 0
    # Requirements that gate nothing, and run only when their option is given.
    extras: tuple[str, ...] = ()
    # The user's engine arguments, and the options that gave them.
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    argument_options: tuple[str, ...] = ()
    argument_entries: tuple[Entry, ...] = field(default=(), hash=False)
    endpoint: str | None = None
    # In minutes.
    time_budget: float | None = None
    hindsight: Hindsight = field(default_factory=Hindsight, compare=False)

    def options(self) -> list[str]:
        """Those that a command must repeat to run one of its cases again."""
        words = ["--profile", "release"] if self.profile == "release" else []
        words += ["--seed", str(self.seed)] if self.seed else []
        return [*words, *(["--endpoint", self.endpoint] if self.endpoint else []), *self.argument_options]

    def record(self) -> dict[str, Any]:
        """What the shards of one run have in common."""
        lists = {"backends": self.backends, "modes": self.modes, "dtypes": self.dtypes, "checks": self.checks}
        lists["models"] = tuple(model.name for model in self.models)
        record = {"profile": self.profile, "seed": self.seed} | {key: sorted(value) for key, value in lists.items()}
        rare = {"arguments": shown("", self.arguments), "endpoint": self.endpoint, "time_budget": self.time_budget}
        rare["durations"] = self.shard and self.hindsight.digest
        return record | {key: value for key, value in rare.items() if value}


def select(options: Mapping[str, Any], marked: Iterable[str] = ()) -> Selection:
    """`options` holds each selector under its name; `marked` adds the backends that `-m` names."""
    known = known_backends()
    backends = _valid("backend", [*options["backend"], *marked], known)
    endpoint = options.get("endpoint")
    among = [known[name] for name in backends or known]
    modes = dict.fromkeys(mode.name for backend in among for mode in backend.all_modes)
    dtypes = [dtype for dtype in DTYPES if any(dtype in backend.dtypes for backend in among)]
    file, assignments = options.get("engine-config"), options.get("engine-arg", ())
    entries = read_entries(file, assignments)
    remember_secrets(arguments := as_table(entries))
    if options["seed"] < 0:
        raise UsageError("the seed must be 0 or more")
    if (budget := options.get("time-budget")) is not None and not 0 < budget < math.inf:
        raise UsageError("the time budget must be a number of minutes above 0")
    extras = (name for name in ("explore", "replay") if options.get(name))
    named = [str(name) for key in CHECKPOINT if (name := arguments.pop(key, None))]
    selectors = options["model"] or named[:1]
    models = _models(each for each in selectors if each.lower() != EVERY)
    surveyed = [each for each in every_model() if each not in models] if EVERY in map(str.lower, selectors) else []
    selection = Selection(
        profile=_valid("profile", [options["profile"]], PROFILES)[0],
        backends=backends,
        models=(*models, *surveyed),
        surveyed=frozenset(model.name for model in surveyed),
        modes=_valid("mode", options["mode"], modes),
        dtypes=_dtypes(options["dtype"], str(arguments.pop("dtype", "auto")), dtypes),
        checks=tuple(dict.fromkeys(map(_check, options["check"]))),
        shard=None if options["shard"] is None else _shard(options["shard"]),
        seed=options["seed"],
        extras=tuple(f"scheduling.{name}" for name in extras),
        arguments=arguments,
        argument_options=(*([f"--engine-config={file}"] if file else []), *map(_repeated, assignments)),
        argument_entries=tuple(entry for entry in entries if name_of(entry[0]) not in ("dtype", *CHECKPOINT)),
        time_budget=budget,
    )
    return selection if endpoint is None else _of_endpoint(selection, endpoint)


def _dtypes(given: Iterable[str], argument: str, valid: Collection[str]) -> tuple[str, ...]:
    """The dtype is part of a case's id, so as an engine argument it selects cases."""

    def checked(names: Iterable[str]) -> tuple[str, ...]:
        return _valid("dtype", [DTYPE_ALIASES.get(name.lower(), name) for name in names], valid)

    selected, argued = checked(given), checked([] if argument.lower() == "auto" else [argument])
    if selected and argued and selected != argued:
        raise UsageError(f"the engine arguments ask for dtype {argued[0]}, and --dtype for {', '.join(selected)}")
    return selected or argued


def _repeated(assignment: str) -> str:
    """As it was typed, unless it holds a secret."""
    given = as_table(read_entries(None, [assignment]))
    safe = shown("", given)
    return "--engine-arg=" + (
        assignment if safe == given else "".join(f"{name}={json.dumps(safe[name])}" for name in safe)
    )


def _of_endpoint(selection: Selection, url: str) -> Selection:
    """A running server is one cell, which the selectors describe."""
    if len(selection.models) != 1:
        raise UsageError("--endpoint needs one --model, which names the checkpoint that the server has loaded")
    if any(len(names) > 1 for names in (selection.backends, selection.modes, selection.dtypes)):
        raise UsageError("an endpoint has one backend, one mode and one dtype; name at most one of each")
    backend = known_backends()[next(iter(selection.backends), "generic")]
    mode = backend.mode_asked_by(selection.arguments)
    return replace(
        selection,
        backends=(backend.name,),
        modes=selection.modes or (mode.name if mode else backend.default_mode,),
        dtypes=selection.dtypes or backend.dtypes[:1],
        endpoint=server_url(url),
    )


def _valid(kind: str, given: Iterable[str], valid: Collection[str]) -> tuple[str, ...]:
    spelt = {name.lower(): name for name in valid}
    names = tuple(dict.fromkeys(name.strip().lower() for name in given))
    for name in names:
        if name not in spelt:
            raise UsageError(f"unknown {kind} {name!r}; valid: {', '.join(valid)}")
    return tuple(spelt[name] for name in names)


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
