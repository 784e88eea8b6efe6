"""Faults of the server. Those of its front end are planted in a running one, which is asked as an endpoint."""

import asyncio
from functools import partial

from planted_faults import catalogue
from planted_faults.catalogue import ENDPOINT
from planted_faults.patching import SAMPLER, after, around, before
from planted_faults.recompile import scale_logits

fault, variant = (partial(declare, mode=ENDPOINT) for declare in (catalogue.fault, catalogue.variant))

ENGINE = "vllm.v1.engine.async_llm:AsyncLLM"
OUTPUT = "vllm.v1.engine.output_processor:RequestState._new_completion_output"
DETOKENIZER = "vllm.v1.engine.detokenizer"
COMPLETIONS = "vllm.entrypoints.openai.completion"
CHAT = "vllm.entrypoints.openai.chat_completion"
TEXT_ROUTES = ("completions", "chat")


def on(name, routes=(*TEXT_ROUTES, "generate")):
    return [f"server.{name.format(route)}" for route in routes]


def before_each_request(act):
    """Call the decorated function with each request's sampling parameters, whichever route it came by."""
    before(f"{ENGINE}.generate")(lambda engine, prompt, params, *args: act(params))


def is_streamed(params):
    return params.output_kind.name == "DELTA"


@fault("answers-cross-under-load", *on("concurrent-{}"))
def answers_cross_under_load():
    """When six requests get a token in one step, two of them get each other's."""

    @before("vllm.v1.engine.output_processor:OutputProcessor.process_outputs")
    def _(processor, outputs, *args):
        if len(outputs) >= 6:
            outputs[0].new_token_ids, outputs[1].new_token_ids = outputs[1].new_token_ids, outputs[0].new_token_ids


@variant("min-p-not-passed-on", lambda params: {"min_p": 0.0}, *on("fields-{}"))
@variant("bias-lost-among-samples", lambda params: {"logit_bias": None} if params.n > 1 else {}, *on("samples-{}"))
@variant("seed-0-taken-for-none", lambda params: {"seed": params.seed or None}, "server.fields-chat")
@variant("temperature-capped", lambda params: {"temperature": min(params.temperature, 1.0)}, "server.fields-generate")
@variant(
    "penalties-swapped-in-streams",
    lambda params: {"presence_penalty": params.frequency_penalty} if is_streamed(params) else {},
    "server.fields-completions",
)
@variant(
    "constraint-lost-in-streams",
    lambda params: {"structured_outputs": None} if is_streamed(params) else {},
    *(f"structured.server-{route}" for route in TEXT_ROUTES),
)
def field_changed(changes):
    """A field reaches the engine with another value than the one that was sent."""

    @before_each_request
    def _(params):
        for name, value in changes(params).items():
            setattr(params, name, value)
        params.__dict__.pop("sampling_type", None)


@fault("likeliest-token-left-out", "server.likeliest-completions")
def likeliest_token_left_out():
    """A drawn token takes the place of the likeliest one."""

    @after(OUTPUT)
    def _(output, *args):
        for token, row in zip(output.token_ids, output.logprobs or (), strict=False):
            for other in [other for other, entry in row.items() if entry.rank == 1 and other != token]:
                del row[other]


@fault("early-sample-lost", *on("samples-{}"), public_case="52398")
def early_sample_lost():
    """A sample that stops before its siblings is left out of the whole answer."""

    @after("vllm.v1.engine.parallel_sampling:ParentRequest.get_outputs")
    def _(result, *args):
        outputs, _finished = result
        longest = max((len(output.token_ids) for output in outputs), default=0)
        outputs[:] = [output for output in outputs if len(output.token_ids) == longest]


@fault("tokens-decoded-one-by-one", *on("text-{}", TEXT_ROUTES))
def tokens_decoded_one_by_one():
    """Each token becomes text by itself, so a character of several tokens is lost."""

    @around(f"{DETOKENIZER}:FastIncrementalDetokenizer.decode_next")
    def _(original, detokenizer, token):
        return detokenizer.tokenizer.decode([token], skip_special_tokens=detokenizer.skip_special_tokens)


@fault("stop-string-leaks", *on("stream-{}-plain", TEXT_ROUTES), *on("stream-{}-echo", TEXT_ROUTES))
def stop_string_leaks():
    """A stream holds nothing back, so the start of a stop string is sent."""

    @after(f"{DETOKENIZER}:BaseIncrementalDetokenizer.__init__")
    def _(_, detokenizer, *args):
        detokenizer.stop_buffer_length = 0


@fault("streamed-logprobs-lose-their-text", *on("stream-{}-logprobs", TEXT_ROUTES))
def streamed_logprobs_lose_their_text():
    """In a stream, a logprob's token is named by the text that was sent with it, which may have been held back."""

    @after(OUTPUT)
    def _(output, state, *args):
        if state.output_kind.name == "DELTA" and output.logprobs:
            output.logprobs[-1][output.token_ids[-1]].decoded_token = output.text


