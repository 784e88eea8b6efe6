"""A model that is split over two ranks is the same model."""

from vllm_conformance.api import FORMS, assert_mode_ran, assert_served_right, features, requirement, serve_together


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
