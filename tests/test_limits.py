"""What a declaration or the installed stack rules out, and what it provides."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from vllm_conformance.backends import Gap, Provision, gpu, known_backends
from vllm_conformance.backends import hpu as gaudi
from vllm_conformance.core.errors import Unsupported, UsageError
from vllm_conformance.core.facts import Stack
from vllm_conformance.engine.environment import filled_in
from vllm_conformance.models.catalogue import built_in_models, find_model
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.planning import built_in_features as features
from vllm_conformance.planning.features import Setup
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.selection import Selection
from vllm_conformance.specs import limits
from vllm_conformance.specs.spec import EngineSpec

BARE = Stack((), {})


def spec_of(name, mode, dtype="bfloat16", model=None):
    backend = known_backends()[name]
    return EngineSpec(backend, model or built_in_models()["llama"], backend.mode(mode), dtype)


def checkpoint(*traits, **more):
    return Checkpoint("folder", 512, (), None, 64, None, (), frozenset(traits), **more)


def test_a_mode_that_the_stack_cannot_offer_is_unsupported_by_its_need():
    stack = Stack((), {}, unmet_needs=(gaudi.INTELS_TORCH.what,))
    limits.require_mode_offered(spec_of("hpu", "regional"), stack)
    limits.require_mode_offered(spec_of("hpu", "lazy"), Stack((), {}))
    with pytest.raises(Unsupported, match=r"Intel's fork of torch.* for mode lazy"):
        limits.require_mode_offered(spec_of("hpu", "lazy"), stack)


@pytest.mark.parametrize(
    ("backend", "dtype", "needs", "traits", "gap"),
    [
        ("cuda", "float32", ["lora"], [], "lora in float32"),
        ("rocm", "float32", [], ["mla"], "mla models in float32"),
        ("xpu", "float32", [], ["gated-delta"], "gated-delta models in float32"),
        ("hpu", "bfloat16", [], ["encoder-decoder"], "encoder-decoder models"),
        ("hpu", "bfloat16", ["prefix-caching"], ["alibi"], "prefix-caching for alibi models"),
    ],
)
def test_a_gap_takes_only_the_cases_that_have_all_that_it_names(backend, dtype, needs, traits, gap):
    spec = spec_of(backend, "eager", dtype)
    with pytest.raises(Unsupported, match=gap):
        limits.require_capable(spec, needs, lambda: traits)
    limits.require_capable(spec, [], lambda: ["moe"])
    if dtype == "float32":
        limits.require_capable(replace(spec, dtype="bfloat16"), needs, lambda: traits)


def test_a_cpu_that_has_an_fp8_cache_lacks_it_only_for_unaligned_heads():
    spec = spec_of("cpu", "eager")
    # A host without AVX-512 lacks the cache for every model, which would hide the gap.
    spec = replace(spec, backend=replace(spec.backend, limits=replace(spec.backend.limits, lacks={})))
    with pytest.raises(Unsupported, match="lacks fp8-kv-cache for unaligned-heads models"):
        limits.require_capable(spec, ["fp8-kv-cache"], lambda: ["unaligned-heads"])
    limits.require_capable(spec, ["fp8-kv-cache"], lambda: ["moe"])
    limits.require_capable(spec, [], lambda: ["unaligned-heads"])
    limits.require_capable(spec, [], lambda: ["moe"])


@pytest.mark.parametrize(
    ("declare", "advice"),
    [
        (lambda: Gap("none"), "must name a trait or a capability"),
        (lambda: Gap("none", trait="alibl"), "did you mean 'alibi'"),
        (lambda: Provision("recurent"), "did you mean 'recurrent'"),
    ],
)
def test_a_gap_or_a_provision_that_names_nothing_known_is_refused(declare, advice):
    with pytest.raises(ValueError, match=advice):
        declare()


def test_a_trait_and_a_recipe_set_variables_and_the_mode_has_the_last_word(tmp_path):
    file = tmp_path / "own.toml"
    file.write_text('model_type = "llama"\nenv = { OWN = true, COUNT = 2, PT_HPU_LAZY_MODE = "1" }')
    spec = spec_of("hpu", "eager", model=find_model(str(file)))
    assert "VLLM_CONTIGUOUS_PA" not in spec.switches(checkpoint())
    wanted = {"VLLM_CONTIGUOUS_PA": "true", "OWN": "true", "COUNT": "2", "PT_HPU_LAZY_MODE": "0"}
    assert wanted.items() <= spec.switches(checkpoint("alibi")).items()

    file.write_text('model_type = "llama"\nenv = { "A=B" = "1" }')
    with pytest.raises(UsageError, match="env cannot set 'A=B'"):
        find_model(str(file))


@pytest.mark.parametrize(
    ("backend", "model", "of_setup", "budget"),
    [
        ("hpu", checkpoint(), {}, 192),
        ("hpu", checkpoint("recurrent"), {}, 256),
        ("hpu", checkpoint("recurrent", state_chunk=96), {}, 384),
        ("hpu", checkpoint(), features.NGRAM.engine_args, 72 * 4),
        ("cpu", checkpoint("recurrent", state_chunk=256), {}, 192),
    ],
)
def test_the_prefill_budget_follows_the_backend_the_model_and_the_drafts(backend, model, of_setup, budget):
    assert spec_of(backend, "eager").arguments(model, of_setup, False)["max_num_batched_tokens"] == budget


def test_a_warmup_that_counts_tokens_up_gets_a_vocabulary_that_reaches():
    assert spec_of("hpu", "regional").served_model.vocabulary > 640 + 192
    assert not spec_of("cpu", "eager").served_model.vocabulary


def test_an_encoder_decoder_model_is_not_asked_for_prompt_embeddings():
    plain = spec_of("cpu", "eager")
    with_embeddings = replace(plain, setup=Setup.of([features.PROMPT_EMBEDDINGS]))
    limits.require_servable(plain, checkpoint("encoder-decoder"), BARE)
    limits.require_servable(with_embeddings, checkpoint(), BARE)
    with pytest.raises(Unsupported, match="no prompt of embeddings"):
        limits.require_servable(with_embeddings, checkpoint("encoder-decoder"), BARE)


def test_a_backend_with_its_own_models_says_which():
    with pytest.raises(Unsupported, match="lacks a mixtral model; it has llama"):
        limits.require_servable(spec_of("spyre", "eager", "float32"), checkpoint(model_type="mixtral"), BARE)


def test_gaudis_devices_are_its_module_ids(tmp_path, monkeypatch):
    for index, module in enumerate(("10", "4", "7")):
        (tmp_path / f"accel{index}" / "device").mkdir(parents=True)
        (tmp_path / f"accel{index}" / "device" / "module_id").write_text(f"{module}\n")
    monkeypatch.setattr(gaudi, "ACCELERATORS", tmp_path)
    monkeypatch.setattr(gaudi, "OPEN_TO_US", tmp_path / "dev")
    (tmp_path / "dev").mkdir()
    for name in ("accel0", "accel1"):
        (tmp_path / "dev" / name).touch()
    assert gaudi.module_ids() == ["4", "10"]


def test_a_declared_variable_gets_the_model_and_one_free_port():
    found = filled_in({"PORT": "{port}", "URL": "tcp://127.0.0.1:{port}", "MODEL": "{model}"}, "a{port}")
    assert found == {"PORT": str(int(found["PORT"])), "URL": f"tcp://127.0.0.1:{found['PORT']}", "MODEL": "a{port}"}


def test_rocms_standard_profile_has_each_attention_backend():
    cases = plan(Selection("standard", ("rocm",)))
    asked = {case.mode.engine_args.get("attention_backend") for case in cases}
    assert asked >= {None, "TRITON_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "ROCM_AITER_MLA"}


def test_a_run_on_one_model_does_not_judge_the_source_of_the_others():
    cases = plan(Selection("standard", ("hpu",), (built_in_models()["llama"],)))
    assert {"dispatch.source", "dispatch.installed-source"} & {case.requirement.id for case in cases} == {
        "dispatch.source"
    }


@pytest.mark.parametrize("name", [name for name, model in built_in_models().items() if model.recipe.engine])
def test_a_step_holds_a_whole_prompt_where_a_recipe_may_not_split_one(name):
    arguments = spec_of("cpu", "eager", model=built_in_models()[name]).arguments(checkpoint(), {}, False)
    assert arguments["enable_chunked_prefill"] or arguments["max_num_batched_tokens"] >= arguments["max_model_len"]


def test_an_option_that_the_release_has_lost_is_unsupported_by_its_name():
    stack = replace(BARE, engine_arguments=frozenset({"enable_prefix_caching"}))
    limits.require_options(["enable_prefix_caching"], stack)
    with pytest.raises(Unsupported, match="has no engine argument mamba_cache_mode"):
        limits.require_options(["enable_prefix_caching", "mamba_cache_mode"], stack)


@pytest.mark.parametrize(
    ("mode", "offered", "given"), [("align", False, None), ("align", True, "align"), ("all", False, "all")]
)
def test_a_release_with_one_way_to_cache_states_is_still_tested(mode, offered, given):
    facts = SimpleNamespace(block_size=16, max_length=640)
    plain = SimpleNamespace(takes=lambda name: offered, facts=facts, reference=SimpleNamespace(checkpoint=checkpoint()))
    assert features.state_cache(mode).engine_args(plain).get("mamba_cache_mode") == given


def test_sparse_attention_on_rocm_gets_aiter_or_is_unsupported():
    spec = spec_of("rocm", "eager")
    assert spec.switches(checkpoint("sparse"))["VLLM_ROCM_USE_AITER"] == "1"
    with pytest.raises(Unsupported, match=r"AMD's AITER.* for a sparse model"):
        limits.require_servable(spec, checkpoint("sparse"), replace(BARE, unmet_needs=(gpu.AITER.what,)))


@pytest.mark.parametrize(("gib", "share"), [(80, 0.1), (18, 0.33), (4, 0.9)])
def test_a_small_slice_of_a_gpu_gets_a_share_that_can_boot(gib, share):
    assert spec_of("cuda", "eager").arguments(checkpoint(), {}, False, gib * 2**30)["gpu_memory_utilization"] == share
