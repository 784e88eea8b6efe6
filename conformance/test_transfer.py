"""A cache or a model that has been away and come back gives what one engine would give.

The connector is vLLM's `ExampleConnector`, which keeps blocks in files, unless `kv_transfer_config` names another.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from vllm_conformance.api import (
    Reason,
    Request,
    Stage,
    assert_served_right,
    deployments,
    features,
    ignored_option,
    measure,
    require,
    requirement,
    ruled_out,
    witness,
)

# A connector either keeps blocks for later or passes them to another engine. Some do both.
ONLY_PASS_ON = ("Nixl", "MooncakeConnector", "MoRIIO", "P2pNccl")
ONLY_KEEP = ("OffloadingConnector", "SimpleCPUOffloadConnector")
FOR_REMOTE_DECODE = json.dumps({"do_remote_decode": True, "do_remote_prefill": False})


def block_prompts(engine, workloads, count):
    """Each has whole blocks and a few tokens more, and fits in one step."""
    block = engine.facts.block_size
    whole = block * max(1, 128 // block)
    if whole + 40 > workloads.reach:
        raise ruled_out(Reason.SIZE, f"a prompt that crosses a block of {block} tokens")
    return [workloads.tokens(whole + 3 + row % 9) for row in range(count)]


def one_by_one(workloads, prompts, **settings):
    return [
        Request(prompt, 10, arrives=2 * row, **workloads.logprobs(), **settings) for row, prompt in enumerate(prompts)
    ]


def assert_loaded_right(engine, reference, run, prompts):
    assert_served_right(reference.audit(run))
    block = engine.facts.block_size
    loaded, due = (
        run.counters.get(deployments.LOADED_TOKENS, 0),
        sum((len(each) - 2) // block * block for each in prompts),
    )
    measure("tokens loaded", loaded)
    require(
        loaded >= due / 2,
        ignored_option("connector"),
        f"The engine is wrong: {loaded:.0f} tokens came through the connector, of {due} that it had been given.",
    )


def save_and_load(engine, reference, workloads, prompts, neighbours=()):
    """In between, the engine forgets its own cache and fills it with other requests, so a load that is lost shows."""
    if deployments.connector_in(engine.facts.asked).startswith(ONLY_PASS_ON):
        raise ruled_out(Reason.ARGUMENTS, "a connector that keeps blocks for its own engine")
    assert_served_right(reference.audit(engine.generate([*one_by_one(workloads, prompts), *neighbours])))
    engine.generate(one_by_one(workloads, block_prompts(engine, workloads, len(prompts))))
    run = engine.generate([*one_by_one(workloads, prompts[::-1]), *neighbours])
    assert_loaded_right(engine, reference, run, prompts)


@requirement("saved", setup=deployments.CONNECTOR, inside=True)
def test_saved(engine, reference, workloads):
    """Blocks that a connector has saved MUST come back through it, and give what computing them would."""
    save_and_load(engine, reference, workloads, block_prompts(engine, workloads, 6))


@requirement("busy", setup=deployments.CONNECTOR, inside=True)
def test_busy(engine, reference, workloads):
    """They MUST do so while other requests decode, come and go, and those MUST be right too."""
    prompts = block_prompts(engine, workloads, 20)
    neighbours = [
        Request(
            prompt, 40 - 4 * row, arrives=2 * row + 1, abort_after=4 if row % 3 == 2 else None, **workloads.logprobs()
        )
        for row, prompt in enumerate(prompts[12:])
    ]
    save_and_load(engine, reference, workloads, prompts[:12], neighbours)


@requirement("chunked", setup=deployments.CONNECTOR, inside=True)
def test_chunked(engine, reference, workloads):
    """A prompt that was computed in several chunks MUST be saved whole."""
    engine.require_enabled("chunked-prefill")
    length = min(engine.facts.prefill_chunk + 2 * engine.facts.block_size, workloads.reach - 20)
    save_and_load(engine, reference, workloads, [workloads.tokens(length + row) for row in range(3, 6)])


@requirement("short", setup=deployments.CONNECTOR, inside=True)
def test_short(engine, reference, workloads):
    """Prompts of less than a block, and those that end at a block's edge, MUST be right each time that they come."""
    block = min(engine.facts.block_size, workloads.reach - 20)
    prompts = [workloads.tokens(length) for length in (5, 1, 2, block - 1, block, block + 1, block + 2)]
    for _ in range(2):
        assert_served_right(reference.audit(engine.generate(one_by_one(workloads, prompts))))
    save_and_load(engine, reference, workloads, block_prompts(engine, workloads, 1))