@fault("prompt-is-stripped", "server.prompts")
def prompt_is_stripped():
    """A prompt loses the white space around it."""

    @before(f"{COMPLETIONS}.serving:OpenAIServingCompletion.create_completion")
    def _(serving, request, *args):
        request.prompt = request.prompt.strip() if isinstance(request.prompt, str) else request.prompt


@fault("batch-limit-off-by-one", "server.route-chat-batch")
def batch_limit_off_by_one():
    """The route for several conversations asks the engine for a token too many."""
    around(f"{CHAT}.batch_serving:get_max_tokens")(lambda original, *args, **kwargs: original(*args, **kwargs) + 1)


@variant(
    "responses-limit-off-by-one",
    "vllm.entrypoints.openai.responses.protocol:ResponsesRequest.to_sampling_params",
    "server.route-responses",
)
@variant(
    "messages-limit-off-by-one", f"{CHAT}.protocol:ChatCompletionRequest.to_sampling_params", "server.route-messages"
)
def limit_off_by_one(target):
    """One route asks the engine for a token too many."""

    @after(target)
    def _(converted, request, *args):
        if not getattr(request, "return_token_ids", False):
            converted.max_tokens += 1


@fault("beam-text-keeps-special-tokens", "server.beam-search-completions", public_case="56209")
def beam_text_keeps_special_tokens():
    """A beam's text is decoded with its special tokens."""

    @after(f"{COMPLETIONS}.protocol:CompletionRequest.to_beam_search_params")
    def _(params, *args):
        params.skip_special_tokens = False


@fault("beams-forget-their-score", *on("beam-search-{}", TEXT_ROUTES))
def beams_forget_their_score():
    """A beam is scored by its last token alone."""

    @around("vllm.entrypoints.generate.beam_search.online:BeamSearchSequence")
    def _(original, **fields):
        last = fields["logprobs"][-1].get(fields["tokens"][-1]) if fields["logprobs"] else None
        return original(**fields | ({"cum_logprob": last.logprob} if last else {}))


@fault("abort-not-passed-on", "server.disconnect-stream", "server.disconnect-whole")
def abort_not_passed_on():
    """The engine is never told that a client has gone."""
    around(f"{ENGINE}.abort")(lambda original, *args, **kwargs: asyncio.sleep(0))


@fault("bad-value-is-a-server-error", "server.bad-request")
def bad_value_is_a_server_error():
    """A value out of its range raises an error that the server takes for its own."""

    @around("vllm.sampling_params:SamplingParams._verify_args")
    def _(original, params):
        if params.top_p == 0:
            raise ZeroDivisionError("planted")
        return original(params)


def kind_of(params):
    marks = {"logprobs": params.logprobs, "penalties": params.presence_penalty, "sampled": params.temperature}
    return next((kind for kind, value in marks.items() if value), "plain")


@variant("first-of-a-kind-waits", False, *(f"latency.first-{kind}" for kind in ("plain", "sampled", "penalties")))
@variant(
    "first-long-prompt-waits",
    True,
    *(f"latency.later-{kind}" for kind in ("plain", "sampled", "penalties", "logprobs")),
)
def first_request_waits(when_long):
    """The first request of a kind or length waits two seconds, as it would for a compiler."""
    seen = set()

    @around(f"{ENGINE}.add_request")
    async def _(original, engine, name, prompt, params, *args, **kwargs):
        if (len(prompt["prompt_token_ids"]) > 512) == when_long and kind_of(params) not in seen:
            seen.add(kind_of(params))
            await asyncio.sleep(2)
        return await original(engine, name, prompt, params, *args, **kwargs)


@catalogue.fault("sampler-compiles-with-inductor", "latency.first-sampled", "latency.later-sampled")
def sampler_compiles_with_inductor():
    """In the worker, a stage of the sampler is really compiled, for a batch of one and again for a large one."""
    import torch

    scale = torch.compile(scale_logits, dynamic=False)
    before(f"{SAMPLER}.apply_temperature")(lambda logits, *args: scale(logits[: 32 if len(logits) > 32 else 1]))


@catalogue.fault("aborted-blocks-leak", "server.disconnect-stream")
def aborted_blocks_leak():
    """The blocks of an aborted request are never given back."""

    @around("vllm.v1.core.kv_cache_manager:KVCacheManager.free")
    def _(original, manager, request):
        return None if request.status.name == "FINISHED_ABORTED" else original(manager, request)


@catalogue.fault("prompt-tokens-not-checked", "server.bad-request")
def prompt_tokens_not_checked():
    """A token outside the vocabulary reaches the model."""
    around("vllm.v1.engine.input_processor:InputProcessor._validate_model_input")(lambda *args, **kwargs: None)
