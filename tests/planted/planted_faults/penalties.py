"""Penalties with the wrong history, the wrong formula or none."""

from dataclasses import replace

from planted_faults.catalogue import both_forms, fault
from planted_faults.patching import hooks

REPETITION = both_forms("sampling.repetition-penalty")
PRESENCE = both_forms("sampling.presence-penalty")
FREQUENCY = both_forms("sampling.frequency-penalty")


def repetition_only(metadata):
    none = metadata.presence_penalties * 0
    return replace(metadata, presence_penalties=none, frequency_penalties=none)


def without_repetition(metadata):
    return replace(metadata, repetition_penalties=metadata.repetition_penalties**0)


@fault("presence-ignored", *PRESENCE, public_case="tt-xla 3331")
def presence_ignored():
    """The presence penalty is ignored."""

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        return original(logits, replace(metadata, presence_penalties=metadata.presence_penalties * 0), outputs)


@fault("fast-sampler-skips-penalties", REPETITION[1], PRESENCE[1], FREQUENCY[1])
def fast_sampler_skips_penalties():
    """Penalties apply only in steps for which logprobs are asked."""

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        return logits if metadata.max_num_logprobs is None else original(logits, metadata, outputs)


@fault("penalty-history-stale", *both_forms("sampling.penalties-together"), public_case="vllm-gaudi 1761")
def penalty_history_stale():
    """The penalties' history lacks the newest token."""

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        return original(logits, metadata, [output[:-1] for output in outputs])


@fault("penalties-crash-in-decode", *REPETITION, public_case="vllm-gaudi 769")
def penalties_crash_in_decode():
    """The prompt's tokens are gone after the prefill, and the penalties assert that they are there."""

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        return original(logits, replace(metadata, prompt_token_ids=None) if all(outputs) else metadata, outputs)


@fault("repetition-always-divides", *both_forms("sampling.logit-sign"), public_case="tt-metal 33543")
def repetition_always_divides():
    """The repetition penalty divides negative logits too."""
    import torch

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        for row, prompt in enumerate(metadata.prompt_token_ids.tolist()):
            seen = torch.tensor(list({*prompt, *outputs[row]} - {logits.shape[1]}))
            logits[row, seen] /= metadata.repetition_penalties[row]
        return original(logits, without_repetition(metadata), outputs)


@fault("repetition-forgets-long-prompts", *REPETITION)
def repetition_forgets_long_prompts():
    """The repetition penalty sees only the first 256 tokens of a prompt."""

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        return original(logits, replace(metadata, prompt_token_ids=metadata.prompt_token_ids[:, :256]), outputs)


@fault("penalty-history-is-a-window", "scheduling.long-decode")
def penalty_history_is_a_window():
    """The penalties remember only the last 128 tokens of the output."""

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        return original(logits, metadata, [output[-128:] for output in outputs])


@fault("frequency-counts-prompt", *FREQUENCY)
def frequency_counts_prompt():
    """Frequency and presence penalties count the prompt's tokens too."""

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        prompts = [row[row < logits.shape[1]].tolist() for row in metadata.prompt_token_ids]
        return original(logits, metadata, [a + b for a, b in zip(prompts, outputs, strict=True)])


@fault("frequency-5-percent", "scheduling.long-decode")
def frequency_5_percent():
    """The frequency penalty is 5% too weak."""

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        weaker = replace(metadata, frequency_penalties=metadata.frequency_penalties * 0.95)
        return original(logits, weaker, outputs)


@fault("repetition-applied-last", *both_forms("sampling.penalties-together"))
def repetition_applied_last():
    """The repetition penalty comes after the other two."""

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        logits = original(logits, without_repetition(metadata), outputs)
        return original(logits, repetition_only(metadata), outputs)


@fault("penalties-stop-at-row-32", *both_forms("sampling.penalties-together"))
def penalties_stop_at_row_32():
    """Rows past the first 32 get no presence or frequency penalty."""

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        rest = original(logits.clone(), repetition_only(metadata), outputs)[32:]
        logits = original(logits, metadata, outputs)
        logits[32:] = rest
        return logits


@fault("prompts-padded-with-token-0", *both_forms("sampling.padding"))
def prompts_padded_with_token_0():
    """Shorter prompts are padded with token 0, which is then penalised."""

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        prompts = metadata.prompt_token_ids % logits.shape[1]
        return original(logits, replace(metadata, prompt_token_ids=prompts), outputs)