@requirement("failing-store", setup=deployments.CONNECTOR, stage=Stage.ENDS_ENGINE, inside=True)
def test_failing_store(engine, reference, workloads):
    """When loads fail, or the store is gone, the blocks MUST be computed again, and none may stay in use."""
    if deployments.connector_in(engine.handle.chosen):
        raise ruled_out(Reason.ARGUMENTS, "vLLM's example connector, whose loads the suite can make fail")
    requests = one_by_one(workloads, block_prompts(engine, workloads, 6), frequency_penalty=-0.5)
    engine.generate(requests)
    # Other requests overwrite the blocks, so that one which was not loaded shows.
    engine.generate(one_by_one(workloads, block_prompts(engine, workloads, 6)))
    idle = engine.inside.holdings()["blocks"]
    with engine.inside.losing_loads():
        failing = engine.generate(requests[::-1])
        store = Path(engine.facts.asked["kv_transfer_config"]["kv_connector_extra_config"]["shared_storage_path"])
        for entry in store.iterdir():
            shutil.rmtree(entry)
        gone, held = engine.generate(requests), engine.inside.holdings()["blocks"]
    for run in (failing, gone):
        assert_served_right(reference.audit(run))
    require(held <= idle, "The engine leaks: blocks.", f"It holds {held - idle} more after loads have failed.")
    witness("the store had the blocks", failing.counters.get(deployments.LOADED_TOKENS))


@requirement("offloaded", setup=[deployments.OFFLOADING, features.REUSED_BLOCKS], inside=True)
def test_offloaded(engine, reference, workloads):
    """Blocks that a full cache has evicted MUST come back from the host's memory, and be right."""
    prompts = block_prompts(engine, workloads, 4)
    for batch in (prompts, block_prompts(engine, workloads, engine.facts.kv_cache_blocks)):
        engine.generate(one_by_one(workloads, batch), keep_prefixes=True)
    assert_loaded_right(engine, reference, engine.generate(one_by_one(workloads, prompts), keep_prefixes=True), prompts)


@requirement("handed-over", setup=deployments.HAND_OVER, inside=True)
def test_handed_over(engine, reference, workloads):
    """An engine that decodes what another has prefilled MUST get the blocks from it, and give what one engine would."""
    config = engine.facts.asked["kv_transfer_config"]
    if config["kv_connector"] in ONLY_KEEP:
        raise ruled_out(Reason.ARGUMENTS, "a connector that passes blocks on")
    prompts = block_prompts(engine, workloads, 8)
    requests = one_by_one(workloads, prompts)
    prefilled = engine.generate([replace(each, max_tokens=1, kv_transfer=FOR_REMOTE_DECODE) for each in requests])
    assert_served_right(reference.audit(prefilled))
    role = "kv_consumer" if config.get("kv_role") == "kv_producer" else config.get("kv_role")
    with engine.boot.beside(kv_transfer_config=config | {"kv_role": role, "engine_id": "decode"}) as decoder:
        handed = [
            replace(each, kv_transfer=done.kv_transfer)
            for each, done in zip(requests, prefilled.completions, strict=True)
        ]
        assert_loaded_right(decoder, reference, decoder.generate(handed), prompts)


@requirement("reset", inside=True)
def test_reset(engine, reference, workloads):
    """After a reset of the prefix cache, it MUST be empty, and requests that were running MUST go on right."""
    engine.require_enabled("prefix-caching")
    prompts = block_prompts(engine, workloads, 4)
    requests = one_by_one(workloads, prompts, frequency_penalty=-0.5)
    run = engine.generate([replace(request, max_tokens=24) for request in requests], resets=(5, 12, 13))
    assert_served_right(reference.audit(run))
    witness("a running request was sent back", any(done.steps[0] < 12 < done.steps[-1] for done in run.completions))
    kept, forgotten = (engine.generate(requests, keep_prefixes=keep) for keep in (True, False))
    witness("the prompts had been cached", kept.counters.get("vllm:prefix_cache_hits"))
    require(not forgotten.counters.get("vllm:prefix_cache_hits"), "A reset left prefixes in the cache.")


@requirement("sleep", variants=["1", "2"], setup=deployments.SLEEP, inside=True)
def test_sleep(engine, reference, workloads, variant):
    """After sleep at this level, twice over, the engine MUST be right, also for prompts that it had cached before."""
    requests = one_by_one(workloads, block_prompts(engine, workloads, 3))
    for _ in range(2):
        engine.generate(requests)
        require(
            engine.inside.sleep_and_wake(int(variant)), ignored_option("sleep"), "The engine never said that it slept."
        )
        assert_served_right(reference.audit(engine.generate(requests, keep_prefixes=True)))


@requirement("reloaded", needs=["weight-reload"], inside=True)
def test_reloaded(engine, reference, workloads):
    """After other weights have been loaded in place, the engine MUST serve those, in each layer."""
    requests = [workloads.request(length, 16, **workloads.logprobs(prompt=True)) for length in (1, 9, 40, 150)]
    before = engine.generate(requests)
    try:
        engine.inside.reload_weights(reference.draft_model())
        after = engine.generate(requests)
    finally:
        engine.boot.stop()
    assert_served_right(reference.audit_as_draft_model(after))
    pairs = zip(before.completions, after.completions, strict=True)
    witness("the other weights give other tokens", any(old.tokens != new.tokens for old, new in pairs))
