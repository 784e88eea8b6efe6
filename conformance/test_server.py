"""`vllm serve`, with its own processes and scheduling and with nothing patched, gives what the reference gives."""

import json
import re
import time
import uuid
from dataclasses import replace

from vllm_conformance.api import (
    Call,
    Constraint,
    Feature,
    Mistake,
    Reason,
    Request,
    Setup,
    Stage,
    assert_distributed_right,
    assert_each_distributed_right,
    assert_seeds_repeat,
    assert_served_right,
    assert_stream_joins,
    audit_replies,
    bad_requests,
    breach,
    choices_of,
    completions_of,
    features,
    is_text_of,
    measure,
    note,
    odd_requests,
    require,
    requirement,
    ruled_out,
    scenes,
    search_beams,
    text_of,
    witness,
    witness_exposes,
)

SERVER = features.SERVER
TEXT_ROUTES = ("completions", "chat")
TOKEN_ROUTES = (*TEXT_ROUTES, "generate")
HOT = {"temperature": 2.0}
BOTH_WAYS = (False, True)
# How long a server may take to notice that its clients have gone.
ABORT_SECONDS = 20
SEARCHES = 20


def assert_answered_right(server, reference, calls, *mistakes):
    audit = audit_replies(server.send(calls), reference, mistakes)
    assert_served_right(audit)
    # Without a cut-off no token is ruled out, however unlikely a lost field has made it.
    assert_each_distributed_right(audit)
    witness_exposes(audit, mistakes)
    return audit


