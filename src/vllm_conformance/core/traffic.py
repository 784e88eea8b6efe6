"""Requests, and what an engine made of them. These cross the process boundary, so they are plain data."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.core.meetings import ADAPTERS, CONSTRAINTS, EMBEDDED, KINDS
from vllm_conformance.core.unsupported import not_from_outside

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
# How many of the likeliest tokens a request asks the logprobs of.
LOGPROBS = 20
# The server's spelling of a logprob of minus infinity.
MASKED = -9999.0
# The finish reason of a request that the engine did not accept.
REFUSED = "refused"


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter as a request names it, and the seed of the weights that it must get."""

    name: str
    id: int
    path: str
    seed: int
    reload: bool = False
    # It changes the output layer too.
    adapts_head: bool = False


@dataclass(frozen=True)
class Constraint:
    """A structured output: a choice, a regular expression or a JSON schema."""

    kind: str
    # What vLLM is given under that name, as JSON.
    given: str
    # Matches outputs that surely satisfy it. For a choice or an expression, it matches no fewer.
    pattern: str = field(repr=False)

    @classmethod
    def choice(cls, *choices: str) -> Constraint:
        return cls("choice", json.dumps(choices), "|".join(map(re.escape, choices)))

    @classmethod
    def regex(cls, pattern: str) -> Constraint:
        return cls("regex", json.dumps(pattern), pattern)

    @classmethod
    def schema(cls, schema: object, pattern: str) -> Constraint:
        return cls("json", json.dumps(schema), pattern)

    def parameters(self) -> dict[str, Any]:
        return {self.kind: json.loads(self.given)}


@dataclass(frozen=True)
class Images:
    """The images of a prompt, which holds a token for each of their features."""

    pngs: tuple[bytes, ...]
    # The prompt as a user gives it, with one marker for each image.
    marked_prompt: tuple[int, ...]

    def __repr__(self) -> str:
        sizes = (struct.unpack(">II", png[16:24]) for png in self.pngs)
        return f"[{', '.join(f'{width}x{height}' for width, height in sizes)}]"


@dataclass(frozen=True)
class Request:
    """One request. Fields from `max_tokens` to `stop` are vLLM's SamplingParams of the same name."""

    prompt: tuple[int, ...]
    max_tokens: int
    min_tokens: int = 0
    ignore_eos: bool = True
    n: int = 1
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: tuple[int, ...] = ()
    allowed_token_ids: tuple[int, ...] = ()
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    # Both hold token sequences here; the engine gets them as text.
    bad_words: tuple[tuple[int, ...], ...] = ()
    stop: tuple[tuple[int, ...], ...] = ()

    adapter: Adapter | None = None
    # The engine step before which the request arrives, and the token count at which it is aborted.
    arrives: int = 0
    abort_after: int | None = None
    structured_outputs: Constraint | None = None
    images: Images | None = None
    # The engine gets these float32 rows in place of the prompt's tokens, of which they are the embeddings.
    embeddings: bytes | None = None
    # vLLM's `kv_transfer_params`, as JSON.
    kv_transfer: str | None = None
    # vLLM's `cache_salt`: only requests with the same one may share a cached prefix.
    salt: str | None = None
    # A refusal is an answer to be judged, and no crash.
    may_be_refused: bool = False

    def __post_init__(self) -> None:
        # A check may give any sequence, or a dict of biases as vLLM takes it.
        for name in _SEQUENCES:
            if not isinstance(value := getattr(self, name), tuple):
                items = value.items() if isinstance(value, dict) else () if value is None else value
                object.__setattr__(self, name, tuple(items))

    def settings(self) -> dict[str, Any]:
        """The fields that differ from a plain greedy request."""
        values = ((spec, getattr(self, spec.name)) for spec in fields(self)[1:])
        return {spec.name: value for spec, value in values if value != spec.default}

    def kinds(self) -> set[str]:
        """The kinds of traffic that it is by itself, as a trigger names them."""
        return {_KINDS.get(name, name.replace("_", "-")) for name in self.settings()}.intersection(KINDS)

    def sampling_parameters(self, spell: Callable[[Sequence[int]], str]) -> dict[str, Any]:
        """The settings as JSON, under vLLM's names. `spell` turns tokens into text."""
        settings = {name: value for name, value in self.settings().items() if name not in _NOT_SAMPLING}
        settings |= {"temperature": self.temperature, "ignore_eos": self.ignore_eos}
        for name, value in settings.items():
            if name in ("bad_words", "stop"):
                settings[name] = list(map(spell, value))
            elif isinstance(value, Constraint):
                settings[name] = value.parameters()
            elif isinstance(value, tuple):
                settings[name] = dict(value) if name == "logit_bias" else list(value)
        return settings

    def token_ids(self) -> set[int]:
        """Every token that the request names."""
        lists = (
            self.prompt,
            self.logprob_token_ids,
            self.allowed_token_ids,
            self.stop_token_ids,
            dict(self.logit_bias),
        )
        return {token for tokens in (*lists, *self.bad_words, *self.stop) for token in tokens}

    def __str__(self) -> str:
        shown = self.settings() | ({"embeddings": "given"} if self.embeddings else {})
        settings = ", ".join(f"{name}={value}" for name, value in shown.items())
        return f"{len(self.prompt)}-token prompt, {settings}"


