"""JSON schemas of one keyword each, and requests that tempt a model to break them."""

from __future__ import annotations

import json
import string
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec

from vllm_conformance.core.documents import tomllib
from vllm_conformance.core.paths import FIXTURES
from vllm_conformance.core.traffic import Constraint, Request
from vllm_conformance.workloads.texts import Texts

# In a lure, the end of the output.
END = "$"
CLOSERS = f'{END}"]}}'
# `n` is left out, or a nullable value would be null half of the time.
ALPHABET = (string.ascii_letters + string.digits + string.punctuation).replace("n", "")
ALPHABET_BIAS, CLOSER_BIAS = 25.0, 28.5
MOST_TOKENS = 96


class Keyword(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    name: str
    schema: str
    # Matches some of the schema's documents, written without white space.
    pattern: str
    # What the model is made to prefer, strongest first. Each entry leads to a document that breaks the keyword.
    lures: tuple[str, ...]
    # Also draw documents at random.
    drawn: bool = True

    def places(self) -> Iterator[tuple[str, Constraint]]:
        """The schema by itself, and in each place where a walk over a larger schema could overlook it."""
        schema, pattern = json.loads(self.schema), f"(?:{self.pattern})"
        own = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
        placed: dict[str, tuple[Any, str]] = {
            "alone": (schema, pattern),
            "as a property": (
                {"type": "object", "properties": {"v": schema}, "required": ["v"], "additionalProperties": False},
                rf'\{{"v":{pattern}\}}',
            ),
            "as an item": ({"type": "array", "items": schema, "minItems": 1, "maxItems": 1}, rf"\[{pattern}\]"),
            "in anyOf": ({"anyOf": [schema, {"type": "null"}]}, f"{pattern}|null"),
            "behind $ref": ({"$defs": {"it": schema, **own.get("$defs", {})}, "$ref": "#/$defs/it"}, pattern),
        }
        if "type" in schema:
            placed["nullable"] = (schema | {"type": [schema["type"], "null"]}, pattern)
        for place, (whole, matching) in placed.items():
            yield place, Constraint.schema(own | whole, matching)


@cache
def keyword_groups() -> dict[str, list[Keyword]]:
    tables = tomllib.loads((FIXTURES / "schemas.toml").read_text(encoding="utf-8"))
    return msgspec.convert(tables, dict[str, list[Keyword]])


def tempted(texts: Texts, constraint: Constraint, lure: str = "", **settings: Any) -> Request:
    """The frequency penalty wears a lure off, so that even an output which nothing constrains comes to its end."""
    texts.require_any_text()
    vocabulary = texts.vocabulary

    def tokens(letters: str) -> list[int]:
        return [vocabulary.eos or 0 if letter == END else vocabulary.ids[letter.encode()] for letter in letters]

    straddling = [token for piece, token in vocabulary.ids.items() if len(piece) < 4 and not piece.strip(b'{}[]":,')]
    bias = dict.fromkeys([*vocabulary.spelling(ALPHABET), *straddling[:64]], ALPHABET_BIAS)
    bias |= texts.ladder(tokens(lure + CLOSERS)) if lure else dict.fromkeys(tokens(CLOSERS), CLOSER_BIAS)
    own: dict[str, Any] = {
        "max_tokens": MOST_TOKENS,
        "ignore_eos": False,
        "frequency_penalty": 2.0 if lure else 0.0,
        "logit_bias": bias,
    }
    return Request(texts.tokens(4, bias), structured_outputs=constraint, **own | settings)
