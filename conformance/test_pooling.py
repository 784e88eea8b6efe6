"""A model that embeds, classifies or ranks gives the vectors that the reference gives."""

import base64
from dataclasses import replace
from itertools import product

import numpy as np

from vllm_conformance.api import (
    IMAGE_SIZES,
    Images,
    Pooled,
    PoolingRequest,
    PoolingRun,
    Reason,
    Setup,
    Stage,
    assert_nothing_compiled,
    assert_pooled_in_mode,
    assert_vectors_match,
    for_models_that_are,
    require,
    requirement,
    ruled_out,
    witness,
)

POOLS = for_models_that_are("pooling")
# A classifier may give a single score, so each workload has this many requests.
REQUESTS = 48


def pooled_by(*poolings):
    """A recipe says how it pools. Of a real checkpoint, that is known only once it has been read."""
    return lambda scope: POOLS(scope) and (not scope.model.recipe or scope.model.recipe.pooling in poolings)


OF_TEXT = pooled_by("cls", "mean", "last", "tokens", "classify")
IN_PARTS = pooled_by("last", "tokens", "classify")


def request(engine, workloads, length, **settings):
    # Transformers takes a padding token for padding wherever it stands, and a real model's may be any token.
    tokens = (token for token in workloads.tokens(2 * length + 8) if token != engine.checkpoint.padding)
    return PoolingRequest(tuple(tokens)[: min(length, workloads.reach - 1)], **settings)


def unequal(engine, workloads, **settings):
    lengths = [1, 2, workloads.reach, *(workloads.between(3, 70) for _ in range(REQUESTS * workloads.scale - 3))]
    return [request(engine, workloads, length, **settings) for length in workloads.random.permutation(lengths)]


def assert_pooled_right(engine, reference, batches, **how):
    runs = [engine.pool(batch, **how) for batch in batches]
    assert_vectors_match([pair for run in runs for pair in reference.audit_vectors(run)])
    return runs


def skip_text_and_image(engine):
    if engine.checkpoint.pooling == "text-and-image":
        raise ruled_out(Reason.RELEASE, "compilation or cache for a model that embeds both texts and images")


@requirement("alone", where=POOLS, inside=True)
def test_alone(engine, reference, workloads):
    """Each prompt's vector MUST match the fp32 reference within the dtype's own noise."""
    assert_pooled_right(engine, reference, [[each] for each in unequal(engine, workloads)])


@requirement("batch", where=POOLS, inside=True)
def test_batch(engine, reference, workloads):
    """In a batch of unequal lengths, each prompt MUST be pooled over its own tokens and no others."""
    [run] = assert_pooled_right(engine, reference, [unequal(engine, workloads)])
    witness("prompts shared their steps", len(run.steps) < len(run.results))


@requirement("activation", where=POOLS, inside=True)
def test_activation(engine, reference, workloads):
    """A request that asks for a normalised vector or for probabilities MUST get them, and its neighbour MUST NOT."""
    if engine.checkpoint.own_activation:
        raise ruled_out(Reason.MODEL, "no activation of its own, which the reference does not follow")
    plain = unequal(engine, workloads)
    assert_pooled_right(engine, reference, [[each for one in plain for each in (one, replace(one, activated=True))]])


@requirement("pairs", where=pooled_by("classify"), inside=True)
def test_pairs(engine, reference, workloads):
    """A query and a document that are ranked together MUST each get their own segment's embedding."""
    if not (engine.checkpoint.has_segments and engine.checkpoint.pooling == "classify"):
        raise ruled_out(Reason.MODEL, "segment embeddings and a classifier")
    pairs = [
        replace(each, second_segment=workloads.between(1, len(each.prompt))) for each in unequal(engine, workloads)
    ]
    assert_pooled_right(engine, reference, [[*pairs, request(engine, workloads, 9)]])


@requirement("chunked", where=IN_PARTS, inside=True)
def test_chunked(engine, reference, workloads):
    """A prompt that takes several prefill chunks MUST give the vector that it gives whole."""
    skip_text_and_image(engine)
    engine.require_enabled("chunked-prefill")
    chunk = engine.facts.prefill_chunk
    long = [request(engine, workloads, length) for length in (chunk + 1, chunk, 2 * chunk + 7)]
    [run] = assert_pooled_right(engine, reference, [[*long, *unequal(engine, workloads)]])
    witness("a prompt was split", len(run.results[0].request.prompt) > chunk)


