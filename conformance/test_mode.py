"""What was asked for is what served the requests."""

from dataclasses import replace

from vllm_conformance.api import (
    IMAGE_SIZES,
    Stage,
    assert_mode_ran,
    assert_nothing_compiled,
    assert_served_right,
    compiler_options,
    for_models_that_are,
    ignored_option,
    measure,
    note,
    require,
    require_none,
    requirement,
    serve_together,
    witness,
)

FORCED_EAGER = (
    "The engine has enforce_eager, which the suite did not ask for. A plugin, the platform or vLLM has set it.",
    'If you mean never to compile, see "Serve only some modes" in docs/extending.md.',
)


def watched_runs(engine, workloads):
    batches = workloads.watched_batches()
    return engine.once("watched", lambda: [serve_together(engine, batch, watch=True) for batch in batches])


@requirement("execution", inside=True)
def test_execution(engine, workloads):
    """Every step, on every rank, from batch 1 to the largest, MUST run in the requested mode or a declared fallback."""
    runs = watched_runs(engine, workloads)
    is_forced = engine.facts.enforces_eager and not engine.facts.asked.get("enforce_eager")
    assert_mode_ran(runs, engine.backend, engine.mode, engine.traits, *(FORCED_EAGER if is_forced else ()))


@requirement("images", inside=True, where=for_models_that_are("vision"))
def test_images(engine, pictures):
    """With images too, the language model MUST run in the requested mode or a declared fallback."""
    batches = [[pictures.request(3, pictures.new(), 2, logprobs=None) for _ in range(rows)] for rows in (1, 3)]
    assert_mode_ran(
        [engine.generate(batch, watch=True) for batch in batches], engine.backend, engine.mode, engine.traits
    )


@requirement("dtype", inside=True)
def test_dtype(engine):
    """The engine's configuration, and the weights on every rank, MUST have the requested dtype."""
    engine.inside.require_model()
    found = {"the configuration": engine.facts.dtype}
    found |= {f"rank {index}": rank.dtype for index, rank in enumerate(engine.facts.ranks) if rank.dtype}
    wrong = [f"{where} has {dtype}, not {engine.dtype}." for where, dtype in found.items() if dtype != engine.dtype]
    require(not wrong, "The engine serves in another dtype.", *wrong)
    witness("a worker answered", engine.facts.ranks)


@requirement("backend", inside=True)
def test_backend(engine):
    """Every rank MUST run on the requested backend's platform, with its weights on that backend's device."""
    backend = engine.backend
    if backend.device_type:
        engine.inside.require_model()
    for index, rank in enumerate(engine.facts.ranks):
        require(
            set(backend.platforms or [engine.inside.platform]) & set(rank.platform_classes)
            and (None in (backend.device_type, rank.device_type) or backend.device_type == rank.device_type),
            "The engine serves on another backend.",
            f"Rank {index} runs on {rank.platform_classes[0]}, its weights on {rank.device_type}, not {backend.name}.",
        )
    witness("a worker answered", engine.facts.ranks)


@requirement("arguments", inside=True)
def test_arguments(engine):
    """An argument that the engine accepts MUST be in force, with the value that it was given, on every rank."""
    kept, overridden, hidden = engine.inside.arguments_in_force()
    if hidden:
        note(f"the configuration does not show {', '.join(sorted(hidden))}")
    measure("arguments judged", len(kept) + len(overridden))
    require(not overridden, ignored_option(", ".join(sorted(overridden))), *overridden.values())
    witness("the configuration showed an argument", kept)


def compiles_whole_graphs(scope):
    return "python-layers" in scope.mode.decode.none_of and not scope.mode.breaks_graphs


@requirement("whole-graph", inside=True, where=compiles_whole_graphs)
def test_whole_graph(engine, workloads):
    """In a mode that compiles, a step MUST NOT meet a graph break inside the model."""
    runs = watched_runs(engine, workloads)
    steps = [signals for run in runs for step in run.steps for signals in step.signals]
    measure("graph breaks in a step", most := max((signals.get("graph-breaks", 0) for signals in steps), default=0))
    if most:
        breaks = engine.inside.graph_breaks()
        require_none(
            [each.function for each in breaks] or ["an unknown place"],
            "The model's graph is broken at",
            f"The engine is slow: a step leaves its graph and enters another {most} times.",
            *(f"{each.function}: {each.cause}" for each in breaks),
        )
    witness("steps were watched", any(steps))


@requirement("libraries", inside=True, stage=Stage.MAY_END_ENGINE, where=lambda scope: bool(scope.backend.libraries))
def test_libraries(engine):
    """Each library that the backend's declaration names MUST serve, with its own operators or layers."""
    served = engine.inside.census().libraries
    require_none(
        sorted({*engine.backend.libraries} - served.keys()),
        "A library that the backend needs did not serve",
        f"The engine fell back on other code. These served: {', '.join(served) or 'none but torch'}.",
    )
    witness("a library served", served)


def takes_options(scope):
    return scope.in_default_mode and compiler_options.takes_row(scope.backend, int(scope.variant))


@requirement(
    "options",
    variants=compiler_options.OPTIONS,
    setup=compiler_options.OPTIONS,
    stage=Stage.UNTOUCHED_ENGINE,
    where=takes_options,
    inside=True,
)
def test_options(engine, reference, workloads):
    """Each level, kind of graph, pass and choice of custom ops MUST act, be right, and compile nothing after warmup."""
    engine.boot.untouched()
    for option in compiler_options.dropped(engine.facts):
        note(f"vLLM dropped {option}")
    batches = [
        [workloads.request(length, 6) for _ in range(rows)] for rows, length in ((1, 250), (2, 9), (5, 1), (17, 4))
    ]
    runs = [serve_together(engine, batch, watch=True) for batch in batches]
    compiled = engine.inside.compilations()
    # More rows than any graph has, and then as many as each.
    draining = [workloads.request(1 + row, 4 + row // 2, **workloads.logprobs()) for row in range(26)]
    for run in (*runs, engine.generate(draining)):
        assert_served_right(reference.audit(run))
    if not engine.backend.fallback(engine.mode, engine.traits):
        decode = compiler_options.decode_proof(engine.facts)
        prefill = replace(decode, any_of=(*decode.any_of, *engine.mode.prefill.any_of), none_of=())
        assert_mode_ran(runs, engine.backend, replace(engine.mode, prefill=prefill, decode=decode), engine.traits)
    assert_nothing_compiled(compiled, "With these options, requests compiled", engine.inside.blind_probes)


def may_compile_its_encoder(scope):
    # vLLM lets only some towers be compiled.
    return scope.model.name == "qwen2_5_vl" and scope.in_default_mode and compiler_options.takes_row(scope.backend, 0)


@requirement("compiled-encoder", setup=compiler_options.COMPILED_ENCODER, where=may_compile_its_encoder, inside=True)
def test_compiled_encoder(engine, reference, pictures):
    """A vision encoder that is compiled MUST be right for images of every size."""
    for sizes in (IMAGE_SIZES[:1], IMAGE_SIZES):
        requests = [pictures.request(3, pictures.new(size), 4) for size in sizes]
        assert_served_right(reference.audit(engine.generate(requests)))
