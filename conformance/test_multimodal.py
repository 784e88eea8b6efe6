"""A model that is shown images, or given embeddings, gives what the reference gives for the same."""

from dataclasses import replace

from vllm_conformance.api import (
    IMAGE_SIZES,
    Completion,
    Feature,
    Mistake,
    Request,
    Run,
    Setup,
    assert_served_right,
    audio,
    completions_of,
    features,
    for_models_that_are,
    require,
    requirement,
    witness,
    witness_exposes,
    witness_first_tokens_differ,
)

SEES = for_models_that_are("vision")
# Where a release has this switch, a request cannot say how its images are decoded without it.
TRUSTS = "trust_request_mm_kwargs"
IMAGE_SERVER = Setup("image-server", served=True)
TRUSTING = Feature(
    "trusting",
    lambda plain: {TRUSTS: True} if plain.takes(TRUSTS) else {},
    # A server does not show it, and without it refuses the check's requests.
    took_effect=lambda facts: True,
)
TRUSTING_SERVER = Setup.of([TRUSTING], served=True)
RACES = 20


def served_right(engine, reference, requests, **how):
    run = engine.generate(requests, **how)
    audit = reference.audit(run)
    assert_served_right(audit)
    return audit


@requirement("single", where=SEES, inside=True)
def test_single(engine, reference, pictures):
    """A request with one image MUST be right, and another image under the same text MUST give its own answer."""
    before, after = pictures.text(5), pictures.text(2)
    one, other = (served_right(engine, reference, [pictures.request(before, pictures.new(), after)])[0] for _ in "ab")
    witness_first_tokens_differ("the image changes the answer", one, other)


@requirement("sizes", where=SEES, inside=True)
def test_sizes(engine, reference, pictures):
    """Images that are wide, tall, tiny or no multiple of a patch MUST be right, all in one batch."""
    served_right(engine, reference, [pictures.request(3, pictures.new(size), 4) for size in IMAGE_SIZES])


@requirement("places", where=SEES, inside=True)
def test_places(engine, reference, pictures):
    """One to three images MUST each reach their own place: first, last, side by side, and twice in one prompt."""
    a, b, c = (pictures.new(size) for size in IMAGE_SIZES[:3])
    prompts = [(a, 6), (6, b), (2, a, b, 3), (2, b, a, 3), (c, 9, a, 1, b), (1, c, 4, c, 2)]
    served_right(engine, reference, [pictures.request(*parts) for parts in prompts])


