"""Verification of drafts that changes the output."""

from planted_faults.catalogue import fault, variant
from planted_faults.patching import after, around, before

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


PROPOSER = "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer"


def in_proposals(change):
    @around(f"{PROPOSER}.propose")
    def _(original, proposer, *args, **given):
        return original(proposer, *args, **given | change(given))


@variant("eagle-states-one-row-late", None, "speculation.drafts-eagle")
@variant("mtp-states-one-row-late", None, "speculation.drafts-mtp", "speculation.drafts-eagle3", model="qwen2")
def states_one_row_late(_):
    """The drafter gets each token's hidden state with the token after it. The output stays right."""
    in_proposals(lambda given: {"target_hidden_states": given["target_hidden_states"].roll(1, 0)})


@fault("later-drafts-keep-their-position", "speculation.drafts-eagle", "speculation.drafts-draft")
def later_drafts_keep_their_position():
    """The second and third drafts of a step are made at the position of the first."""
    first = []

    @before(f"{PROPOSER}.propose")
    def _(*args):
        first.clear()

    @around(f"{PROPOSER}._get_positions")
    def _(original, proposer, count):
        first.append(count)
        return (original(proposer, count) - (len(first) - 1)).clamp(min=0)
