"""Each request gets its own adapter and nothing of any other. The reference has the adapter merged into its weights.

Each check uses adapter ids of its own, since they share an engine.
"""

from dataclasses import replace

from vllm_conformance.api import (
    EngineFailure,
    Reason,
    Request,
    Stage,
    assert_mode_ran,
    assert_served_right,
    features,
    require,
    requirement,
    ruled_out,
    serve_together,
    witness,
)

LORA, ONE_SLOT = features.LORA, features.ONE_LORA


def adapters(reference, *ids):
    return [reference.adapter(f"adapter-{id}", id, seed=id) for id in ids]


def serve(engine, reference, workloads, prompts, batches, keep_prefixes=False):
    """Each batch gives every prompt to each of its adapters; None stands for the plain model."""
    settings = workloads.logprobs()
    runs = [
        engine.generate(
            [Request(prompt, 10, adapter=adapter, **settings) for prompt in prompts for adapter in batch],
            keep_prefixes=keep_prefixes,
        )
        for batch in batches
    ]
    audit = [entry for run in runs for entry in reference.audit(run)]
    assert_served_right(audit)
    outputs = {(entry.completion.request.prompt, entry.completion.tokens) for entry in audit}
    witness("the adapters changed the output", len(outputs) > len(prompts))
    return runs


def short_prompts(workloads):
    return [workloads.tokens(length) for length in (1, 7, 30)]


def cached_prompt(engine, workloads):
    engine.require_enabled("prefix-caching")
    return [workloads.tokens(engine.facts.block_size + 6)]


@requirement("single", setup=LORA)
def test_single(engine, reference, workloads):
    """A request with an adapter MUST match the merged model, and a plain request after it the plain model."""
    serve(
        engine,
        reference,
        workloads,
        [*short_prompts(workloads), workloads.tokens(210)],
        [adapters(reference, 1), [None]],
    )


@requirement("several", setup=LORA)
def test_several(engine, reference, workloads):
    """In a batch with several adapters, each row MUST get its own."""
    serve(engine, reference, workloads, short_prompts(workloads), [adapters(reference, 11, 12, 13)])


@requirement("mixed", variants=["one-slot", "three-slots"], setup={"one-slot": ONE_SLOT, "three-slots": LORA})
def test_mixed(engine, reference, workloads, variant):
    """A plain request MUST get no adapter, when its neighbours fill every adapter slot."""
    loaded = adapters(reference, *([21] if variant == "one-slot" else [21, 22, 23]))
    serve(engine, reference, workloads, short_prompts(workloads), [[None, *loaded]])


@requirement("evicted", setup=LORA)
def test_evicted(engine, reference, workloads):
    """With more adapters than slots, one that takes over a slot, or comes back to one, MUST be whole."""
    many = adapters(reference, *range(31, 37))
    serve(engine, reference, workloads, short_prompts(workloads)[1:], [many[:3], many[3:], many[:2], many])


@requirement("reloaded", setup=LORA)
def test_reloaded(engine, reference, workloads):
    """An id that was removed and then given to other weights MUST serve those."""
    [old] = adapters(reference, 41)
    prompts = short_prompts(workloads)
    serve(engine, reference, workloads, prompts, [[None], [old]])
    engine.inside.remove_adapter(old)
    serve(engine, reference, workloads, prompts, [[reference.adapter(old.name, old.id, seed=42)], [None]])


@requirement("replaced", variants=["cold", "cached"], setup=LORA)
def test_replaced(engine, reference, workloads, variant):
    """An adapter that is replaced in place MUST serve its new weights, also for a prompt that the old ones cached."""
    [old] = adapters(reference, 51 if variant == "cold" else 52)
    prompts = cached_prompt(engine, workloads) if variant == "cached" else short_prompts(workloads)
    serve(engine, reference, workloads, prompts, [[None], [old]])
    new = replace(reference.adapter(old.name, old.id, seed=53, path=old.path), reload=True)
    serve(engine, reference, workloads, prompts, [[new], [None]], keep_prefixes=variant == "cached")


