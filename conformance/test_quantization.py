"""A quantised checkpoint is served as the model that its codes and scales stand for."""

from vllm_conformance.api import (
    assert_served_right,
    for_models_that_are,
    ignored_option,
    note,
    require,
    requirement,
    witness,
)

QUANTIZED = for_models_that_are("quantized")
# Kernels change their tiles, and often their code, at such numbers of tokens in a step.
ROWS = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191)


def note_kernels(engine):
    note(f"served by {engine.facts.resolved()['quantized_kernels'] or 'kernels that the engine does not show'}")


@requirement("parity", where=QUANTIZED)
def test_parity(engine, reference, workloads):
    """The logprobs MUST match a reference that holds the dequantised weights and rounds inputs as the scheme does."""
    settings = workloads.logprobs(prompt=True)
    lengths = (1, 2, 13, 70, min(250, workloads.reach - 24)) * workloads.scale
    run = engine.generate([workloads.request(length, 24, **settings) for length in lengths])
    note_kernels(engine)
    assert_served_right(reference.audit(run))


@requirement("rows", where=QUANTIZED)
def test_rows(engine, reference, workloads):
    """A step MUST be right at each number of tokens around a kernel's tile sizes."""
    settings = workloads.logprobs(prompt=True)
    runs = [engine.generate([workloads.request(rows, 2, **settings)]) for rows in ROWS if rows + 2 <= workloads.reach]
    note_kernels(engine)
    assert_served_right([entry for run in runs for entry in reference.audit(run)])


@requirement("in-effect", where=QUANTIZED, inside=True)
def test_in_effect(engine):
    """The engine MUST know the checkpoint's format, and each rank MUST serve it with a quantised method."""
    facts = engine.facts
    note_kernels(engine)
    require(
        facts.quantization and all(rank.quantized_kernels for rank in facts.ranks if rank.dtype),
        ignored_option("quantization"),
        f"The engine is wrong: it serves a {engine.checkpoint.quantization} checkpoint as {facts.quantization}.",
    )
    witness("a worker answered", facts.ranks)
