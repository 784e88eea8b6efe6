"""Features compose, and each one's proof tells an engine that took it from one that did not."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from vllm_conformance.api import Feature, RoundKeysAndValues, Setup, deployments, features, requirement
from vllm_conformance.core.errors import Nonconformance, UsageError
from vllm_conformance.core.facts import CacheGroups, EngineFacts, Rank
from vllm_conformance.core.traffic import Run, Step
from vllm_conformance.planning.discovery import _named_apart, all_requirements

RANK = Rank(("Platform",), "bfloat16", "cpu", 0, 0, kv_cache_bytes_per_value=2, tensor_parallel_size=1)
HIDDEN = Rank(("Platform",), None, None, 0, 0)
PLAIN = EngineFacts("bfloat16", 128, 640, 72, 192, True, 1, (RANK,), kv_cache_blocks=682)
PLAIN_ENGINE = SimpleNamespace(facts=PLAIN, chosen={}, reference=mock.Mock(), takes=lambda name: True)
BUILT_IN = [each for each in (vars(features) | vars(deployments)).values() if isinstance(each, Feature)]


def holds(feature, **facts):
    return bool(feature.took_effect(replace(PLAIN, **facts)))


@pytest.mark.parametrize("feature", BUILT_IN, ids=lambda feature: feature.name)
def test_an_engine_that_ignores_a_feature_fails(feature):
    setup = Setup.of([feature])
    groups = CacheGroups((128, 128)) if feature is features.ONE_CACHE else None
    with pytest.raises(Nonconformance, match=f"ignored it: {feature.name}"):
        setup.require_in_effect(replace(PLAIN, asked=setup.arguments(PLAIN_ENGINE), cache_groups=groups))


def test_every_option_of_the_suites_own_checks_comes_with_a_proof():
    bare = [each.id for each in all_requirements().values() if each.setup.engine_args(PLAIN_ENGINE)]
    # These read their proof from the layer that they test.
    assert [each for each in bare if not each.startswith("kernel.attention-")] == []


def test_the_caches_tensors_outweigh_the_configuration_where_a_rank_shows_them():
    assert holds(features.FP8_KV_CACHE, ranks=(replace(RANK, kv_cache_bytes_per_value=1),))
    assert not holds(features.FP8_KV_CACHE, kv_cache_dtype="fp8")
    assert holds(features.FP8_KV_CACHE, kv_cache_dtype="fp8_e4m3", ranks=(HIDDEN,))
    assert not holds(features.FP8_KV_CACHE, ranks=(HIDDEN,))


def test_two_ranks_must_be_in_one_group_unless_the_worker_hides_its_layers():
    assert holds(features.TWO_RANKS, parallel={"tensor": 2}, ranks=(replace(RANK, tensor_parallel_size=2),) * 2)
    assert not holds(features.TWO_RANKS, parallel={"tensor": 2})
    assert not holds(features.TWO_RANKS, parallel={"tensor": 2}, ranks=(replace(RANK, tensor_parallel_size=None),))
    assert holds(features.TWO_RANKS, parallel={"tensor": 2}, ranks=(HIDDEN,))


def test_a_configuration_that_claims_a_feature_is_held_to_its_steps():
    setup = Setup.of([features.NGRAM, features.ONE_SEQUENCE])
    drafting = {"vllm:spec_decode_num_draft_tokens": 3}
    setup.require_shown_in([Run((), (Step(0, 1, 0),)), Run((), (), drafting)])
    for run, name in ((Run((), (Step(0, 1, 0),)), "ngram"), (Run((), (Step(0, 2, 0),), drafting), "one-sequence")):
        with pytest.raises(Nonconformance, match=f"ignored it: {name}"):
            setup.require_shown_in([run])


def test_features_compose_in_any_order():
    longer = Feature("longer", {"speculative_config": {"max_model_len": 99}}, lambda facts: True)
    chosen = [features.TWO_RANKS, features.NGRAM, features.FP8_KV_CACHE, longer]
    setup = Setup.of(chosen)
    assert setup == Setup.of(reversed(chosen))
    assert setup.name == "fp8-kv-cache+longer+ngram+tp2"
    assert set(setup.all_needs) == {"tensor-parallel", "ngram-speculation", "fp8-kv-cache"}
    assert setup.reference == RoundKeysAndValues("e4m3")
    arguments = setup.arguments(PLAIN_ENGINE)
    assert (arguments["tensor_parallel_size"], arguments["kv_cache_dtype"]) == (2, "fp8")
    assert {"method": "ngram", "max_model_len": 99}.items() <= arguments["speculative_config"].items()


def test_features_that_contradict_each_other_are_refused():
    with pytest.raises(UsageError, match="two features set method"):
        Setup.of([features.NGRAM, features.DRAFT_MODEL]).arguments(PLAIN_ENGINE)


def test_a_set_up_in_the_released_form_still_works_and_takes_no_other_set_ups_engine():
    own = Setup("tp2", lambda plain: {"block_size": plain.facts.block_size * 2}, ("tensor-parallel",), False, False)
    [declared] = requirement("own", setup=own)(lambda: None).requirements
    assert (declared.needs, declared.setup.arguments(PLAIN_ENGINE)) == (("tensor-parallel",), {"block_size": 256})
    named = {}
    setups = [Setup.of([features.TWO_RANKS]), own, Setup.of([features.TWO_RANKS]), own]
    assert [_named_apart(each, named).name for each in setups] == ["tp2", "tp2-2", "tp2", "tp2-2"]
