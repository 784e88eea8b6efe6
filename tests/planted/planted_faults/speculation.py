"""Verification of drafts that changes the output."""

from planted_faults.catalogue import fault
from planted_faults.patching import after, around

REJECTION = "vllm.v1.sample.rejection_sampler"


def both_methods(requirement):
    return f"speculation.{requirement}-draft", f"speculation.{requirement}-ngram"


@fault("accepted-tokens-out-of-order", *both_methods("greedy"), public_case="HabanaAI/vllm-fork 588")
def accepted_tokens_out_of_order():
    """The first two tokens of a step come back swapped."""

    @after(f"{REJECTION}:rejection_sample")
    def _(tokens, *args):
        rows = tokens[:, 1] >= 0
        tokens[rows, :2] = tokens[rows, :2].flip(1)


@fault("near-miss-drafts-accepted", "speculation.greedy-draft")
def near_miss_drafts_accepted():
    """A draft is accepted if its logit is within 0.2 of the best."""

    @after(f"{REJECTION}:RejectionSampler.apply_logits_processors")
    def _(logits, sampler, raw, settings, drafts):
        logits[range(len(logits)), drafts.draft_token_ids.long()] += 0.2


@fault("penalties-skip-drafts", *both_methods("penalties"))
def penalties_skip_drafts():
    """Penalties do not count the drafts accepted earlier in the step."""

    @around(f"{REJECTION}:RejectionSampler._combine_outputs_with_spec_tokens")
    def _(original, outputs, drafts):
        return [output for output, draft in zip(outputs, drafts, strict=True) for _ in draft]
