"""Holds the user's arguments to the installed vLLM's own parser, before any engine boots."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, get_args

from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.facts import GivenArguments
from vllm_conformance.core.spelling import require_known
from vllm_conformance.engine.environment import shown
from vllm_conformance.engine.http.command import option_words
from vllm_conformance.engine.protocol import SortArguments
from vllm_conformance.internals import installed
from vllm_conformance.process.service import Service


class ArgumentService(Service):
    questions = SortArguments

    def answer(self, question: SortArguments) -> GivenArguments:
        parser, fields = installed.serve_parser(), installed.argument_fields()
        parser.error = _refuse
        actions = {action.dest: action for action in parser._actions}
        given = GivenArguments()
        for name, value in question.arguments.items():
            try:
                require_known("engine argument", [name], [each for each in (*fields, *actions) if each[0] != "_"])
                if name in fields:
                    _require_nested_names(name, value, fields[name].type)
                if name in actions:
                    if value is False and actions[name].const is True:
                        continue  # A switch that is off unless it is named.
                    value = _parsed(parser, name, value)
            except ValueError as error:
                raise UsageError(str(error)) from None
            (given.engine if name in fields else given.server)[name] = value
        return given


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _parsed(parser: Any, name: str, value: Any) -> Any:
    """A plain value as vLLM reads it, so that 32k is a number."""
    try:
        parsed = getattr(parser.parse_args(option_words(name, value)), name)
    except ValueError as error:
        raise ValueError(f"vLLM refuses the engine argument {name}={shown(name, value)}: {error}") from None
    return parsed if isinstance(parsed, int | float | str) else value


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
