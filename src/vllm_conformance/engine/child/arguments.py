"""Has the installed vLLM's own parser read the user's arguments, before any engine boots."""

from __future__ import annotations

import argparse
import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, get_args

import yaml

from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.facts import GivenArguments
from vllm_conformance.core.spelling import require_known
from vllm_conformance.core.tables import merged, nested, opened
from vllm_conformance.engine.protocol import SortArguments
from vllm_conformance.internals import installed
from vllm_conformance.process.service import Service

_UNSET = object()


class ArgumentService(Service):
    questions = SortArguments

    def answer(self, question: SortArguments) -> GivenArguments:
        fields, given = installed.argument_fields(), GivenArguments()
        reader = _Reader(installed.serve_parser(), fields)
        try:
            for name, value in merged(*(reader.read(*entry) for entry in question.entries)).items():
                if name in fields:
                    _require_nested_names(name, value, fields[name].type)
                (given.engine if name in fields else given.server)[name] = value
        except ValueError as error:
            raise UsageError(str(error)) from None
        return given


class _Reader:
    """vLLM's parser, changed only in that it gives a table where it would give a configuration object."""

    def __init__(self, parser: Any, fields: Mapping[str, Any]) -> None:
        self._parser, self._fields = parser, fields
        self._actions = {action.dest: action for action in parser._actions}
        parser.error = _refuse
        for action in parser._actions:
            action.type = action.type and _giving_plain_values(action.type)

    def read(self, key: str, value: Any) -> dict[str, Any]:
        name, *inner = key.split(".")
        options = (each for action in self._actions.values() for each in action.option_strings)
        if value is None or not any(option.startswith(f"--{name}") for option in options):
            # The offline engine has some arguments that the server lacks.
            names = [each for each in (*self._fields, *self._actions) if each[0] != "_"]
            require_known("engine argument", [name := name.replace("-", "_")], names)
            return dict(nested([name, *inner], value))
        # As vLLM reads a file, a dotted name would lose its value if that is no text.
        written = json.dumps(value) if inner and not isinstance(value, str) else value
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            yaml.safe_dump({key: written}, file)
            file.flush()
            words = self._parser.load_config_file(file.name)
        # Joined, a value that looks like an option stays a value.
        words = ["=".join(words)] if len(words) == 2 else words
        # An option that may be repeated adds to what is there.
        blank = {
            name: None if isinstance(each, argparse._AppendAction) else _UNSET for name, each in self._actions.items()
        }
        try:
            parsed = vars(self._parser.parse_args(words, argparse.Namespace(**blank)))
        except ValueError as error:
            if field := self._fields.get(own := name.replace("-", "_")):
                _require_nested_names(own, nested([own, *inner], opened(value) or value)[own], field.type)
            raise ValueError(f"vLLM refuses the engine argument {name.replace('-', '_')}: {error}") from None
        return {name: parsed[name] for name in blank if parsed[name] not in (_UNSET, None)}


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _giving_plain_values(read: Callable[[str], Any]) -> Callable[[str], Any]:
    def plain(text: str) -> Any:
        parsed = read(text)
        # JSON is YAML, which also reads the 1k that vLLM allows in it.
        return (
            _as_given(yaml.safe_load(text.replace("\t", " ")), parsed) if dataclasses.is_dataclass(parsed) else parsed
        )

    plain.__name__ = getattr(read, "__name__", "")  # argparse names it in a refusal.
    return plain


def _as_given(given: Any, parsed: Any) -> Any:
    """The names that the user gave, with the numbers that vLLM made of them."""
    if isinstance(given, dict):
        values = parsed if isinstance(parsed, dict) else getattr(parsed, "__dict__", {})
        return {name: _as_given(each, values.get(name)) for name, each in given.items()}
    return parsed if isinstance(given, str) and type(parsed) in (int, float) else given


def _require_nested_names(path: str, value: Any, annotation: Any) -> None:
    """The offline engine drops a nested name that it does not know."""
    shape = next(_dataclasses_in(annotation), None)
    if not (shape and isinstance(value, Mapping)):
        return
    fields = shape.__dataclass_fields__
    for name, inner in value.items():
        require_known(f"name in {path}:", [name], fields)
        _require_nested_names(f"{path}.{name}", inner, fields[name].type)


def _dataclasses_in(annotation: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(annotation):
        yield annotation
    for part in get_args(annotation):
        yield from _dataclasses_in(part)
