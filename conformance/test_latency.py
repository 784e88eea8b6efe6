"""No request stalls because it is the first of its kind or shape. This needs no probe, so it works on any server."""

from vllm_conformance.api import Call, Setup, Stage, Timing, assert_no_stall, completions_of, note, requirement, witness

# A compiler's cache on disk would shorten the stall that a new deployment has.
COLD_SERVER = Setup("cold-server", served=True, cold=True)
KINDS = ("plain", "sampled", "penalties", "logprobs")
REPEATS = 3
# Rows, prompt length and output length.
SHAPES = [
    *((rows, 2, 4) for rows in (2, 3, 9, 17, 33, 65)),
    (1, 1, 4),
    (1, 40, 3),
    (1, 130, 3),
    (1, 520, 3),
    (1, 5, 70),
]


def settings_of(kind, workloads):
    return {
        "plain": {},
        "sampled": {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
        "penalties": {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        # Few, or writing them out would take longer than a stall.
        "logprobs": {name: count and min(count, 2) for name, count in workloads.logprobs(prompt=True).items()},
    }[kind]


def time_shape(server, workloads, kind, rows, length, output):
    """Each serving has other tokens, or the prefix cache would make the repeats quick."""
    servings = []
    for _ in range(1 + REPEATS):
        request = workloads.within_warmup(workloads.request(length, output, **settings_of(kind, workloads)))
        others = tuple(workloads.tokens(length) for _ in range(rows - 1))
        servings.append(server.timed(Call(request, more_prompts=others)))
        witness("the request was served", all(done.tokens for done in completions_of(servings[-1][0])))
    what = f"the first {kind} batch of {rows}, with {length} tokens in and {output} out,"
    return Timing.of(what, servings)


def survey(engine, workloads):
    """Every kind in a fixed order, so that no selection changes what is seen."""

    def send():
        engine.boot.untouched()
        served = engine.server.metrics().get("vllm:request_success", 0)
        shapes = [shape for shape in SHAPES if shape[1] + shape[2] <= engine.facts.max_length]
        timings = {}
        for kind in KINDS:
            timings["first", kind] = [time_shape(engine.server, workloads, kind, 1, 6, 3)]
            timings["later", kind] = [time_shape(engine.server, workloads, kind, *shape) for shape in shapes]
        return served, timings

    engine.inside.require_warmup()
    return engine.once("timings", send)


def assert_quick(engine, workloads, phase, kind, headline):
    served, timings = survey(engine, workloads)
    # A deployment may warm itself up with requests of its own, so this is no reason to refuse a verdict.
    if served:
        note(f"the server had served {served:.0f} requests, so a stall may already be behind it")
    assert_no_stall(timings[phase, kind], [timing for each in timings.values() for timing in each], headline)


@requirement("first", variants=KINDS, setup=COLD_SERVER, stage=Stage.UNTOUCHED_ENGINE)
def test_first(engine, workloads, variant):
    """The first request of this kind MUST take at most three times its repeats and a quarter of a second more."""
    assert_quick(engine, workloads, "first", variant, "The first request of its kind stalled.")


@requirement("later", variants=KINDS, setup=COLD_SERVER, stage=Stage.UNTOUCHED_ENGINE)
def test_later(engine, workloads, variant):
    """Once this kind has been served, the first request of a new batch size or length MUST keep to the same limit."""
    assert_quick(engine, workloads, "later", variant, "The first request of its shape stalled.")
