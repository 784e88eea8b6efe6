"""The user's engine arguments, from the way they are typed to what an engine is given. Nothing here boots one."""

from dataclasses import dataclass, field, replace
from enum import Enum

import pytest

from vllm_conformance.backends.cpu import CPU
from vllm_conformance.backends.gpu import CUDA
from vllm_conformance.cli import main
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.facts import EngineFacts, GivenArguments
from vllm_conformance.core.options import SELECTORS
from vllm_conformance.engine.http.command import option_words
from vllm_conformance.internals.in_force import in_force
from vllm_conformance.models.catalogue import find_model, hub_model
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.planning.engine_arguments import MAX_FILE_BYTES, as_table, read_entries
from vllm_conformance.planning.features import PLAIN, Setup
from vllm_conformance.planning.selection import select
from vllm_conformance.specs import sizes
from vllm_conformance.specs.given import unfollowed
from vllm_conformance.specs.spec import EngineSpec

YAML = "max-model-len: 8192\nno-enable-prefix-caching: true\ncompilation-config:\n  custom_ops: [all]\n"
MEANT = {"max_model_len": 8192, "enable_prefix_caching": False, "compilation_config": {"custom_ops": ["all"]}}
CHECKPOINT = Checkpoint("folder", 512, (), None, 64, None, (), frozenset(), cache_values_per_token=768)


def read_engine_arguments(file, assignments):
    return as_table(read_entries(file, assignments))


