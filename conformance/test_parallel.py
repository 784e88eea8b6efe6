"""A model that is split over several ranks is the same model."""

from vllm_conformance.api import (
    FORMS,
    Setup,
    Stage,
    assert_every_rank_served,
    assert_mode_ran,
    assert_nothing_compiled,
    assert_served_right,
    deployments,
    features,
    require,
    requirement,
    serve_together,
)

TP2, PP2, DP2, EP = deployments.TWO_RANKS, deployments.TWO_STAGES, deployments.TWO_REPLICAS, deployments.SPLIT_EXPERTS
LAYOUTS = {
    "tp2": [TP2],
    "pp2": [PP2],
    "tp2-ep": [TP2, EP],
    "tp2-dcp2": [TP2, deployments.SPLIT_DECODE],
    "pcp2": [deployments.SPLIT_PREFILL],
    "tp2-ray": [TP2, deployments.RAY],
    "tp4": [deployments.FOUR_RANKS],
    "tp2-pp2": [TP2, PP2],
    "tp4-ep": [deployments.FOUR_RANKS, EP],
}
REPLICATED = {"dp2": [DP2], "dp2-ep": [DP2, EP], "dp2-tp2": [DP2, TP2], "dp2-tp2-ep": [DP2, TP2, EP]}
SETTINGS = [{}, {"temperature": 1.0}, {"frequency_penalty": -0.5}, {"temperature": 1.0, "top_k": 4}]


def can_be_split_so(scope):
    """A real checkpoint is tried in every layout that it is asked for."""
    config = scope.model.recipe.config if scope.model.recipe else None
    features = (LAYOUTS | REPLICATED)[scope.variant]
    needs = {
        EP: config is None or any("experts" in name and config[name] for name in config),
        # The context is split among the ranks that would hold the same keys.
        deployments.SPLIT_DECODE: config is None or "kv_lora_rank" in config or config.get("num_key_value_heads") == 1,
        deployments.FOUR_RANKS: config is None or config.get("num_attention_heads", 4) % 4 == 0,
        deployments.RAY: config is None or not any("experts" in name for name in config),
    }
    return all(needs.get(feature, True) for feature in features)


def uneven_traffic(workloads):
    """A lone request, which leaves all but one stage or replica idle; then rows of unlike lengths that come and go."""
    settings = workloads.logprobs(prompt=True)
    busy = [
        workloads.request(length, 6 + 7 * (row % 4), arrives=row // 2, **SETTINGS[row % 4], **settings)
        for row, length in enumerate((1, 9, 120, 230, 2, 33, 5, 17, 1, 64, 3))
    ]
    return [[workloads.request(7, 12, **workloads.logprobs())], busy]


@requirement("parity", setup=features.TWO_RANKS)
def test_parity(engine, reference, workloads):
    """With `tensor_parallel_size=2`, prompt and decode logprobs MUST match the reference."""
    settings = workloads.logprobs(prompt=True)
    run = engine.generate([workloads.request(length, 16, **settings) for length in (1, 9, 120, 230)])
    assert_served_right(reference.audit(run))


@requirement("sampling", setup=features.TWO_RANKS)
def test_sampling(engine, reference, workloads):
    """Both ranks MUST go on from the same sampled token, with the same penalties."""
    rows = [
        {"temperature": 1.0},
        {"temperature": 1.0, "top_k": 4},
        {"frequency_penalty": -0.5},
        {"repetition_penalty": 1.5},
    ]
    for form in FORMS:
        run = engine.generate(
            [workloads.request(12, 20, **settings, **workloads.logprobs(form)) for settings in rows * 2]
        )
        assert_served_right(reference.audit(run))


@requirement("mode", setup=features.TWO_RANKS)
def test_mode(engine, workloads):
    """The requested mode MUST serve the requests on both ranks."""
    runs = [serve_together(engine, batch, watch=True) for batch in workloads.watched_batches()]
    assert_mode_ran(runs, engine.backend, engine.mode, engine.traits)


@requirement("recompile", setup=features.TWO_RANKS, stage=Stage.UNTOUCHED_ENGINE, inside=True)
def test_recompile(engine, workloads):
    """After warmup, new batch sizes, sampling and penalties MUST compile nothing on either rank."""
    engine.inside.require_warmup()
    engine.boot.untouched()
    for rows in (1, 2, 9, 17):
        engine.generate([workloads.request(2 + 5 * row, 6, **SETTINGS[(rows + row) % 4]) for row in range(rows)])
    assert_nothing_compiled(engine.inside.compilations(), "Two ranks compiled", engine.inside.blind_probes)


@requirement("layout", variants=LAYOUTS, setup=LAYOUTS, where=can_be_split_so, inside=True)
def test_layout(engine, reference, workloads):
    """Split by tensors, stages, experts or context, the model MUST match the reference, and every rank MUST serve."""
    runs = [engine.generate(batch) for batch in uneven_traffic(workloads)]
    assert_served_right([entry for run in runs for entry in reference.audit(run)])
    assert_every_rank_served(engine.generate([workloads.request(5, 4) for _ in range(3)], watch=True))


@requirement(
    "replicas",
    variants=REPLICATED,
    setup={name: Setup.of(features, served=True) for name, features in REPLICATED.items()},
    where=can_be_split_so,
)
def test_replicas(engine, reference, workloads):
    """A data-parallel server MUST match the reference while a replica is idle and while all are busy, and use each."""
    lone, busy = uneven_traffic(workloads)
    crowd = [workloads.request(4, 32, **workloads.logprobs()) for _ in range(16)]
    runs = [engine.generate(batch) for batch in (lone, busy, crowd)]
    assert_served_right([entry for run in runs for entry in reference.audit(run)])
    tokens = [sum(run.counters.get(f"vllm:generation_tokens@{rank}", 0) for run in runs) for rank in range(2)]
    require(all(tokens), "A rank served nothing.", f"The engine is wrong: its replicas gave {tokens} tokens.")