@requirement("concurrent", variants=TOKEN_ROUTES, setup=SERVER)
def test_concurrent(engine, server, reference, workloads, texts, variant):
    """Among streams and whole answers that come and go, each MUST have the right tokens, logprobs, text and usage."""
    lengths = (1, 7, 130, 30, min(260, engine.facts.max_length - 80), 3)
    rows = [{}, {"temperature": 1.0, "top_k": 5}, {"frequency_penalty": -0.5}, {"repetition_penalty": 1.3}, {}]
    calls = []
    for row in range(30):
        stream = row % 4 != 1
        settings = workloads.logprobs("tokens" if row % 7 == 3 else "logprobs", prompt=not stream) | rows[row % 5]
        calls.append(texts.call(variant, lengths[row % 6], 6 + row % 4 * 6, stream, arrives=row // 3, **settings))
    spans = [entry.completion.steps for entry in assert_answered_right(server, reference, calls)]
    witness("requests were under way together", max(sum(a[0] < b[0] < a[-1] for a in spans) for b in spans) >= 4)


def sampling_fields(workloads, texts, eos):
    """Each of these leads to tokens that its absence, or another value, would not."""
    one, two, *few = texts.tokens(6)
    fields = [
        *({**HOT, **own} for own in ({"top_k": 2}, {"top_p": 0.03}, {"min_p": 0.7})),
        {"repetition_penalty": 0.6},
        {"presence_penalty": -2.0, "frequency_penalty": 0.3},
        # A trained model may never repeat itself in so short an output, unless it has only a few tokens to choose from.
        {"logit_bias": dict.fromkeys(few, 60.0), "presence_penalty": -2.0, "frequency_penalty": 2.0},
        {"frequency_penalty": -2.0},
        {"logit_bias": {one: 5.0, two: 4.5}},
        {"logit_bias": {one: 60.0}, "stop_token_ids": (one,), "min_tokens": 3},
        {"logit_bias": {eos: 60.0}},
        {"logit_bias": {eos: 60.0}, "ignore_eos": False, "min_tokens": 2},
        {"max_tokens": 1},
        {"logprobs": 0},
        {"logprobs": 1},
    ]
    fields += texts.banning("q", "z") if texts.vocabulary.spells_any_text else []
    return fields + ([{"allowed_token_ids": few}] if workloads.allows("allowed-token-ids") else [])


def assert_seeded_calls_repeat(engine, reference, calls):
    """No more go at once than fit a step, as a seeded prompt that is split is for `scheduling.chunked-seed`."""
    longest = max(len(call.request.prompt) for call in calls)
    size = max(1, (engine.facts.prefill_chunk or longest * len(calls)) // longest)
    groups = [calls[start : start + size] for start in range(0, len(calls), size)]
    first, again = (
        [entry for group in groups for entry in assert_answered_right(engine.server, reference, group)]
        for _ in range(2)
    )
    assert_seeds_repeat(first, again)


@requirement("fields", variants=TOKEN_ROUTES, setup=SERVER)
def test_fields(engine, server, reference, workloads, texts, variant):
    """Every sampling field MUST reach the engine with the value that was sent, zero included."""
    rows = sampling_fields(workloads, texts, next(iter(reference.checkpoint.eos), 0))
    calls = [
        texts.call(variant, 5, stream=stream, **{"max_tokens": 16, **workloads.logprobs(), **own})
        for own in rows
        for stream in BOTH_WAYS
    ]
    assert_answered_right(server, reference, calls, Mistake.NO_PROCESSING, Mistake.PRESENCE_GROWS)
    warmths = [texts.call(variant, 3, 24, temperature=each) for each in (0.5, 1.6) * 12]
    assert_distributed_right(assert_answered_right(server, reference, warmths))
    if workloads.allows("seeds"):
        seeded = [
            texts.call(variant, 3, 5, temperature=1.0, seed=seed % 8, **workloads.logprobs()) for seed in range(24)
        ]
        assert_seeded_calls_repeat(engine, reference, seeded)
        # A test for a seed's presence easily takes 0 for none, which so few requests in the whole would hide.
        zeros = [replace(call, request=replace(call.request, seed=0)) for call in seeded]
        assert_seeded_calls_repeat(engine, reference, zeros)


@requirement("likeliest", variants=TOKEN_ROUTES, setup=SERVER)
def test_likeliest(server, reference, texts, variant):
    """The tokens that are listed as the likeliest MUST be those, even when another one was drawn."""
    counts = [(count, stream) for count in (1, 2, 5) for stream in BOTH_WAYS * 6]
    replies = server.send([texts.call(variant, 4, 1, stream, logprobs=count, **HOT) for count, stream in counts])
    completions = [done for reply in replies for done in completions_of(reply, every_place=True)]
    exact, rounded = reference.next_logprobs([done.request.prompt for done in completions])
    shown = False
    for reply, done, row, noise in zip(replies, completions, exact, abs(rounded - exact).max(axis=1), strict=True):
        ranked = sorted(row, reverse=True)
        due = set((row > ranked[done.request.logprobs] + 4 * noise).nonzero()[0].tolist())
        missing = due - set(done.logprobs.ids[0].tolist() if done.logprobs else ())
        require(
            not missing,
            "A token is missing from the list of the likeliest.",
            f"The server is wrong: {reply.call} drew token {done.tokens[0]}, and does not list {sorted(missing)}.",
        )
        shown |= len(due) == done.request.logprobs and done.tokens[0] not in due
    witness("a token was drawn from outside the likeliest, which were clear of ties", shown)


@requirement("samples", variants=TOKEN_ROUTES, setup=SERVER)
def test_samples(server, reference, workloads, texts, variant):
    """With `n` above 1, or several prompts, every choice MUST come back under its own index, whenever it stops."""
    calls = []
    for stream in BOTH_WAYS * 3:
        stop, *others = dict.fromkeys(texts.tokens(6))
        bias = dict.fromkeys((stop, *others), 60.0)
        settings = {"n": 4, "logit_bias": bias, "stop_token_ids": (stop,), **HOT, **workloads.logprobs()}
        call = texts.call(variant, 5, 12, stream, **settings)
        calls += (
            [call, replace(call, more_prompts=(texts.tokens(2), texts.tokens(9)))]
            if variant == "completions"
            else [call]
        )
    audit = assert_answered_right(server, reference, calls)
    lengths = [
        {len(entry.completion.tokens) for entry in audit if entry.completion.row == row} for row in range(len(calls))
    ]
    witness("samples stopped at different steps", any(len(each) > 1 for each in lengths))


@requirement("text", variants=TEXT_ROUTES, setup=SERVER)
def test_text(server, reference, texts, variant):
    """The text MUST be that of the tokens, with characters that span several, and end where its first stop says."""
    calls = [replace(call, stream=stream) for call in scenes(texts, variant) for stream in BOTH_WAYS]
    outputs = [entry.completion.tokens for entry in assert_answered_right(server, reference, calls)]
    witness("a character spanned several tokens", texts.vocabulary.spelling("x€y") in outputs)


AS_TEXT = {"return_token_ids": None, "return_tokens_as_token_ids": None}
STREAM_OPTIONS = {
    "plain": [
        {},
        AS_TEXT,
        {"stream_interval": 3},
        {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    ],
    "logprobs": [{}, AS_TEXT, {"stream_interval": 3}],
    "echo": [{"echo": True}, {"echo": True, **AS_TEXT}],
}


@requirement(
    "stream",
    variants=[f"{route}-{kind}" for route in TEXT_ROUTES for kind in STREAM_OPTIONS],
    setup=SERVER,
)
def test_stream(server, reference, workloads, texts, variant):
    """A stream MUST join to the whole answer in every field, under each option."""
    route, kind = variant.split("-")
    calls = scenes(texts, route)
    if kind == "logprobs" or (variant == "completions-echo" and workloads.allows("prompt-logprobs")):
        counted = [replace(call, request=replace(call.request, logprobs=row % 3)) for row, call in enumerate(calls)]
        calls = counted if kind == "logprobs" else [*calls[:8], *counted[:8]]
    if variant == "completions-echo":
        calls += [call.with_options(max_tokens=0) for call in calls[::8]]
    if variant == "chat-echo":
        begun = {"role": "assistant", "content": "12"}
        options = {"continue_final_message": True, "add_generation_prompt": False}
        calls = [replace(call, messages=[*call.messages, begun]).with_options(**options) for call in calls[:8]]
    for options in STREAM_OPTIONS[kind]:
        whole = server.send([call.with_options(**options | {"stream_options": None}) for call in calls])
        streams = server.send([replace(call, stream=True).with_options(**options) for call in calls])
        for stream, answer in zip(streams, whole, strict=True):
            assert_stream_joins(stream, answer)
        if kind != "echo" and "return_token_ids" not in options:
            assert_served_right(audit_replies(streams, reference))


@requirement("prompts", setup=SERVER)
def test_prompts(server, reference, texts):
    """A text or a conversation MUST become the tokens that Transformers makes of it, and `echo` MUST give it back."""
    texts.require_any_text()
    text = " Grüße,\n 12 € — tea\t😀 "
    call = Call(Request(reference.tokenize(text), 4)).with_options(prompt=text)
    last = Call(Request(call.request.prompt[-3:], 4)).with_options(
        prompt=text, truncate_prompt_tokens=3, add_special_tokens=False
    )
    calls = [call, last]
    if texts.vocabulary.has_chat_template and not server.arguments.keys() & {
        "chat_template",
        "default_chat_template_kwargs",
    }:
        messages = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
        calls.append(Call(Request(reference.tokenize(messages), 4), "chat", messages=messages))
    replies = server.send(calls)
    for reply in replies:
        made = tuple(reply.answer.get("prompt_token_ids") or choices_of(reply)[0].get("prompt_token_ids") or ())
        require(
            made == reply.call.request.prompt,
            "The server made other tokens of a prompt.",
            f"The server is wrong: {reply.call} has the prompt {made}, not {reply.call.request.prompt}.",
        )
    assert_served_right(audit_replies(replies, reference))
    [echoed] = server.send([texts.dictated("completions", "QZ").with_options(prompt=text, echo=True, **AS_TEXT)])
    said = text_of(choices_of(echoed)[0])
    require(said == f"{text}QZ", "The server's text or ending is wrong.", f"With echo it gave {said!r} for {text!r}.")


def said_by(reply):
    """The text, the prompt's length, the output's length, and whether the limit on that ended it."""
    answer, route = reply.answer, reply.call.route
    if route == "chat-batch":
        return [(text_of(choice), None, None, choice["finish_reason"] == "length") for choice in choices_of(reply)]
    parts = (
        answer["content"] if route == "messages" else [part for item in answer["output"] for part in item["content"]]
    )
    cut_short = answer.get("stop_reason") == "max_tokens" or answer.get("status") == "incomplete"
    text = "".join(part.get("text") or part.get("thinking") or "" for part in parts)
    return [(text, answer["usage"]["input_tokens"], answer["usage"]["output_tokens"], cut_short)]


def repeats_nothing(done):
    """Then a repetition penalty in the checkpoint's defaults, which not every route can turn off, changes nothing."""
    return len(set(done.tokens) - set(done.request.prompt)) == len(done.tokens)


@requirement("route", variants=["chat-batch", "responses", "messages"], setup=SERVER)
def test_route(server, reference, workloads, texts, variant):
    """This route MUST give a conversation the text, usage and ending that the chat route gives it, streamed or not."""
    calls = [texts.call("chat", 3 + row, 1 + row % 4, ignore_eos=False, **workloads.logprobs()) for row in range(32)]
    # This route shows no tokens, so only outputs that rounding cannot change are compared.
    clear = [
        (call, entry.completion)
        for call, entry in zip(calls, assert_answered_right(server, reference, calls), strict=True)
        if entry.is_clear and repeats_nothing(entry.completion)
    ]
    witness("some outputs were clear of ties", clear)
    asked = [replace(call, route=variant, request=replace(call.request, logprobs=None)) for call, _ in clear]
    if variant == "chat-batch":
        clear = [(call, done) for call, done in clear if call.request.max_tokens == clear[0][0].request.max_tokens]
        asked = [asked[0].with_options(messages=[call.messages for call, _ in clear], stream=None)]
    else:
        asked, clear = [replace(call, stream=stream) for stream in BOTH_WAYS for call in asked], clear * 2
    said = [(reply.call, each) for reply in server.send(asked) for each in said_by(reply)]
    require(
        len(said) == len(clear),
        "The route answers otherwise than the chat route.",
        f"It gave {len(said)} answers for {len(clear)}.",
    )
    added = len(reference.tokenize(""))
    for (call, (text, prompt, output, cut_short)), (_, done) in zip(said, clear, strict=True):
        by_length = done.finish_reason == "length"
        counts = (len(done.request.prompt), len(done.tokens))
        require(
            not added or prompt != counts[0] + added,
            "The route adds the tokenizer's special tokens to those of the chat template.",
            f"The server is wrong: {call} has {prompt} tokens in, and the template makes {counts[0]}.",
            error=added,
            limit=0,
        )
        require(
            is_text_of(text, done.tokens, texts.vocabulary)
            and cut_short == by_length
            and (prompt, output) in (counts, (None, None)),
            "The route answers otherwise than the chat route.",
            f"The server is wrong: {call} has {text!r}, {prompt} tokens in and {output} out; cut short: {cut_short}.",
            f"The chat route gave {texts.vocabulary.text(done.tokens)!r}, {counts} and {done.finish_reason!r}.",
        )


# A server shows neither of these, so the answers that their checks demand are the proof.
TOOLS = Feature("tools", {"tool_call_parser": "hermes", "enable_auto_tool_choice": True}, lambda facts: True)
DETAILS = Feature("usage-details", {"enable_prompt_tokens_details": True}, lambda facts: True)
ARGUMENTS = {
    "type": "object",
    "properties": {"unit": {"enum": ["€", 'a"b']}, "exact": {"type": "boolean"}},
    "required": ["unit", "exact"],
    "additionalProperties": False,
}


def json_objects_in(text):
    return [json.loads(each) for each in re.findall(r"\{[^{}]*\}", text)]


def called(reply):
    """The name and the arguments. A stream gives them in parts."""
    parts = [each["function"] for each in choices_of(reply)[0]["message"].get("tool_calls") or ()]
    return tuple("".join(part.get(key) or "" for part in parts) for key in ("name", "arguments"))


@requirement("tool-call", setup=Setup.of([TOOLS], served=True, reads_text=True))
def test_tool_call(server, texts):
    """A forced tool call MUST have the tool's name and arguments that fit its schema, streamed or not."""
    tools = [
        {"type": "function", "function": {"name": name, "parameters": ARGUMENTS, "strict": True}}
        for name in ("other", "convert")
    ]
    forced = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "convert"}}}
    # A grammar may allow blanks without end.
    blanks = {token: -100.0 for token, piece in enumerate(texts.vocabulary.pieces) if piece.isspace()}
    settings = {"ignore_eos": False, "logit_bias": dict(list(blanks.items())[:100])}
    calls = [texts.call("chat", 3 + row, 200, **settings).with_options(**forced) for row in range(4)]
    replies = server.send([replace(call, stream=stream) for call in calls for stream in BOTH_WAYS])
    completions = [done for row, reply in enumerate(replies) for done in completions_of(reply, row)]
    witness("the calls were answered", completions)
    for reply, done in zip(replies, completions, strict=True):
        (name, arguments), spoken = called(reply), texts.vocabulary.text(done.tokens)
        fault = breach(Constraint.schema(ARGUMENTS, ""), arguments.encode())
        require(
            name == "convert" and not fault and json.loads(arguments) in json_objects_in(spoken),
            "A forced tool call is wrong.",
            f"The server is wrong: {reply.call} calls {name!r} with {arguments!r}, and its tokens make {spoken!r}.",
        )


@requirement("cached-tokens", variants=TEXT_ROUTES, setup=Setup.of([DETAILS], served=True, reads_text=True))
def test_cached_tokens(engine, server, texts, variant):
    """Where the usage has details, they MUST count the cached tokens: none at first, and whole blocks after."""
    engine.require_enabled("prefix-caching")
    block = engine.facts.block_size
    for stream in BOTH_WAYS:
        call = texts.call(variant, 2 * block + 4, 2, stream).with_options(cache_salt=uuid.uuid4().hex)
        if len(call.request.prompt) + 2 > engine.facts.max_length:
            raise ruled_out(Reason.SIZE, f"a prompt that crosses two blocks of {block} tokens")
        details = [server.send([call])[0].answer["usage"].get("prompt_tokens_details") or {} for _ in range(2)]
        first, again = (each.get("cached_tokens") for each in details)
        require(
            first == 0 and again in range(block, len(call.request.prompt), block),
            "The server's usage is wrong.",
            f"The server is wrong: {call} counts {first} cached tokens, and {again} when it is sent again.",
        )
    witness("a prompt came from the cache", again)


@requirement("beam-search", variants=TEXT_ROUTES, setup=SERVER)
def test_beam_search(server, reference, texts, variant):
    """Beam search MUST return the reference's beams, the best first, and their text without special tokens."""
    if reference.logprobs_mode.endswith("logits"):
        raise ruled_out(Reason.ARGUMENTS, "beam search, which adds up whatever `logprobs_mode` gives")
    width, vocabulary = 3, texts.vocabulary

    def searching(call, depth, **settings):
        request = replace(call.request, max_tokens=depth, n=width, temperature=1.0, **settings)
        return replace(call, request=request).with_options(use_beam_search=True, length_penalty=0.0)

    # No field steers a beam, so look for prompts that lead to special tokens by themselves.
    candidates = [texts.call(variant, 1 + row % 5, 1) for row in range(max(SEARCHES, 2**20 // len(vocabulary.pieces)))]
    logprobs, _ = reference.next_logprobs([call.request.prompt for call in candidates])
    leads = [(call, *row.argsort()[:-3:-1], row) for call, row in zip(candidates, logprobs, strict=True)]
    special = [
        (call, best)
        for call, best, second, row in leads
        if best in vocabulary.specials and row[best] - row[second] > 0.3
    ]
    note(f"{min(len(special), 3)} searches ended on a special token")
    calls = [searching(call, 3) for call in candidates[:SEARCHES]] + [searching(call, 1) for call, _ in special[:3]]
    sure = 0
    for reply in server.send(calls):
        completions = completions_of(reply)
        beams = search_beams(reference, completions[0].request.prompt, width, reply.call.request.max_tokens)
        fault = beams.fault([done.tokens for done in completions])
        require(not fault, "Beam search returned the wrong beams.", f"The server is wrong: {reply.call} {fault}.")
        for done, choice in zip(completions, choices_of(reply), strict=True):
            text = text_of(choice)
            require(
                any(is_text_of(lead + text, done.tokens, vocabulary) for lead in ("", " ")),
                "A beam's text is wrong.",
                f"The server is wrong: {reply.call} has the text {text!r} for {vocabulary.text(done.tokens)!r}.",
            )
        sure += len(beams.sure)
    witness("some beams were clear of ties", sure)
    for reply in server.send(
        [searching(call, 3, ignore_eos=False) for call, best in special if best == vocabulary.eos][:2]
    ):
        first = choices_of(reply)[0]
        require(
            (text_of(first), first["finish_reason"]) == ("", "stop"),
            "Beam search returned the wrong beams.",
            f"The server is wrong: the best beam of {reply.call} ends at once, and it gave {text_of(first)!r}.",
        )


@requirement("disconnect", variants=["stream", "whole"], setup=SERVER)
def test_disconnect(engine, server, reference, workloads, texts, variant):
    """When clients hang up, their requests MUST stop and their blocks be freed, and their neighbours MUST be right."""
    before, longest = server.metrics(), min(engine.facts.max_length, 4096) - 8
    # A whole answer shows no progress, so a neighbour's stream must have room to say when to hang up.
    if not (count := min(6, engine.facts.max_sequences - (variant == "whole"))):
        raise ruled_out(Reason.SIZE, "a batch of 2 sequences")
    leaving = [texts.call("completions", 8, longest, variant == "stream", abort_after=6 + row) for row in range(count)]
    staying = [
        texts.call("completions", 5 + row, 24, True, arrives=3 * row, **workloads.logprobs()) for row in range(6)
    ]
    replies = server.send([*leaving, *staying])
    assert_served_right(audit_replies(replies[len(leaving) :], reference))
    witness("the clients hung up in mid-answer", all(reply.cut for reply in replies[: len(leaving)]))
    gauges = ("vllm:num_requests_running", "vllm:kv_cache_usage_perc")
    if not before.keys() >= {*gauges, "vllm:generation_tokens"}:
        raise ruled_out(Reason.REFUSED, "its metrics, which alone say whether a request has stopped")
    deadline, polls, now = time.monotonic() + ABORT_SECONDS, 0, {}
    while time.monotonic() < deadline and not (now and all(now[name] <= before[name] + 1e-9 for name in gauges)):
        # The gauges move only when the engine steps.
        polls += len(server.send([texts.call("completions", 2, 1)]))
        time.sleep(0.1)
        now = server.metrics()
    made = now["vllm:generation_tokens"] - before["vllm:generation_tokens"] - 24 * len(staying) - polls
    measure("tokens made for clients that had gone", made)
    require(
        made < longest * len(leaving) / 2 and now[gauges[0]] <= before[gauges[0]],
        "A request went on after its client had gone.",
        f"The server is wrong: it made {made:.0f} tokens for {len(leaving)} clients that left within 12 each.",
    )
    require(
        now[gauges[1]] <= before[gauges[1]] + 1e-9,
        "Blocks stay in use after their client has gone.",
        f"The server is wrong: {now[gauges[1]]:.2%} of the cache is in use, and {before[gauges[1]]:.2%} was before.",
    )


@requirement("bad-request", setup=SERVER, stage=Stage.MAY_END_ENGINE)
def test_bad_request(engine, server, reference, workloads, texts):
    """A bad request MUST get a status in the 400s, and no request may take the engine or its neighbours down."""
    bad, odd = bad_requests(workloads.vocabulary, engine.facts.max_length), odd_requests(workloads.vocabulary)
    good = texts.call("completions", 4, 4)
    calls = {name: good.with_options(**options) for name, options in (bad | odd).items()}
    calls |= {
        "a body that is not JSON": replace(good, raw=b'{"prompt": '),
        "a body that is not UTF-8": replace(good, raw=b"\xff"),
    }
    wrong, neighbours = {}, []
    for name, call in calls.items():
        for stream in BOTH_WAYS:
            reply, neighbour = server.send([replace(call, stream=stream), texts.call("completions", 4, 4, True)])
            neighbours.append(neighbour)
            if not (400 <= reply.status < 500 or (name in odd and reply.status == 200)):
                wrong[name] = f"For {name}, it gave {reply.status}: {reply.body!r:.200}"
    assert_served_right(audit_replies(neighbours, reference))
    # One line, so that a known failure that quotes it cannot hide another request.
    require(not wrong, f"A bad request was not refused with a 4xx: {', '.join(wrong)}.", *wrong.values())
