"""Penalties."""

from dataclasses import replace

from planted_faults.catalogue import fault
from planted_faults.patching import around


@fault("presence-ignored", "sampling.presence-penalty-logprobs", "sampling.presence-penalty-tokens")
def presence_ignored():
    """The presence penalty is ignored."""

    @around("vllm.v1.sample.sampler:Sampler.apply_penalties")
    def _(original, logits, metadata, outputs):
        return original(logits, replace(metadata, presence_penalties=metadata.presence_penalties * 0), outputs)
