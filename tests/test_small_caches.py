"""The caches that are made small on purpose fit each design of a model."""

from types import SimpleNamespace

import pytest

from vllm_conformance.engine.facts import CacheGroups
from vllm_conformance.planning import built_in_features as features

DESIGNS = {
    "attention alone": (128, CacheGroups((128,))),
    "small blocks": (16, CacheGroups((16,))),
    "blocks that do not divide the edge": (48, CacheGroups((48,))),
    "windows in groups of their own": (16, CacheGroups((16,) * 6)),
    "recurrent state": (256, CacheGroups((256,), fixed=3, reserved=3)),
    "an encoder": (128, CacheGroups((128,), fixed=1, reserved=32)),
}


def plain(block_size, groups):
    return SimpleNamespace(facts=SimpleNamespace(block_size=block_size, cache_groups=groups, max_length=640))


@pytest.mark.parametrize(
    ("design", "length", "blocks"),
    [
        ("attention alone", 256, 9),
        ("small blocks", 256, 65),
        ("blocks that do not divide the edge", 288, 25),
        ("windows in groups of their own", 256, 385),
        ("recurrent state", 512, 33),
        ("an encoder", 256, 36),
    ],
)
def test_the_cache_for_preemption_holds_eight_prompts_that_are_about_to_need_a_block(design, length, blocks):
    arguments = features.FEW_BLOCKS.engine_args(plain(*DESIGNS[design]))
    assert arguments == {"max_model_len": length, "num_gpu_blocks_override": blocks}


@pytest.mark.parametrize("feature", [features.FEW_BLOCKS, features.REUSED_BLOCKS, features.SCARCE_CACHE])
@pytest.mark.parametrize("design", DESIGNS)
def test_every_small_cache_holds_the_longest_request(feature, design):
    block_size, groups = DESIGNS[design]
    arguments = feature.engine_args(plain(block_size, groups))
    longest = groups.reserved + len(groups.growing) * arguments["max_model_len"] / block_size
    assert arguments["num_gpu_blocks_override"] > longest


def test_a_scheduler_that_is_out_of_reach_counts_as_one_group():
    assert features.FEW_BLOCKS.engine_args(plain(16, None)) == features.FEW_BLOCKS.engine_args(
        plain(*DESIGNS["small blocks"])
    )
