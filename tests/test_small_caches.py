"""The caches that are made small on purpose fit each design of a model."""

from types import SimpleNamespace

import pytest

from vllm_conformance.core.facts import CacheGroups
from vllm_conformance.internals.cache_groups import cache_groups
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
    facts = SimpleNamespace(block_size=block_size, cache_groups=groups, max_length=640)
    return SimpleNamespace(facts=facts, takes=lambda name: True)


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


@pytest.mark.parametrize(
    ("block_size", "positions", "chosen", "length"),
    [
        (384, 1024, {}, None),
        (640, 1024, {}, 768),
        (640, None, {}, 768),
        (640, 700, {}, 700),
        (640, 1024, {"max_model_len": 640}, None),
    ],
)
def test_a_state_cache_gets_room_beyond_a_block_unless_the_length_was_chosen(block_size, positions, chosen, length):
    engine = plain(block_size, None)
    engine.reference, engine.chosen = SimpleNamespace(checkpoint=SimpleNamespace(max_length=positions)), chosen
    assert features.state_cache("align").engine_args(engine).get("max_model_len") == length


def group_with_a_spec(kind, block_size, most):
    members = {"block_size": block_size, "page_size_bytes": 10, "max_memory_usage_bytes": lambda *_: 10 * most}
    return SimpleNamespace(kv_cache_spec=type(f"{kind}Spec", (), members)())


def group_with_a_manager(kind, block_size, most):
    manager = type(f"{kind}Manager", (), {})
    return SimpleNamespace(manager_cls=manager, block_size=block_size, max_allocated_blocks_per_request=lambda _: most)


@pytest.mark.parametrize("group", [group_with_a_spec, group_with_a_manager])
def test_groups_are_read_alike_before_and_after_vllm_0_35(group):
    groups = [group("FullAttention", 16, 40), group("SlidingWindow", 32, 3), group("Mamba", 640, 2)]
    cache = SimpleNamespace(kv_cache_groups=[*groups, group("CrossAttention", 16, 64)])
    config = SimpleNamespace(model_config=SimpleNamespace(hf_config=SimpleNamespace(max_source_positions=50)))
    assert cache_groups(cache, config) == CacheGroups((16, 32), fixed=2 + 4, reserved=2 + 64)
