"""The designs of a model that a backend may treat in a way of its own."""

from typing import Literal, get_args

Trait = Literal[
    "encoder-decoder",
    "moe",
    "mla",
    "sparse",
    "recurrent",
    "gated-delta",
    "alibi",
    "unaligned-heads",
    "quantized",
    "vision",
    "pooling",
    # Transformers has no such model.
    "unreferenced",
    # Only a booted engine shows this one: vLLM replays graphs of the model's Python code, and does not compile it.
    "breakable-graphs",
]
TRAITS: tuple[Trait, ...] = get_args(Trait)
