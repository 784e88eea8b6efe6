"""Writes the pages of docs/reference that follow from the code and the data: `python tests/reference_pages.py`."""

import argparse
import json
import sys
from itertools import groupby
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "planted"))

from planted_faults import FAULTS

from vllm_conformance import cli
from vllm_conformance.backends import BUILT_IN, known_backends
from vllm_conformance.core.paths import FIXTURES
from vllm_conformance.core.tables import leaves
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.planning.discovery import own_files
from vllm_conformance.planning.features import PLAIN
from vllm_conformance.planning.requirements import family_of
from vllm_conformance.results.known.loader import load_known_failures

FOLDER = Path(__file__).parents[1] / "docs" / "reference"


def table(heads, rows):
    lines = ([" ".join(str(cell).split()).replace("|", "\\|") for cell in row] for row in (heads, *rows))
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, "|---" * len(heads) + "|", *body])


def code(names):
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def settings(arguments, variables=()):
    given = (f"{'.'.join(path)}={json.dumps(value)}" for path, value in leaves(arguments))
    return code([*given, *(f"{name}={value}" for name, value in dict(variables).items())])


def requirements():
    yield "A case is `unsupported` on a backend that lacks what it needs. It fails if the engine ignores its set-up."
    for file in own_files():
        groups = (list(group) for _, group in groupby(file.requirements, lambda each: each.text))
        rows = [
            (
                "<br>".join(f"`{each.id}`" for each in group),
                group[0].text,
                code(need for each in group for need in each.needs),
                code(each.setup.name for each in group if each.setup != PLAIN),
            )
            for group in groups
        ]
        yield from (f"## {family_of(file.path)}", file.introduction)
        yield table(("requirement", "text", "needs", "set-up"), rows)


def options():
    yield "Under pytest, each option `--NAME` of `run` is spelled `--vc-NAME`, and `--jobs` is `-n`."
    [commands] = (each for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        yield from (f"## {name}", f"{command.description[0].upper()}{command.description[1:]}.")
        rows = [
            (code([" ".join([*each.option_strings, each.metavar or "|".join(each.choices or ())]).strip()]), each.help)
            for each in command._actions[1:]
        ]
        yield from [table(("argument", "meaning"), rows)] if rows else []


def models():
    yield "These are the built-in models. Their recipes are in [`fixtures/models/`](../../fixtures/models)."
    rows = [
        (f"`{name}`", model.recipe.model_type, model.recipe.covers, code(sorted(model.kinds)), code(model.lacks))
        for name, model in built_in_models().items()
        if not model.moves_settings
    ]
    yield table(("model", "type", "covers", "kind", "is not tried with"), rows)
    yield "These are the same models with [settings moved off their defaults](../method.md#tiny-models):"
    yield code(name for name, model in built_in_models().items() if model.moves_settings) + "."


def shown(proof):
    return " or ".join(proof.any_of) + "".join(f", no {name}" for name in proof.none_of)


def backends():
    yield (
        "This is what each built-in backend declares. [Backend notes](backend-notes.md) explains the signals, "
        "and says what has run on hardware. The CPU's quantised formats and fp8 cache also depend on the processor."
    )
    for backend in map(known_backends().get, BUILT_IN):
        roles = {backend.baseline: " (baseline)", backend.default_mode: " (default)"}
        rows = [
            (
                f"`{mode.name}`{roles.get(mode.name, '')}",
                settings(mode.engine_args, mode.env),
                shown(mode.prefill),
                shown(mode.decode),
                ", ".join(need.what for need in mode.needs),
            )
            for mode in backend.all_modes
        ]
        yield from (f"## {backend.name}", table(("mode", "switches", "prefill shows", "decode shows", "needs"), rows))
        probes = (each.rpartition(":")[2] for owner in (backend, *backend.modes) for each in owner.probes)
        facts = {
            "Its dtypes are": code(backend.dtypes),
            "Its probes are": code(probes),
            "Its devices are picked by": code(filter(None, [backend.device_env])),
            "Every engine gets": settings(backend.engine_args, backend.env),
            "It is tested on": code(backend.checkpoints),
            "It serves only": code(backend.limits.model_types or ()),
        }
        lines = [f"{start} {rest}." for start, rest in facts.items() if rest]
        by_processor = {"fp8-kv-cache"} if backend.name == "cpu" else set()
        lines += [
            f"It lacks `{name}`: {why}." for name, why in backend.limits.lacks.items() if name not in by_processor
        ]
        lines += [f"It lacks {gap}." for gap in backend.limits.gaps]
        lines += [
            f"It serves {each.trait} models as `{backend.served_as(each).name}` in {code(each.modes)}: {each.reason}."
            for each in backend.fallbacks
        ]
        lines += [f"It gives {each.trait} models {settings({}, each.env)}." for each in backend.provisions if each.env]
        yield "\n".join(f"- {line}" for line in lines)


def shipped_failures():
    yield "The suite ships these faults of vLLM as known failures. [Findings](../findings.md) gives their causes."
    for file in sorted((FIXTURES / "known-failures").glob("*.toml")):
        causes = {}
        for entry in load_known_failures([file]).entries:
            causes.setdefault(entry.reason.removesuffix(" (docs/findings.md)"), []).append(entry)
        rows = [
            (
                reason,
                code(each for entry in own for each in entry.statuses),
                code(str(each.vllm or "all") for each in own),
            )
            for reason, own in causes.items()
        ]
        yield from (f"## {file.name}", table(("fault", "status", "releases"), rows))


def planted_faults():
    yield "The project's tests [plant these faults](../development.md#planting-a-fault) in real vLLM."
    rows = [
        (f"`{each.name}`", each.mechanism, f"{each.model}, {each.mode}", code(each.caught_by), each.public_case)
        for each in FAULTS.values()
    ]
    yield table(("fault", "mechanism", "cell", "must be caught by", "modelled on"), rows)


def pages():
    for write in (requirements, options, models, backends, shipped_failures, planted_faults):
        title = write.__name__.replace("_", " ")
        head = f"# {title.capitalize()}\n\n<!-- Written by `python tests/reference_pages.py`. -->"
        yield FOLDER / f"{title.replace(' ', '-')}.md", "\n\n".join([head, *write()]) + "\n"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