_KINDS = {"abort_after": "aborts", "adapter": ADAPTERS, "embeddings": EMBEDDED, "structured_outputs": CONSTRAINTS}
_NOT_SAMPLING = ("adapter", "arrives", "abort_after", "images", "embeddings", "kv_transfer", "salt", "may_be_refused")
_SEQUENCES = [spec.name for spec in fields(Request) if str(spec.type).startswith("tuple")]


@dataclass(frozen=True)
class Edge:
    """A request at or past a limit."""

    what: str
    request: Request
    # What it must be served as, if it is served. None if no answer could be right.
    meant: Request | None
    must_be_served: bool = False


@dataclass(frozen=True)
class Logprobs:
    """A row a position. Column 0 is the token that stands there; an id of -1 pads a short row."""

    ids: Ints
    values: Floats

    @classmethod
    def of(cls, positions: Sequence[Mapping[int, float]], tokens: Sequence[int]) -> Logprobs | None:
        """A token without a logprob keeps NaN, so that the checks see the gap."""
        if not positions:
            return None
        ids = np.full((len(positions), 1 + max(map(len, positions))), -1)
        values = np.full(ids.shape, np.nan, np.float32)
        for position, (entries, token) in enumerate(zip(positions, tokens, strict=False)):
            row = {token: np.nan, **entries}
            ids[position, : len(row)] = list(row)
            values[position, : len(row)] = list(row.values())
        return cls(ids, values)


@dataclass(frozen=True)
class Completion:
    request: Request
    # The request's place in its workload.
    row: int
    tokens: tuple[int, ...]
    finish_reason: str | None
    # The engine step that gave each token. Over HTTP, its place in the order of all that was sent and received.
    steps: tuple[int, ...] = ()
    logprobs: Logprobs | None = None
    # These start at the second token, as nothing predicts the first.
    prompt_logprobs: Logprobs | None = None
    cached_tokens: int = 0
    # What the engine made of a prompt with images.
    expanded_prompt: tuple[int, ...] | None = None
    # What a connector wants passed on to the engine that decodes, as JSON.
    kv_transfer: str | None = None

    def __str__(self) -> str:
        return f"request {self.row} ({self.request})"


@dataclass(frozen=True)
class Step:
    seconds: float
    # Requests that were past their first token and got another; requests that still awaited the first.
    decoding: int
    prefilling: int
    # What ran on each rank, if the run was watched.
    signals: tuple[dict[str, int], ...] = ()


@dataclass(frozen=True)
class Run:
    completions: tuple[Completion, ...]
    steps: tuple[Step, ...]
    # How far each of vLLM's counters moved, by metric name.
    counters: dict[str, float] = field(default_factory=dict)

    @property
    def decode_batch_sizes(self) -> set[int]:
        if not self.steps:
            raise not_from_outside()
        return {step.decoding for step in self.steps if not step.prefilling}