def from_file(tmp_path, content, *assignments):
    (tmp_path / "serve.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_engine_arguments(str(tmp_path / "serve.yaml"), assignments)


@pytest.mark.parametrize(
    "saved",
    [
        YAML,
        "\ufeff" + YAML,
        YAML.replace("\n", "\r\n\r\n"),
        YAML.replace("max-model-len", "MAX_MODEL_LEN"),
        "---\n# ours\n" + YAML,
        "max_model_len: 4\n" + YAML,
        YAML.replace("\n  custom_ops: [all]", """ '{"custom_ops": ["all"]}' """),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, saved):
    assert from_file(tmp_path, saved) == MEANT


def test_assignments_mean_the_same_and_win_over_the_file(tmp_path):
    typed = ["--max-model-len = 8192", "enable_prefix_caching=False", 'compilation-config.custom_ops=["all"]']
    assert read_engine_arguments(None, typed) == MEANT
    both = from_file(tmp_path, YAML, "compilation_config.mode=0", "chat-template=a=b")
    assert (both["compilation_config"], both["chat_template"]) == ({"custom_ops": ["all"], "mode": 0}, "a=b")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "one argument a line"),
        ("- a\n", "one argument a line"),
        ("a: [", "line 1"),
        (YAML.encode("utf-16"), "utf-8"),
        ("a: !!python/object/apply:os.getcwd []", "python/object"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "1 MiB", id="huge"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(UsageError, match=f"(?s)serve.yaml.*{cause}"):
        from_file(tmp_path, content)


@pytest.mark.parametrize(
    ("typed", "cause"), [("enforce-eager", "NAME=VALUE"), ("a..b=1", "NAME=VALUE"), ("a={b: 1}", "not JSON")]
)
def test_a_bad_assignment_is_refused(typed, cause):
    with pytest.raises(UsageError, match=cause):
        read_engine_arguments(None, [typed])


def test_null_is_a_value_for_a_models_setting(tmp_path):
    given = from_file(tmp_path, "hf-overrides: {sliding_window: null}\nblock-size: null\n")
    assert given == {"hf_overrides": {"sliding_window": None}}
    assert booted_with(**given)["hf_overrides"] == {"sliding_window": None}


def test_a_secret_reaches_neither_a_cases_command_nor_a_refusal(tmp_path):
    typed = ['additional-config={"credentials": "hunter2"}', "hf-token=hunter2", "hf-overrides.eos_token_id=2"]
    selection = select({name: option.get("default") for name, option in SELECTORS.items()} | {"engine-arg": typed})
    assert "hunter2" not in str([selection.argument_options, selection.record()])
    assert selection.argument_options[-1] == f"--engine-arg={typed[-1]}"
    with pytest.raises(UsageError, match="line 1") as refusal:
        from_file(tmp_path, "api-key: hunter2: x")
    assert "hunter2" not in str(refusal.value)


def test_arguments_that_name_a_mode_or_a_dtype_select_it(capsys):
    assert main(["list", "--backend=cpu", "--engine-arg=enforce-eager=true", "--engine-arg=dtype=half"]) == 0
    printed = capsys.readouterr()
    assert {tuple(line.split("/")[2:4]) for line in printed.out.split()} == {("eager", "float16")}
    assert "select only the mode eager, which is too little to ship on" in printed.err
    assert main(["list", "--backend=cpu", "--dtype=bf16", "--engine-arg=dtype=half"]) == 2


def spec(mode="compile", backend=CPU, model=None, setup=PLAIN, profile="standard", **given):
    return EngineSpec(
        backend, model or find_model("llama"), backend.mode(mode), "bfloat16", setup, GivenArguments(given), profile
    )


def booted_with(**options):
    return spec(**options).arguments(CHECKPOINT, {}, False)


def test_arguments_never_change_a_cells_mode():
    assert "enforce_eager" not in booted_with(mode="compile", enforce_eager=True)
    assert booted_with(mode="eager", enforce_eager=False)["enforce_eager"] is True
    assert booted_with(mode="stock", compilation_config={"mode": 3, "backend": "x"})["compilation_config"] == {
        "mode": 1,
        "backend": "x",
    }


@pytest.mark.parametrize(
    ("given", "following"),
    [
        ({"max_num_seqs": 256}, {"max_num_batched_tokens": 512}),
        ({"max_num_batched_tokens": 64}, {"max_num_seqs": 64, "max_model_len": 640}),
        ({"max_num_batched_tokens": 2048}, {"max_model_len": 2496}),
        ({"block_size": 512}, {"max_model_len": 1152}),
        ({"enable_chunked_prefill": False, "max_model_len": 4096}, {"max_num_batched_tokens": 4096}),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 512}, {"max_model_len": 512}),
        ({"max_model_len": 2**17}, {"kv_cache_memory_bytes": 2**18 * 768 * 2}),
        ({"gpu_memory_utilization": 0.5}, {"kv_cache_memory_bytes": None}),
    ],
)
def test_the_suites_sizes_follow_the_users(given, following):
    arguments = booted_with(**given)
    assert {name: arguments.get(name) for name in given | following} == given | following


def test_a_long_context_is_the_profiles_unless_the_arguments_set_one():
    large = Setup("large", large=True)
    lengths = [
        spec(setup=large, **own).served_model.length for own in ({}, {"profile": "release"}, {"max_model_len": 50000})
    ]
    assert lengths == [8448, 33024, 50000]


def test_a_long_context_fits_the_step_of_an_engine_that_splits_no_prompt():
    whole = {"enable_chunked_prefill": False, "max_num_batched_tokens": 4096}
    assert spec(setup=Setup("large", large=True), **whole).length == 4096


def test_a_real_encoder_decoder_model_has_room_for_the_sound_of_every_row():
    whisper = replace(CHECKPOINT, traits=frozenset(["encoder-decoder"]), max_length=448, encoder_length=1500)
    arguments = spec(model=hub_model("owner/name"), max_num_seqs=8).arguments(whisper, {}, False)
    assert (arguments["enable_chunked_prefill"], arguments["max_num_batched_tokens"]) == (False, 12000)
    wide = replace(whisper, cache_values_per_token=2**16)
    assert sizes.cache_bytes(wide, False, "bfloat16", 448, 72) > 72 * 1500 * 2**16 * 2


