"""Each of vLLM's pluggable layers is right at the shapes of real models, which tiny ones never reach.

A layer is built in a worker as a model builds it, so the platform's own version runs. It is held to fp64.
"""

from vllm_conformance.api import (
    Reason,
    Request,
    Setup,
    assert_operator_right,
    ignored_option,
    require,
    requirement,
    ruled_out,
    witness,
)

# Not the plain engine, as a wrong operator may write anywhere.
BENCH = Setup("operators", uncompiled=True)
# Query heads, KV heads and head size.
ATTENTION = {"64": (14, 2, 64), "80": (8, 8, 80), "96": (12, 4, 96), "128": (32, 8, 128), "256": (8, 1, 256)}
DECODE = 12
# Each output has positions of its own. They cross the edges of blocks and tiles, and the longest takes several chunks.
PROMPTS = (1, 15, 31, 58, 120, 250, 507)
ON_LLAMA = {
    "where": lambda scope: scope.model.name == "llama" and scope.in_plainest_mode,
    "needs": ["torch-layers"],
    "inside": True,
}


def judge(engine, workloads, operator):
    assert_operator_right(engine.inside.try_operator(operator, workloads.between(0, 2**30)))


@requirement(
    "shapes",
    variants=["norm", "activation", "rotary", "odd-rotary", "linear", "experts", "vocabulary"],
    setup=BENCH,
    # A model that Transformers' code serves has vLLM's attention, norms and linear layers, but its own RoPE.
    **ON_LLAMA,
)
def test_shapes(engine, workloads, variant):
    """The operator MUST be right at real widths, head sizes, positions and vocabularies, on each side of every tile."""
    judge(engine, workloads, variant)


@requirement("quantized", variants=["int8", "fp8"], setup=BENCH, **ON_LLAMA)
def test_quantized(engine, workloads, variant):
    """A linear layer of 8-bit weights MUST be right at real widths, if the platform has a kernel for it."""
    if engine.dtype == "float32":
        raise ruled_out(Reason.RELEASE, "quantised kernel for float32")
    judge(engine, workloads, f"{variant}-linear")


@requirement("lora", setup=BENCH, **ON_LLAMA | {"needs": ["torch-layers", "lora"]})
def test_lora(engine, workloads):
    """Each row MUST get its own adapter or none, at real widths and ranks."""
    judge(engine, workloads, "lora")


@requirement("strided", variants=["norm", "rotary", "linear"], setup=BENCH, **ON_LLAMA)
def test_strided(engine, workloads, variant):
    """The operator MUST be right on a slice of a fused projection's output, whose rows lie apart."""
    judge(engine, workloads, f"{variant}+strided")


@requirement("3d", variants=["norm", "activation", "rotary", "linear"], setup=BENCH, **ON_LLAMA)
def test_3d(engine, workloads, variant):
    """The operator MUST be right on an input that has an axis for the heads, or for a batch."""
    judge(engine, workloads, f"{variant}+3d")


@requirement("empty", variants=["norm", "activation", "rotary", "linear", "vocabulary"], setup=BENCH, **ON_LLAMA)
def test_empty(engine, workloads, variant):
    """Given no token, the operator MUST give an empty result of the right shape."""
    judge(engine, workloads, f"{variant}+empty")


def one_layer(name):
    heads, kv_heads, size = ATTENTION[name]
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size, "num_hidden_layers": 1}
    arguments = {"load_format": "dummy", "hf_overrides": shape | {"hidden_size": 32 * heads}}
    return Setup(f"heads-of-{name}", lambda plain: arguments, uncompiled=True)


@requirement("attention", variants=ATTENTION, setup={name: one_layer(name) for name in ATTENTION}, **ON_LLAMA)
def test_attention(engine, workloads, variant):
    """At this head size, attention over the paged cache MUST be right in prefill, in decode and in mixed batches."""
    if int(variant) not in (engine.backend.limits.head_sizes or [int(variant)]):
        raise ruled_out(Reason.DECLARED, f"head size {variant}")
    lengths = [length for length in PROMPTS if length + DECODE <= workloads.reach]
    samples = engine.inside.try_attention(
        [Request((3 + row,) * length, DECODE, arrives=row) for row, length in enumerate(lengths)]
    )
    shape = "{} heads of size {size}, {} KV heads".format(*ATTENTION[variant][:2], size=variant)
    require(all(shape in sample.what for sample in samples), ignored_option("hf_overrides"), f"It lacks {shape}.")
    assert_operator_right(samples)
    witness("prompts and outputs were attended to", len({sample.what.split()[0] for sample in samples}) > 1)
