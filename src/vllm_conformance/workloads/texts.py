"""Builds calls whose prompts are readable text, and whose outputs can be dictated."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from vllm_conformance.core.traffic import Request
from vllm_conformance.core.unsupported import Reason, ruled_out
from vllm_conformance.engine.http.calls import Call
from vllm_conformance.models.vocabulary import Vocabulary
from vllm_conformance.workloads.builder import Workloads

CONVERSING_ROUTES = ("chat", "chat-batch", "responses", "messages")
# vLLM's largest bias, and a step down from it that no honest difference in logits makes up for.
TOP_BIAS, BIAS_STEP = 100.0, 12.0
# Digits, so that no dictated letter is in a prompt, where the penalty would reach it.
PROMPT_LETTERS = "0123456789"


class Tokenizing(Protocol):
    @property
    def vocabulary(self) -> Vocabulary: ...
    def tokenize(self, prompt: str | list[dict[str, str]]) -> tuple[int, ...]: ...


class Texts:
    def __init__(self, workloads: Workloads, reference: Tokenizing) -> None:
        self._workloads, self._reference = workloads, reference

    @property
    def vocabulary(self) -> Vocabulary:
        return self._reference.vocabulary

    def require_any_text(self) -> None:
        if not self.vocabulary.spells_any_text:
            raise ruled_out(Reason.MODEL, "a token for each byte")

    def tokens(self, count: int, apart_from: Collection[int] = ()) -> tuple[int, ...]:
        """Each is whole characters, so that the output's text does not begin inside one."""
        pool = self.vocabulary.whole_characters
        drawn = (pool[index] for index in self._workloads.random.integers(len(pool), size=4 * count + 8))
        return tuple(token for token in drawn if token not in apart_from)[:count]

    def call(self, route: str, length: int, max_tokens: int, stream: bool = False, **settings: Any) -> Call:
        """The prompt has about `length` tokens, and those of the chat template if the route has one."""
        if route not in CONVERSING_ROUTES:
            prompt = self.tokens(length, dict(settings.get("logit_bias", ())))
            return Call(Request(prompt, max_tokens, **settings), route, stream)
        content = "".join(self._workloads.random.choice(list(PROMPT_LETTERS), length))
        messages = [{"role": "user", "content": content}]
        return Call(Request(self._reference.tokenize(messages), max_tokens, **settings), route, stream, messages)

    def in_every_prompt(self, route: str) -> frozenset[int]:
        """The chat template's own tokens. The penalty reaches them, so they cannot be dictated."""
        messages = [{"role": "user", "content": PROMPT_LETTERS}]
        return frozenset(self._reference.tokenize(messages) if route in CONVERSING_ROUTES else ())

    def dictated(self, route: str, *parts: str | int, stream: bool = False, **settings: Any) -> Call:
        """A call that gives these texts and tokens in turn: at most six tokens, all different.

        Each is biased above the next, and once it has been said, the repetition penalty takes it out of the way.
        """
        self.require_any_text()
        script = [
            token for part in parts for token in (self.vocabulary.spelling(part) if isinstance(part, str) else [part])
        ]
        dictation: dict[str, Any] = {
            "max_tokens": len(script),
            "logit_bias": self.ladder(script),
            "repetition_penalty": 50.0,
        }
        call = self.call(route, 3, stream=stream, **dictation | settings)
        if not set(script).isdisjoint(call.request.prompt):
            raise ruled_out(Reason.MODEL, "a chat template that holds no token which the check must dictate")
        return call

    def banning(self, letter: str, next_best: str) -> list[dict[str, Any]]:
        """Settings under which a bad word decides the output; none if vLLM would read the word as another token."""
        banned, other = self.vocabulary.spelling(letter + next_best)
        settings = {"logit_bias": self.ladder([banned, other]), "bad_words": [(banned,)]}
        return [settings] if banned in self._reference.tokenize(letter) else []

    def ladder(self, tokens: Sequence[int]) -> dict[int, float]:
        return {token: TOP_BIAS - BIAS_STEP * rung for rung, token in enumerate(dict.fromkeys(tokens))}
