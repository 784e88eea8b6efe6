"""Nothing compiles, and no graph is captured, once the engine's warmup has ended."""

from collections import Counter

from vllm_conformance.api import (
    IMAGE_SIZES,
    EngineFailure,
    Reason,
    Stage,
    assert_nothing_compiled,
    measure,
    repeated_layers,
    require,
    requirement,
    ruled_out,
    serve_together,
    witness,
)

KINDS = ("plain", "sampled", "penalties", "logprobs")
MORE_LOGPROBS = "more logprobs"


def stands_for_the_rest(cell):
    """A sampler sees logits and not the model, so one built-in model shows what it compiles."""
    return cell.mode.name == cell.backend.default_mode and (cell.model.name == "llama" or not cell.model.recipe)


def traffic(engine, workloads, kind):
    """The first request of a kind, and the batches that follow it."""
    if kind == MORE_LOGPROBS:
        most = workloads.logprobs(prompt=True)
        counts = [{name: each and min(each, count) for name, each in most.items()} for count in range(1, 21)]
        return {"first": [[workloads.request(6, 2, **settings)] for settings in counts]}
    settings = {
        "plain": {},
        "sampled": {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
        "penalties": {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        "logprobs": workloads.logprobs(prompt=True),
    }[kind]
    long = min(300, engine.facts.max_length - 8)
    shapes = [[(2, 3)] * size for size in (2, 3, 9, 17, 33, 65)]
    shapes += [[(1, 4)], [(long, 3)], [(20, 70), (100, 40), (3, 8), (40, 20), (7, 5)]]
    # An engine that was made larger than the suite's own has more buckets.
    if engine.facts.max_sequences > 72:
        shapes.append([(2, 8)] * engine.facts.max_sequences)
    if workloads.reach > 1024:
        shapes += [[(workloads.reach // share - 8, 3)] for share in (3, 1)]
    *later, first = (
        [workloads.within_warmup(workloads.request(*shape, **settings)) for shape in batch]
        for batch in (*shapes, [(6, 3)])
    )
    return {"first": [first], "later": later}


def survey(engine, workloads):
    """Send every kind in a fixed order to an untouched engine, so that no selection changes what is seen."""
    engine.inside.require_warmup()
    engine.inside.require_probes()
    regional = engine.mode.regional and not any(rank.model_out_of_reach for rank in engine.facts.ranks)

    def send():
        engine.boot.untouched()
        seen = {"limit hits": set(), "layers": [], "failure": None}
        for kind in (*KINDS, MORE_LOGPROBS) if stands_for_the_rest(engine) else KINDS:
            phases = traffic(engine, workloads, kind)
            try:
                for phase, batches in phases.items():
                    for batch in batches:
                        serve_together(engine, batch)
                    seen[kind, phase] = engine.inside.compilations()
                    # Read at once, since a later crash would take them along.
                    seen["limit hits"].update(engine.inside.cache_limit_hits())
                    seen["layers"] += [engine.inside.layers()] if regional else []
            except EngineFailure as failure:
                seen |= {(kind, phase): failure for phase in phases if (kind, phase) not in seen}
                seen["failure"] = failure
        seen["blind probes"] = engine.inside.blind_probes()
        return seen

    return engine.once("compilations", send)


def require_whole(seen):
    """Finding nothing proves nothing if some traffic was never served."""
    if seen["failure"]:
        raise seen["failure"]


def judge(engine, workloads, kind, phase, headline):
    seen = survey(engine, workloads)
    compiled = seen[kind, phase]
    if isinstance(compiled, EngineFailure):
        raise compiled
    assert_nothing_compiled(compiled, headline, lambda: seen["blind probes"])


@requirement("first", variants=KINDS, stage=Stage.UNTOUCHED_ENGINE, inside=True)
def test_first(engine, workloads, variant):
    """The first request of this kind MUST compile nothing."""
    judge(engine, workloads, variant, "first", "The first request of its kind compiled")


@requirement("later", variants=KINDS, stage=Stage.UNTOUCHED_ENGINE, inside=True)
def test_later(engine, workloads, variant):
    """Once this kind has been served, new batch sizes, new lengths and growing histories MUST compile nothing."""
    judge(engine, workloads, variant, "later", "New batch sizes or lengths compiled")


@requirement("more-logprobs", stage=Stage.UNTOUCHED_ENGINE, inside=True, where=stands_for_the_rest)
def test_more_logprobs(engine, workloads):
    """Once logprobs have been served, a request for another number of them MUST compile nothing."""
    judge(engine, workloads, MORE_LOGPROBS, "first", "Another number of logprobs compiled")


def warms_up_its_own_images(scope):
    """Where the suite wraps the layers, the warmup is the suite's, and has text alone."""
    return "vision" in scope.model.kinds and scope.mode.regional != "suite"


@requirement("image-sizes", stage=Stage.UNTOUCHED_ENGINE, inside=True, where=warms_up_its_own_images)
def test_image_sizes(engine, workloads, pictures):
    """Once text has been served, images of new sizes and in new numbers MUST compile nothing."""
    engine.inside.require_warmup()
    for batch in traffic(engine, workloads, "plain")["later"]:
        serve_together(engine, batch)
    engine.inside.compilations()
    for count, size in enumerate(IMAGE_SIZES):
        engine.generate([pictures.request(3, *(pictures.new(size) for _ in range(1 + count % 2)), 2, logprobs=None)])
    assert_nothing_compiled(engine.inside.compilations(), "New image sizes compiled", engine.inside.blind_probes)


def watches_dynamo(scope):
    return any(probe.endswith("Dynamo") for probe in (*scope.backend.probes, *scope.mode.probes))


@requirement("cache-limit", stage=Stage.UNTOUCHED_ENGINE, inside=True, where=watches_dynamo)
def test_cache_limit(engine, workloads):
    """Dynamo's cache limit, past which a function quietly runs uncompiled, MUST NOT be reached, in warmup or after."""
    seen = survey(engine, workloads)
    require(not seen["limit hits"], "Dynamo's cache limit was reached.", *sorted(seen["limit hits"])[:4])
    require_whole(seen)
    witness("the probe sees the limit when it is forced", engine.inside.sees_cache_limit())


def too_shallow_to_repeat(layers, types):
    """Most configurations name no kinds of layer, and then the longest list of layers counts as one kind."""
    depths = Counter(layer.name.rpartition(".")[0] for layer in layers)
    kinds = types or [None] * max(depths.values(), default=0)
    return bool(kinds) and len({*kinds[1:]}) == len(kinds[1:])


@requirement("depth", stage=Stage.UNTOUCHED_ENGINE, inside=True, where=lambda scope: bool(scope.mode.regional))
def test_depth(engine, reference, workloads):
    """Regional graphs MUST NOT grow in number with depth: a layer MUST reuse those of an earlier one of its kind."""
    seen = survey(engine, workloads)
    engine.inside.require_model()
    layers = max(seen["layers"], key=lambda layers: sum(len(layer.graphs) for layer in layers), default=[])
    types = reference.checkpoint.layer_types
    if too_shallow_to_repeat(layers, types):
        raise ruled_out(Reason.MODEL, "two layers of one kind after its first")
    repeats = repeated_layers(layers, types)
    measure("graphs", sum(len(layer.graphs) for layer in layers))
    own = [
        f"{layer.name} compiled {graph.function}; guard: {graph.cause}" for layer in repeats for graph in layer.graphs
    ]
    guards = (graph.cause for layer in repeats for graph in layer.graphs)
    require(not own, "Layers of one kind do not share their graphs.", *own[:4], culprits=guards)
    require_whole(seen)
    witness("a kind of layer repeats", repeats)
    witness(
        "the layers were compiled one by one",
        engine.backend.fallback(engine.mode, engine.traits) or any(layer.graphs for layer in layers),
    )