@requirement("alike", setup=LORA)
def test_alike(engine, reference, workloads):
    """Adapters that share a name, or whose folders do, MUST stay apart, in the prefix cache too."""
    twins = [reference.adapter("twin", id, seed=id) for id in (61, 62)]
    alias = replace(twins[0], name="alias", id=63)
    prompts = cached_prompt(engine, workloads)
    engine.generate([Request(prompts[0], 1, adapter=twins[0])])
    serve(engine, reference, workloads, prompts, [twins[1:], [alias], twins], keep_prefixes=True)


@requirement("prefix-cache", setup=LORA)
def test_prefix_cache(engine, reference, workloads):
    """A prompt that was cached under one adapter, or under none, MUST be reused under that one only."""
    one, other = adapters(reference, 71, 72)
    prompts = cached_prompt(engine, workloads)
    engine.generate([Request(prompts[0], 1, adapter=one)])
    runs = serve(engine, reference, workloads, prompts, [[None], [other], [one], [None]], keep_prefixes=True)
    require(
        runs[2].completions[0].cached_tokens,
        "The engine reused no cached prefix.",
        "The engine is wrong: prefix caching is on, and it had served this prompt under this adapter.",
    )


@requirement("mode", setup=LORA, where=lambda scope: scope.mode.name != scope.backend.baseline)
def test_mode(engine, reference, workloads):
    """With LoRA on, the requested mode MUST still serve the requests."""
    [adapter] = adapters(reference, 81)
    runs = [serve_together(engine, batch, watch=True) for batch in workloads.watched_batches(adapter=adapter)]
    assert_mode_ran(runs, engine.backend, engine.mode, engine.traits)
    prompts = short_prompts(workloads)
    plain, adapted = (engine.generate([Request(each, 10, adapter=own) for each in prompts]) for own in (None, adapter))
    require(
        [done.tokens for done in plain.completions] != [done.tokens for done in adapted.completions],
        "The engine accepted an adapter and ignored it.",
        "The engine is wrong: with the adapter and without, it gave the same tokens.",
    )


@requirement("head", setup=features.LORA_ON_HEAD, where=lambda scope: scope.model.name in ("llama", "qwen3_5-cached"))
def test_head(engine, reference, workloads):
    """An adapter MUST act on the output layer too."""
    batch = [reference.adapter("head", 85, 85, adapts_head=True), None]
    serve(engine, reference, workloads, short_prompts(workloads), [batch])


@requirement("prompt-logprobs", setup=LORA, needs=["prompt-logprobs"], stage=Stage.MAY_END_ENGINE)
def test_prompt_logprobs(engine, reference, workloads):
    """Prompt logprobs MUST be those of the request's own adapter, also while other requests decode."""
    rows = enumerate([*adapters(reference, 87, 88), None] * 2)
    settings = workloads.logprobs(prompt=True)
    run = engine.generate([workloads.request(9, 8, arrives=row, adapter=own, **settings) for row, own in rows])
    assert_served_right(reference.audit(run))


@requirement("other-prefix", setup=LORA, stage=Stage.MAY_END_ENGINE)
def test_other_prefix(engine, reference, workloads):
    """An adapter whose names have another prefix, as after training inside a wrapper, MUST NOT be ignored."""
    prompts = short_prompts(workloads)
    serve(engine, reference, workloads, prompts, [[None], adapters(reference, 89)])
    adapter = reference.adapter("wrapped", 86, 86, prefix="language_model.")
    try:
        serve(engine, reference, workloads, prompts, [[adapter], [None]])
    except EngineFailure as failure:
        if refusal := next((each for each in failure.thrown if each.on_purpose and each.kind == "ValueError"), None):
            raise ruled_out(Reason.REFUSED, "an adapter whose names have another prefix", str(refusal)) from None
        raise