@pytest.mark.parametrize(
    ("given", "stored", "beyond_the_reference"),
    [
        ({"quantization": "fp8"}, {}, "quantization=fp8"),
        ({"quantization": "awq_marlin"}, {"quantization": "awq"}, None),
        ({"quantization": "acme", "quantization_config": {"bits": 3}}, {"has_dequantized": True}, None),
        ({"kv_cache_dtype": "int4"}, {"has_dequantized": True}, "kv_cache_dtype=int4"),
    ],
)
def test_the_reference_follows_a_quantisation_whose_weights_it_has(given, stored, beyond_the_reference):
    assert unfollowed(given, find_model("llama"), replace(CHECKPOINT, **stored)) == beyond_the_reference


def test_a_real_checkpoint_takes_arguments_too():
    real = spec(model=hub_model("owner/name"), max_model_len=2048, hf_overrides={"rope_theta": 5})
    assert real.arguments(CHECKPOINT, {}, False)["max_model_len"] == 2048
    assert (
        "reasoning_parser"
        in booted_with(model=real.model, reasoning_parser="qwen3").keys() - booted_with(reasoning_parser="qwen3").keys()
    )
    assert (real.served_model.length, real.served_model.overrides) == (0, {"rope_theta": 5})


def test_a_variant_is_held_to_its_arguments_and_eager_is_not_held_to_the_compilers():
    def binding(of):
        facts = EngineFacts("bfloat16", 16, 640, 72, 192, True, 1, ())
        return of.binding_arguments(of.arguments(CHECKPOINT, {}, False), facts)

    assert binding(spec("compile+triton-attn", CUDA))["attention_backend"] == "TRITON_ATTN"
    assert "cudagraph_capture_sizes" in binding(spec("compile", CUDA, cudagraph_capture_sizes=[1]))
    assert "cudagraph_capture_sizes" not in binding(spec("eager", CUDA, cudagraph_capture_sizes=[1]))


class Graphs(Enum):
    FULL = 2
    FULL_DECODE_ONLY = (2, 0)


@dataclass
class Part:
    cache_dtype: str = "fp8_e4m3"
    max_model_len: int = 640
    cudagraph_mode: Graphs = Graphs.FULL_DECODE_ONLY
    custom_ops: tuple = ("+rms_norm", "none")
    cudagraph_capture_sizes: tuple = (1, 2)


@dataclass
class Config:
    cache_config: Part = field(default_factory=Part)
    compilation_config: Part = field(default_factory=Part)
    speculative_config: None = None
    lora_config: None = None


@pytest.mark.parametrize(
    ("asked", "in_its_place"),
    [
        ({"kv_cache_dtype": "fp8"}, None),
        ({"kv_cache_dtype": "fp8_e5m2"}, "fp8_e4m3"),
        ({"max_model_len": -1}, None),
        ({"max_model_len": 8192}, "640"),
        ({"compilation_config": {"cudagraph_mode": "full_decode_only"}}, None),
        ({"compilation_config": {"cudagraph_mode": "FULL"}}, "FULL_DECODE_ONLY"),
        ({"compilation_config": {"custom_ops": ["+rms_norm"]}}, None),
        ({"cudagraph_capture_sizes": [2, 1]}, None),
        ({"cudagraph_capture_sizes": [1, 2, 512]}, "(1, 2)"),
        ({"speculative_config": {"method": "ngram"}}, "None"),
        ({"enable_lora": True}, "False"),
    ],
)
def test_an_argument_is_kept_or_its_replacement_is_named(asked, in_its_place):
    found = in_force(Config(), asked)
    assert (len(found.kept), list(found.overridden.values())) == ((0, [in_its_place]) if in_its_place else (1, []))


def test_a_value_stays_one_word_of_the_servers_command():
    assert option_words("chat_template", "--host 0.0.0.0; x") == ["--chat-template=--host 0.0.0.0; x"]
    assert option_words("enable_prefix_caching", False) == ["--no-enable-prefix-caching"]
    assert option_words("hf_overrides", {"a": True}) == ['--hf-overrides={"a": true}']
