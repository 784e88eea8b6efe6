"""The routes that generate: what each is sent, and how its answer reads as completions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_conformance.core.errors import Nonconformance
from vllm_conformance.core.traffic import REFUSED, Completion, Logprobs
from vllm_conformance.engine.http.calls import Call, Json, Reply

Spell = Callable[[Sequence[int]], str]
# A checkpoint's generation_config.json would fill in whichever of these is left out.
NEUTRAL = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
TOKEN_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
# In a stream, these come in parts. Any other text is sent whole.
GROWING_TEXT = ("text", "content", "reasoning", "reasoning_content", "thinking")


class Route:
    path: str

    def fields(self, call: Call, settings: Json) -> Json:
        raise NotImplementedError

    def logprobs(self, reported: Json) -> list[tuple[float, dict[int, float]]]:
        """For each position, the logprob of its token, and those of the tokens that are listed as the likeliest."""
        raise NotImplementedError

    def join(self, events: Sequence[Json]) -> Json:
        """The whole answer that a client would make of a stream."""
        whole: Json = {}
        choices: dict[int, Json] = {}
        for event in events:
            whole |= {name: value for name, value in event.items() if value is not None}
            for part in event.get("choices") or ():
                renamed = {"message" if name == "delta" else name: value for name, value in part.items()}
                _grow(choices.setdefault(part["index"], {}), renamed)
        return whole | {"choices": [choices[index] for index in sorted(choices)]}


class Completions(Route):
    path = "/v1/completions"

    def fields(self, call: Call, settings: Json) -> Json:
        prompts = [call.request.prompt, *call.more_prompts]
        return {"prompt": prompts if call.more_prompts else prompts[0], **settings, **TOKEN_IDS, **_usage(call)}

    def logprobs(self, reported: Json) -> list[tuple[float, dict[int, float]]]:
        rows = zip(reported["token_logprobs"], reported["top_logprobs"], strict=True)
        return [(own, {_id(name): value for name, value in top.items()}) for own, top in rows]


class Chat(Route):
    path = "/v1/chat/completions"

    def fields(self, call: Call, settings: Json) -> Json:
        count = settings.pop("logprobs", None)
        logprobs = {} if count is None else {"logprobs": True, "top_logprobs": count}
        return {"messages": call.messages, **settings, **logprobs, **TOKEN_IDS, **_usage(call)}

    def logprobs(self, reported: Json) -> list[tuple[float, dict[int, float]]]:
        return [
            (
                row["logprob"],
                {_id(each.get("token_id", each.get("token"))): each["logprob"] for each in row["top_logprobs"]},
            )
            for row in reported["content"]
        ]


class ChatBatch(Chat):
    path = "/v1/chat/completions/batch"


class TokensInAndOut(Chat):
    path = "/inference/v1/generate"

    def fields(self, call: Call, settings: Json) -> Json:
        return {"token_ids": call.request.prompt, "sampling_params": settings, **_usage(call)}


class Responses(Route):
    path = "/v1/responses"

    def fields(self, call: Call, settings: Json) -> Json:
        return {"input": call.messages, "max_output_tokens": settings.pop("max_tokens"), "store": False, **settings}

    def join(self, events: Sequence[Json]) -> Json:
        text = "".join(event["delta"] for event in events if event["type"].endswith("_text.delta"))
        return {**events[-1]["response"], "output": [{"content": [{"text": text}]}]}


class AnthropicMessages(Route):
    path = "/v1/messages"

    def fields(self, call: Call, settings: Json) -> Json:
        kept = {name: settings[name] for name in ("max_tokens", "temperature", "top_k", "top_p")}
        return {"messages": call.messages, **kept}

    def join(self, events: Sequence[Json]) -> Json:
        whole: Json = {"usage": {}}
        for event in events:
            part = event.get("message") or event.get("delta") or {}
            _grow(whole, {"usage": event.get("usage"), **part})
        return whole | {"content": [{"text": (whole.get("thinking") or "") + (whole.get("text") or "")}]}


ROUTES: dict[str, Route] = {
    "completions": Completions(),
    "chat": Chat(),
    "chat-batch": ChatBatch(),
    "generate": TokensInAndOut(),
    "responses": Responses(),
    "messages": AnthropicMessages(),
}


def body_of(call: Call, model: str, spell: Spell) -> Json:
    settings = NEUTRAL | call.request.sampling_parameters(spell)
    fields = {"model": model, "stream": call.stream, **ROUTES[call.route].fields(call, settings), **call.options}
    return {name: value for name, value in fields.items() if value is not None}


def completions_of(reply: Reply, row: int = 0, every_place: bool = False) -> list[Completion]:
    """A completion for each choice, from an answer that holds token ids.

    On some routes vLLM gives the last place among the likeliest to the token that it drew. One requirement looks at
    `every_place`. The others leave that place out, or the one fault would fail them all.
    """
    call, request = reply.call, reply.call.request
    if request.structured_outputs and reply.status == 400 and not reply.is_refused_for_speculation:
        return [Completion(request, row, (), REFUSED)]
    try:
        return list(_completions(reply, row, every_place or call.route == "completions"))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise malformed(call, f"cannot be read ({type(error).__name__}: {error})") from error


def malformed(call: Call, fault: str) -> Nonconformance:
    return Nonconformance("The server's answer is malformed.", f"The server is wrong: {call} {fault}.")


def _completions(reply: Reply, row: int, every_place: bool) -> Iterator[Completion]:
    call, answer = reply.call, reply.answer
    prompts, samples = [call.request.prompt, *call.more_prompts], call.request.n
    choices = sorted(answer["choices"], key=lambda choice: int(choice["index"]))
    indexes = [choice["index"] for choice in choices]
    if indexes != list(range(len(prompts) * samples)) and not reply.cut:
        raise malformed(call, f"has the choices {indexes}, and {len(prompts) * samples} were asked for")
    for choice in choices:
        prompt, tokens = prompts[choice["index"] // samples], tuple(choice["token_ids"] or ())
        if call.messages:  # The server renders the prompt.
            prompt = tuple(answer.get("prompt_token_ids") or prompt)
        request, positions = call.request if call.request.images else replace(call.request, prompt=prompt), []
        for at, (own, top) in enumerate(
            ROUTES[call.route].logprobs(choice["logprobs"]) if choice.get("logprobs") else ()
        ):
            if call.request.logprobs and not every_place:
                request = replace(request, logprobs=call.request.logprobs - 1)
                # The drawn token either has the last place, or follows it.
                follows = len(top) == call.request.logprobs + 1 and at < len(tokens) and tokens[at] in top
                top = dict(sorted(top.items(), key=lambda entry: -entry[1])[: -2 if follows else -1])
            positions.append(top | dict.fromkeys(tokens[at : at + 1], own))
        of_prompt = choice.get("prompt_logprobs") or answer.get("prompt_logprobs") or ()
        rows = [{int(token): entry["logprob"] for token, entry in entries.items()} for entries in of_prompt[1:]]
        yield Completion(
            request,
            row,
            tokens,
            choice.get("finish_reason"),
            (reply.moments[0], *[reply.moments[-1]] * (len(tokens) - 1)),
            Logprobs.of(positions, tokens),
            Logprobs.of(rows, prompt[1:]),
            expanded_prompt=prompt if request.images else None,
        )


def _usage(call: Call) -> Json:
    return {"stream_options": {"include_usage": True}} if call.stream else {}


def _id(token: int | str) -> int:
    return int(str(token).removeprefix("token_id:"))


def _grow(whole: Json, part: Mapping[str, Any]) -> None:
    for name, value in part.items():
        if whole.get(name) is None:
            whole[name] = {} if isinstance(value, dict) else None
        if isinstance(value, dict):
            _grow(whole[name], value)
        elif value is not None:
            grows = whole[name] is not None and (isinstance(value, list) or name in GROWING_TEXT)
            whole[name] = whole[name] + value if grows else value