@requirement("mixed", where=SEES, inside=True)
def test_mixed(engine, reference, workloads, pictures):
    """Requests with and without images MUST be right while they arrive, decode and leave beside each other."""
    requests = []
    for row in range(12 * workloads.scale):
        shown = [part for index in range(row % 3) for part in (pictures.new(IMAGE_SIZES[(row + index) % 5]), 2)]
        lengths = {"max_tokens": workloads.between(3, 16), "arrives": row // 2}
        requests.append(pictures.request(workloads.between(1, 12), *shown, **lengths))
    served_right(engine, reference, requests)


@requirement("chunked", where=SEES, inside=True)
def test_chunked(engine, reference, pictures):
    """An image MUST be right when a prefill chunk ends just before it, inside it, or just after it."""
    engine.require_enabled("chunked-prefill")
    chunk, audit = engine.facts.prefill_chunk, []
    for share in (0, 0.3, 0.8, 1):
        picture = pictures.new(IMAGE_SIZES[4])
        lead = (chunk - round(share * len(picture.tokens))) % chunk or chunk
        audit += served_right(engine, reference, [pictures.request(lead, picture, 3, pictures.new(), 2)])
    witness("each prompt took several steps", all(entry.completion.steps[0] for entry in audit))


@requirement("prefix-cache", where=SEES, inside=True)
def test_prefix_cache(engine, reference, pictures):
    """A cached prefix MUST serve the same image again, and MUST NOT serve another image under the same tokens."""
    engine.require_enabled("prefix-caching")
    block, seen = engine.facts.block_size, pictures.new()
    before, after = pictures.text(max(1, block - len(seen.tokens) // 2)), pictures.text(block)
    engine.generate([pictures.request(before, seen, after)])
    requests = [pictures.request(before, seen, after), pictures.request(before, pictures.new(), after)]
    # This one's cached blocks end inside the image.
    requests.append(pictures.request(before, seen, 2))
    audit = served_right(engine, reference, requests, keep_prefixes=True)
    witness("a prefix with an image came from the cache", audit[0].completion.cached_tokens > len(before))


@requirement("encoder-cache", where=SEES, inside=True)
def test_encoder_cache(engine, reference, pictures):
    """An image that comes again under other text MUST be right, at once and after others have passed through."""
    shown = [pictures.new(IMAGE_SIZES[index % 2 * 4]) for index in range(10)]
    order = [0, 0, 1, 0, *range(2, 10), 1, 0, 9]
    requests = [pictures.request(1 + row, shown[at], 2, max_tokens=3, arrives=row) for row, at in enumerate(order)]
    served_right(engine, reference, requests)


@requirement("chat", where=SEES, inside=True)
def test_chat(engine, pictures):
    """`LLM.chat` MUST make the same tokens of a conversation with images as the model's processor and the server do."""
    for count in (1, 2):
        call = pictures.call(*(pictures.new() for _ in range(count)))
        made = engine.inside.prompt_of_chat(call.messages)
        require(
            made == call.request.prompt,
            "LLM.chat made other tokens of a conversation.",
            f"The engine is wrong: it has {len(made)} that begin {made[:4]}, "
            f"and the processor {len(call.request.prompt)} that begin {call.request.prompt[:4]}.",
        )
        witness("the conversation became tokens", made)


def assert_answered_right(server, reference, batches):
    replies = [reply for calls in batches for reply in server.send(calls)]
    completions = [done for row, reply in enumerate(replies) for done in completions_of(reply, row)]
    assert_served_right(reference.audit(Run(tuple(completions), ())))


@requirement("server", where=SEES, setup=IMAGE_SERVER)
def test_server(server, reference, pictures):
    """Images that are sent to the chat route as data URLs MUST give the same: whole, streamed, and sent again."""
    shown = [[pictures.new(size) for size in IMAGE_SIZES[count : 2 * count]] for count in (1, 2, 3)]
    batches = [[pictures.call(*each, stream=stream) for each in shown] for stream in (False, True)]
    assert_answered_right(server, reference, batches)


@requirement("server-backgrounds", where=SEES, setup=TRUSTING_SERVER)
def test_server_backgrounds(server, reference, pictures):
    """An image that is sent again, to be decoded in another way, MUST NOT be served from a cache."""
    assert_answered_right(server, reference, [[call] for call in pictures.on_backgrounds((255, 255, 255), (0, 0, 0))])


@requirement("server-race", where=SEES, setup=IMAGE_SERVER)
def test_server_race(server, reference, pictures):
    """Requests that bring the same new images at the same moment MUST all be answered right."""
    rounds = ([pictures.new(size) for size in IMAGE_SIZES[:3]] for _ in range(RACES))
    batches = [[pictures.call(*shown[start:]) for start in (0, 1, 2) * 2] for shown in rounds]
    assert_answered_right(server, reference, batches)


# The proof is that it answers: without the module, a server refuses every sound.
HEARING_SERVER = Setup.of([Feature("hearing", {}, took_effect=lambda facts: True, module="soundfile")], served=True)
START, STOP, SPOKEN = 1, 2, 16


@requirement("server-audio", where=lambda scope: scope.model.name == "whisper", setup=HEARING_SERVER)
def test_server_audio(server, reference, workloads):
    """A sound that is sent to the transcription route as a file MUST give the tokens that the reference gives."""
    completions = []
    for row in range(8):
        # This tokenizer has a word for each token. Whatever a release writes before and after the hint joins one
        # unknown word, so the hint ends in one.
        hint = "".join(f" t{token:03}" for token in workloads.tokens(1 + row)) + " after"
        prompt = (START, *reference.tokenize(f"before{hint}"))
        # At temperature 0, the route may sample again if it finds the text unlikely.
        fields = {"prompt": hint, "language": "en", "temperature": 1, "top_k": 1, "max_completion_tokens": SPOKEN}
        tokens = reference.tokenize(server.post("/v1/audio/transcriptions", audio.wav(prompt), **fields)["text"])
        ending = (tokens, "length") if len(tokens) >= SPOKEN else ((*tokens, STOP), "stop")
        completions.append(Completion(Request(prompt, SPOKEN, ignore_eos=False), row, *ending))
    assert_served_right(reference.audit(Run(tuple(completions), ())))


def takes_text(scope):
    return not scope.model.kinds


@requirement("embeddings", where=takes_text, setup=features.PROMPT_EMBEDDINGS)
def test_embeddings(engine, reference, workloads):
    """A prompt that is given as its tokens' embeddings MUST give what the tokens give, also beside token prompts."""
    lengths = (1, 9, 40, min(250, workloads.reach - 12))
    requests = [
        workloads.request(length, 12, arrives=row, **workloads.logprobs()) for row, length in enumerate(lengths)
    ]
    others = [replace(request, prompt=workloads.tokens(len(request.prompt))) for request in requests]
    served_right(engine, reference, [*map(reference.embedded, requests), *others])
    # Two prompts of one length must not share a cached prefix, though neither has tokens.
    served_right(engine, reference, list(map(reference.embedded, others)), keep_prefixes=True)


@requirement("embeddings-penalty", where=takes_text, setup=features.PROMPT_EMBEDDINGS)
def test_embeddings_penalty(engine, reference, workloads):
    """A prompt of embeddings has no tokens, so its repetition penalty MUST NOT fall on an earlier request's."""
    engine.generate([workloads.request(150, 2) for _ in range(4)])
    settings = {"repetition_penalty": 2.0, **workloads.logprobs()}
    run = engine.generate([reference.embedded(workloads.request(150, 40, **settings)) for _ in range(4)])
    audit = reference.audit(run, [Mistake.NO_PROCESSING])
    assert_served_right(audit)
    witness_exposes(audit, [Mistake.NO_PROCESSING])