@requirement("preempted", where=IN_PARTS, needs=["preemption"], inside=True)
def test_preempted(engine, reference, workloads):
    """A prompt that is sent back to wait between two of its chunks MUST give the vectors that it gives undisturbed."""
    skip_text_and_image(engine)
    engine.require_enabled("chunked-prefill")
    long = [request(engine, workloads, 2 * engine.facts.prefill_chunk + 7) for _ in range(2)]
    [run] = assert_pooled_right(engine, reference, [[*long, *unequal(engine, workloads)]], resets=(1, 5))
    witness("a prompt was split", len(run.results[0].request.prompt) > engine.facts.prefill_chunk)


@requirement("cached", where=IN_PARTS, inside=True)
def test_cached(engine, reference, workloads):
    """A prompt whose prefix was served before MUST give the vector that it gives cold."""
    skip_text_and_image(engine)
    engine.require_enabled("prefix-caching")
    shared = request(engine, workloads, engine.facts.block_size + 1)
    engine.pool([shared])
    tails = [request(engine, workloads, workloads.between(1, 9)).prompt for _ in range(REQUESTS)]
    requests = [shared, *(PoolingRequest(shared.prompt + tail) for tail in tails)]
    [run] = assert_pooled_right(engine, reference, [requests], keep_prefixes=True)
    # A vector for each token needs each token computed, so there the cache must go unused.
    hits = any(result.cached_tokens for result in run.results)
    witness("a prefix came from the cache", hits or engine.checkpoint.pooling == "tokens")


@requirement("images", where=pooled_by("text-and-image"), inside=True)
def test_images(engine, reference, workloads, pictures):
    """Texts and images that share a batch MUST each give the vector that they give alone."""
    if engine.checkpoint.pooling != "text-and-image":
        raise ruled_out(Reason.MODEL, "embeddings of images")
    images = [PoolingRequest((), images=Images((pictures.new(size).png,), ())) for size in IMAGE_SIZES]
    mixed = [each for image in images for each in (request(engine, workloads, 7), image)]
    assert_pooled_right(engine, reference, [images[:1], mixed])


@requirement("mode", where=OF_TEXT, inside=True)
def test_mode(engine, workloads):
    """Every step MUST run in the requested mode."""
    skip_text_and_image(engine)
    batches = [
        [request(engine, workloads, length) for _ in range(rows)] for rows, length in ((1, 5), (20, 9), (1, 250))
    ]
    assert_pooled_in_mode([engine.pool(batch, watch=True) for batch in batches], engine.mode)


@requirement("recompile", where=OF_TEXT, inside=True, stage=Stage.UNTOUCHED_ENGINE)
def test_recompile(engine, workloads):
    """After warmup, new batch sizes and new lengths MUST compile nothing."""
    skip_text_and_image(engine)
    engine.inside.require_warmup()
    engine.boot.untouched()
    requests = unequal(engine, workloads)
    for size in (1, 2, 3, 9, len(requests)):
        engine.pool([replace(each, activated=bool(size % 2)) for each in requests[-size:]])
    assert_nothing_compiled(engine.inside.compilations(), "Pooling compiled", engine.inside.blind_probes)


def vectors_from(server, route, requests, **fields):
    answer = server.post(
        route, input=[each.prompt for each in requests], use_activation=requests[0].activated, **fields
    )
    by_index = {each["index"]: each.get("embedding") or each.get("probs") or each["data"] for each in answer["data"]}
    require(
        sorted(by_index) == list(range(len(requests)))
        and answer["usage"]["prompt_tokens"] == sum(len(each.prompt) for each in requests),
        "The server's answer is malformed.",
        f"The server is wrong: for {len(requests)} prompts {route} gave {sorted(by_index)} and {answer['usage']}.",
    )
    for row, request in enumerate(requests):
        is_packed = isinstance(values := by_index[row], str)
        yield Pooled(request, row, np.frombuffer(base64.b64decode(values), "<f4") if is_packed else np.array(values))


@requirement("server", where=OF_TEXT, setup=Setup("pooling-server", served=True))
def test_server(engine, server, reference, workloads):
    """Each route of the server that gives vectors MUST give each prompt its own, in each encoding."""
    skip_text_and_image(engine)
    own = {"classify": [("/classify", {})], "tokens": []}.get(
        engine.checkpoint.pooling, [("/v1/embeddings", {}), ("/v1/embeddings", {"encoding_format": "base64"})]
    )
    for (route, fields), activated in product([("/pooling", {}), *own], (False, not engine.checkpoint.own_activation)):
        requests = unequal(engine, workloads, activated=activated)
        assert_vectors_match(
            reference.audit_vectors(PoolingRun(tuple(vectors_from(server, route, requests, **fields)), ()))
        )
