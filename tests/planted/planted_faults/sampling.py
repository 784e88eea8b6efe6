"""Draws from the wrong distribution, or with the wrong randomness."""

from planted_faults.catalogue import both_forms, fault, variant
from planted_faults.patching import around, hooks

TEMPERATURE = both_forms("sampling.temperature")
TOP_K = both_forms("sampling.top-k")
TOP_P = both_forms("sampling.top-p")


@fault("temperature-ignored", *TEMPERATURE, public_case="tpu-inference 1386")
def temperature_ignored():
    """Every sampled request is drawn at temperature 1."""
    hooks().around_temperature(lambda original, logits: None)


@variant("temperature-5-percent-cold", 0.95, TEMPERATURE[1])
@variant("temperature-5-percent-hot", 1.05, TEMPERATURE[1])
def temperature_scaled(factor):
    """The temperature is 5% off."""
    hooks().around_temperature(lambda original, logits: original(logits.div_(factor)))


@variant("top-k-one-fewer", -1, *TOP_K)
@variant("top-k-one-more", 1, *TOP_K)
def top_k_off_by_one(change):
    """Top-k is off by one."""

    @around(hooks().TRUNCATE)
    def _(original, logits, k, p):
        return original(logits, None if k is None else (k + change).clamp(1, logits.shape[1]), p)


@fault("top-k-ties-depend-on-batch", "sampling.seeds-logprobs", public_case="50979")
def top_k_ties_depend_on_batch():
    """From 8 rows on, top-k keeps exactly k tokens; smaller batches keep all that tie with the last."""

    @around(hooks().TRUNCATE)
    def _(original, logits, k, p):
        if k is not None and len(logits) >= 8:
            ranks = logits.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
            logits = logits.masked_fill(ranks >= k[:, None], -float("inf"))
        elif k is not None:
            last = logits.sort(dim=1, descending=True).values.gather(1, k[:, None].long() - 1)
            logits = logits.masked_fill(logits < last, -float("inf"))
        return original(logits, None, p)


@fault("top-p-drops-crossing-token", *TOP_P)
def top_p_drops_crossing_token():
    """Top-p leaves out the token that takes the mass past p."""

    @around(hooks().TRUNCATE)
    def _(original, logits, k, p):
        logits = original(logits, k, p)
        if p is None:
            return logits
        last = logits.nan_to_num(neginf=float("inf")).amin(dim=1, keepdim=True)
        dropped = (logits == last) & (logits < logits.amax(dim=1, keepdim=True)) & (p[:, None] < 1)
        return logits.masked_fill(dropped, -float("inf"))


@fault("top-p-before-top-k", *TOP_P)
def top_p_before_top_k():
    """Top-p measures its mass before top-k has cut."""
    around(hooks().TRUNCATE)(lambda original, logits, k, p: original(original(logits, None, p), k, None))


@fault("min-p-before-temperature", *both_forms("sampling.min-p"))
def min_p_before_temperature():
    """Min-p cuts before the temperature is applied, not after."""
    hooks().cut_by_min_p_first()


@fault("sampler-sees-top-64", *TEMPERATURE)
def sampler_sees_top_64():
    """The sampler draws among the 64 likeliest tokens only."""

    @around(hooks().TRUNCATE)
    def _(original, logits, k, p):
        return original(logits.masked_fill(logits < logits.topk(64).values[:, -1:], -float("inf")), k, p)


@fault("lone-row-sampled-greedily", *TEMPERATURE)
def lone_row_sampled_greedily():
    """In a batch of one, a sampled request gets the best token."""
    hooks().greedy_when(lambda rows: rows == 1)


@fault("seed-ignored-beside-unseeded", *both_forms("sampling.seeds"), public_case="51226")
def seed_ignored_beside_unseeded():
    """Seeds count only if every row has one."""
    hooks().draw_with(lambda seeded, rows: seeded if len(seeded) == rows else {})


@fault("seed-lost-in-every-fourth-row", *both_forms("sampling.seeds"))
def seed_lost_in_every_fourth_row():
    """A quarter of the rows draw without their generators."""
    hooks().draw_with(lambda seeded, rows: {row: noise for row, noise in seeded.items() if row % 4 < 3})


@fault("rows-share-noise", "sampling.independence")
def rows_share_noise():
    """The unseeded rows of a step all draw with the same noise."""
    import torch

    noise_from = hooks().noise_from

    @hooks().draw_with
    def _(seeded, rows):
        seed = int(torch.randint(2**31, ()))
        return {row: noise_from(seed) for row in range(rows)} | seeded


@fault("seeded-noise-never-advances", "sampling.independence")
def seeded_noise_never_advances():
    """A seeded request draws every token with the same noise."""
    restarted = hooks().restarted
    hooks().draw_with(lambda seeded, rows: {row: restarted(noise) for row, noise in seeded.items()})
