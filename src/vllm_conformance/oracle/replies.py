"""Judges a server's answers: their text, endings and usage here, and their tokens by the reference."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from vllm_conformance.core import evidence
from vllm_conformance.core.traffic import Completion, Run
from vllm_conformance.engine.http.calls import Json, Reply
from vllm_conformance.engine.http.routes import completions_of
from vllm_conformance.oracle.assertions import require
from vllm_conformance.oracle.audit import Audited
from vllm_conformance.oracle.processing import Mistake
from vllm_conformance.oracle.reference import Reference
from vllm_conformance.oracle.text import due_ending, is_text_of

# These name an answer, or depend on when it was asked for.
INCIDENTAL = ("id", "request_id", "object", "created", "system_fingerprint", "metrics", "prompt_tokens_details")
# With `echo`, vLLM adds one of these unasked to a whole answer, and the other to a stream.
UNASKED = ("prompt_logprobs", "prompt_token_ids")
# Two servings of a request round differently. A logprob at the wrong position is off by far more.
SAME_LOGPROB = 0.75


def audit_replies(replies: Sequence[Reply], reference: Reference, mistakes: Collection[Mistake] = ()) -> list[Audited]:
    """For replies that hold token ids."""
    judged = []
    for row, reply in enumerate(replies):
        completions = completions_of(reply, row)
        if not reply.cut and all(completion.tokens for completion in completions):
            _require_right(reply, "stream is malformed", _stream_faults(reply))
            for completion, choice in zip(completions, choices_of(reply), strict=True):
                _require_right(reply, "text or ending is wrong", _text_faults(reply, completion, choice, reference))
            _require_right(reply, "usage is wrong", _usage_faults(reply, completions))
            completions = list(map(_without_stop_strings, completions, choices_of(reply)))
        judged += completions
    return reference.audit(Run(tuple(judged), ()), mistakes)


def choices_of(reply: Reply) -> list[Json]:
    return sorted(reply.answer["choices"], key=lambda choice: int(choice["index"]))


def text_of(choice: Json) -> str | None:
    """None on a route that gives no text. A reasoning parser moves some of it to a field of its own."""
    if message := choice.get("message"):
        return str((message.get("reasoning") or "") + (message.get("content") or ""))
    return choice.get("text")


def _require_right(reply: Reply, what: str, faults: Iterator[str]) -> None:
    if fault := next(faults, None):
        require(False, f"The server's {what}.", f"The server is wrong: {reply.call} {fault}.")


def _without_stop_strings(completion: Completion, choice: Json) -> Completion:
    """They have been judged as text. The reference's audit knows only tokens, so to it the length ends the output."""
    request = replace(completion.request, stop=())
    if not isinstance(choice.get("stop_reason"), str):
        return replace(completion, request=request)
    return replace(completion, request=replace(request, max_tokens=len(completion.tokens)), finish_reason="length")


def _text_faults(reply: Reply, completion: Completion, choice: Json, reference: Reference) -> Iterator[str]:
    options, vocabulary, tokens = reply.call.options, reference.vocabulary, completion.tokens
    if not all(0 <= token < len(vocabulary.pieces) for token in tokens):
        return  # The audit says so.
    due, skips = (
        due_ending(completion, options, vocabulary, reference.checkpoint.eos),
        options.get("skip_special_tokens", True),
    )
    if (len(tokens), completion.finish_reason) != (due.length, due.finish_reason):
        yield f"ended by {completion.finish_reason!r} after {tokens}, not by {due.finish_reason!r} after {due.length}"
    if (text := text_of(choice)) is None:
        return
    if choice.get("stop_reason") != due.stop_reason:
        yield f"has the stop_reason {choice.get('stop_reason')!r}, not {due.stop_reason!r}"
    spelt = vocabulary.text(due.spoken, skips)[: due.cut]
    if not (is_text_of(text, due.spoken, vocabulary, skips) if due.cut is None else text == spelt):
        yield f"has the text {text!r}, and its tokens {tokens} make {spelt!r}"


def _usage_faults(reply: Reply, completions: Sequence[Completion]) -> Iterator[str]:
    usage = reply.answer.get("usage")
    if usage is None and reply.call.route == "generate":
        return
    prompt = sum(len(completion.request.prompt) for completion in completions) // reply.call.request.n
    output = sum(len(completion.tokens) for completion in completions)
    due = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    if (found := {name: (usage or {}).get(name) for name in due}) != due:
        yield f"counts {found}, not {due}"


def _stream_faults(reply: Reply) -> Iterator[str]:
    finished: set[int] = set()
    tokens: Counter[int] = Counter()
    for event in reply.events:
        for choice in event.get("choices") or ():
            index = choice["index"]
            if index in finished:
                yield f"goes on with choice {index} after its finish_reason"
            finished |= {index} if choice.get("finish_reason") else set()
            tokens[index] += len(choice.get("token_ids") or ())
            counted = (event.get("usage") or {}).get("completion_tokens")
            if counted not in (None, tokens[index], tokens.total()):
                yield f"counts {counted} tokens in an event, when {tokens[index]} of that choice have come"
    if len({event.get("id") for event in reply.events}) > 1:
        yield "changes its id"


def assert_stream_joins(stream: Reply, whole: Reply) -> None:
    """For two servings of one call whose tokens are beyond doubt."""
    ignored = INCIDENTAL + (UNASKED if stream.call.options.get("echo") else ())
    fault = next(_differences("answer", stream.answer, whole.answer, ignored), None)
    require(
        not fault, "A stream does not join to the whole answer.", f"The server is wrong: in {stream.call}, {fault}."
    )
    evidence.witness("the answer came in parts", stream.events)


def _differences(path: str, streamed: Any, whole: Any, ignored: Collection[str]) -> Iterator[str]:
    if isinstance(streamed, dict) and isinstance(whole, dict):
        # Which tokens are the likeliest may differ by rounding.
        for name in sorted((streamed.keys() | whole.keys()) - {*ignored, "top_logprobs"}):
            yield from _differences(f"{path}.{name}", streamed.get(name), whole.get(name), ignored)
        ours, theirs = (len(each.get("top_logprobs") or ()) for each in (streamed, whole))
        if ours != theirs:
            yield f"{path}.top_logprobs has {ours} entries, and the whole answer's has {theirs}"
    elif isinstance(streamed, list) and isinstance(whole, list) and len(streamed) == len(whole) and not _flat(whole):
        for index, pair in enumerate(zip(streamed, whole, strict=True)):
            yield from _differences(f"{path}[{index}]", pair[0], pair[1], ignored)
    elif isinstance(streamed, float) and isinstance(whole, float):
        if not abs(streamed - whole) <= SAME_LOGPROB:
            yield f"{path} is {streamed:.3g}, and the whole answer has {whole:.3g}"
    elif streamed != whole and not (streamed in (None, "", []) and whole in (None, "", [])):
        yield f"{path} is {streamed!r:.300}, and the whole answer has {whole!r:.300}"


def _flat(values: list[Any]) -> bool:
    return all(isinstance(value, int | str) for value in values)
