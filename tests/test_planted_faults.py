"""The suite catches and names faults planted in real vLLM. benchmarks/detection.py plants them all."""

import linecache
import re
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from running import PLANTED, ROOT, cases, environment, execute, records, suite

from vllm_conformance import cli
from vllm_conformance.backends.cpu import CPU
from vllm_conformance.diagnosis.explain import Explainer
from vllm_conformance.planning.engine_arguments import read_entries
from vllm_conformance.pool.host import Host
from vllm_conformance.pool.pool import EnginePool, Settings
from vllm_conformance.results.explanation import Explanation
from vllm_conformance.results.known import load_known_failures

sys.path.insert(0, str(PLANTED))

from logprobs_close import is_close
from planted_faults import FAULTS
from trials import bench, trial

POOLING = ("bert-reranker", "clip")
PLANTED_IN = "0.32.0"
LOGPROBS_DIFFER = "The engine's logprobs differ from the reference"
RULED_OUT = "The engine chose tokens that the request rules out"
# Fault, requirement, status, and a pattern for the message.
QUICK = [
    ("rope-angles-in-bf16", "parity.prompt", "fail", f"{LOGPROBS_DIFFER}.*wrong in the prompt"),
    ("class-test-raises", "dispatch.layers", "fail", r"before model\.layers\.0 finished.*OptimizedModule"),
    ("padding-row-overwrites-cache", "batch.around-8", "fail", rf"{LOGPROBS_DIFFER}.*request 0 \(124-token"),
    ("batch-1-crashes", "batch.drain", "crash", "IndexError: planted"),
    ("max-num-seqs-1-fails-warmup", "batch.max-num-seqs-1", "blocked", "warmup needs two sequences"),
    (
        "repetition-always-divides",
        "sampling.logit-sign-tokens",
        "fail",
        f"{RULED_OUT}.*repetition_penalty=1.5",
    ),
    ("temperature-5-percent-hot", "sampling.temperature-tokens", "fail", "too hot"),
    (
        "penalties-recompile-with-history",
        "recompile.later-penalties",
        "fail",
        "compiled: count_history.*'history' size mismatch at index 0. expected 32, actual 64",
    ),
    ("probe-blinded", "recompile.first-plain", "error", "these did not: dynamo"),
    ("model-falls-back-to-eager", "mode.execution", "fail", "did not run in compile.*python-layers.*enforce_eager"),
    ("graph-breaks-in-each-layer", "mode.whole-graph", "fail", "graph is broken at: mode.py in <lambda>"),
    ("settings-stay-with-row", "scheduling.field-presence-penalty", "fail", RULED_OUT),
    ("fp8-cache-wrong-scale", "scheduling.fp8-kv-cache", "fail", LOGPROBS_DIFFER),
    ("block-hash-ignores-adapter", "lora.prefix-cache", "fail", LOGPROBS_DIFFER),
    ("near-miss-drafts-accepted", "speculation.greedy-draft", "fail", RULED_OUT),
    pytest.param("ranks-draw-apart", "parallel.sampling", "fail", LOGPROBS_DIFFER, marks=pytest.mark.long),
    ("chunk-size-replaced", "mode.arguments", "fail", "max_num_batched_tokens was given as 192.*runs with 2048"),
    ("rope-wraps-at-8192", "context.prompt", "fail", rf"{LOGPROBS_DIFFER}.*starts at token 819[23],"),
    ("schema-loses-maxLength", "structured.schema-strings", "fail", "An accepted schema was broken: maxLength"),
    ("mask-forbids-long-tokens", "structured.regex", "fail", RULED_OUT),
    ("zero-points-of-next-group", "quantization.parity", "fail", LOGPROBS_DIFFER),
    ("block-hash-ignores-images", "multimodal.prefix-cache", "fail", rf"{LOGPROBS_DIFFER}.*images=\[112x112\]"),
    ("mean-counts-one-token-more", "pooling.alone", "fail", "vectors differ.*[12]-token prompt"),
    ("fp8-cache-ignored", "scheduling.fp8-kv-cache", "fail", "ignored it: fp8-kv-cache.*bytes_per_value=2"),
    ("tensor-parallelism-dropped", "parallel.sampling", "fail", "ignored it: tp2.*ranks=1"),
    ("speculation-dropped", "speculation.greedy-ngram", "fail", "ignored it: ngram.*speculation_method=None"),
    ("later-drafts-keep-their-position", "speculation.drafts-eagle", "fail", "drafts differ.*in place 2"),
    ("connector-never-matches", "transfer.saved", "fail", "ignored it: connector.*0 tokens came through"),
    ("positions-in-16-bits", "kernel.strided-rotary", "fail", "The operator's result differs"),
    pytest.param(
        "drafts-skip-bad-words", "combination.with-ngram", "fail", r"is: bad-words \+ ngram", marks=pytest.mark.long
    ),
    ("nothing-is-drafted", "speculation.greedy-ngram", "fail", "ignored it: ngram.*its steps do not"),
]


@pytest.fixture(scope="module")
def outcome():
    def of(name, requirement):
        fault = FAULTS[name]
        assert requirement in fault.caught_by
        return trial(name, fault.model, fault.mode, [requirement])[requirement]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # Two test files run at a time.
        with bench():
            yield of


@pytest.mark.parametrize(
    ("name", "requirement", "status", "message"), QUICK, ids=lambda value: value if value in FAULTS else ""
)
def test_a_fault_is_caught_and_named(outcome, name, requirement, status, message):
    case = outcome(name, requirement)
    assert case["status"] == status, case["message"]
    assert re.search(message, case["message"], re.DOTALL), case["message"]


@pytest.mark.usefixtures("outcome")
@pytest.mark.parametrize(
    ("planted", "statuses"),
    [
        ("", ["pass", "pass"]),
        ("grammars-do-not-boot", ["pass", "blocked"]),
        ("lora-beside-a-grammar-crashes", ["crash", "crash"]),
    ],
)
def test_features_that_share_a_boot_are_taken_apart_after_a_failure(planted, statuses):
    lora, schema = trial(planted, "llama", "eager", ["lora.head", "structured.schema-guidance-values"]).values()
    assert [lora["status"], schema["status"]] == statuses, (lora["message"], schema["message"])
    assert (lora["engine"] == schema["engine"]) is (planted != "grammars-do-not-boot")
    assert ("needs these features together" in lora["message"]) is (statuses[0] == "crash")


@pytest.mark.usefixtures("outcome")
def test_wrapping_the_layers_takes_no_boot_of_its_own(tmp_path):
    words = ["--backend=cpu", "--model=qwen2", "--mode=eager", "--mode=regional", "--check=dispatch.layers"]
    assert cli.main(["run", *words, f"--report={tmp_path}"]) == 0
    assert [(boot["cell"], boot["setup"]) for boot in records(tmp_path, "boot")] == [
        ("cpu/qwen2/eager/bfloat16", "plain")
    ]


@pytest.mark.usefixtures("outcome")
def test_a_fault_is_explained_by_its_module_and_one_request(tmp_path):
    explainer = Explainer(Explanation("case"), tmp_path / "tensors", tries_switches=False)
    trial("activation-approximated", "llama", "eager", ["parity.decode"], [explainer])
    assert explainer.explanation.culprit.name == "model.layers.0.mlp.act_fn"
    assert len(explainer.explanation.traffic) == 1


def test_a_skipped_layer_is_named_with_the_line_that_skipped_it(outcome):
    case = outcome("class-test-skips-layers", "dispatch.layers")
    assert case["status"] == "fail"
    assert "model.layers.0 was skipped" in case["message"]
    file, line = re.search(r"another turn at (.+?):(\d+):", case["message"]).groups()
    assert "isinstance(layer, LlamaDecoderLayer)" in linecache.getline(file, int(line))


@pytest.mark.usefixtures("outcome")
@pytest.mark.parametrize("name", ["fp8-cache-wrong-scale", "chunks-use-up-seeded-noise"])
def test_a_requirement_that_vllm_fails_passes_once_that_is_mended(name):
    fault = FAULTS[name]
    [case] = trial(fault.control, fault.model, fault.mode, fault.caught_by).values()
    assert case["status"] == "pass", case["message"]


@pytest.mark.usefixtures("outcome")
def test_a_native_exception_under_a_probe_is_the_engines_crash():
    [case] = trial("native-call-raises", "llama", "eager", ["sampling.frequency-penalty-tokens"]).values()
    assert (case["status"], case["message"].partition("\n")[0]) == ("crash", "The engine raised ValueError.")


@pytest.mark.long
@pytest.mark.usefixtures("outcome")
def test_the_reference_takes_the_short_longrope_table_for_a_short_engine(tmp_path):
    recipe = (ROOT / "fixtures" / "models" / "phi3.toml").read_text()
    # The switch is no multiple of the length that the reference pads to.
    recipe = recipe.replace("embeddings = 64", "embeddings = 60") + "[engine]\nmax_model_len = 60\n"
    (tmp_path / "short.toml").write_text(recipe)
    [case] = trial("", tmp_path / "short.toml", "eager", ["parity.decode"]).values()
    assert case["status"] == "pass", case["message"]


@pytest.mark.usefixtures("outcome")
def test_a_plugins_own_worker_extension_is_kept():
    [case] = trial("plugin-extends-its-workers", "llama", "eager", ["mode.execution"]).values()
    assert case["status"] == "pass", case["message"]


@pytest.mark.usefixtures("outcome")
def test_a_platform_that_cannot_count_its_devices_does_not_turn_parallel_off(monkeypatch):
    uncounted = replace(Host.open({}).stack(600), device_count=1, count_error="RuntimeError: no driver")
    monkeypatch.setattr(Host, "stack", lambda *args: uncounted)
    [case] = trial("tensor-parallelism-dropped", "llama", "eager", ["parallel.sampling"]).values()
    assert case["status"] == "fail"
    assert "cannot count its devices: RuntimeError: no driver" in case["notes"][0]


@pytest.mark.usefixtures("outcome")
def test_an_fp8_cache_that_is_hidden_must_change_the_logprobs(monkeypatch):
    monkeypatch.setitem(CPU.limits.lacks, "torch-layers", "hidden for this test")
    [case] = trial("fp8-cache-never-rounds", "llama", "eager", ["scheduling.fp8-kv-cache"]).values()
    assert case["status"] == "fail"
    assert "the same logprobs without the option" in case["message"]


def with_arguments(requirement, *arguments, planted=""):
    options = [f"--engine-arg={argument}" for argument in arguments]
    return trial(planted, "llama", "eager", [requirement], options=options)[requirement]


@pytest.mark.usefixtures("outcome")
def test_parity_reaches_the_length_that_the_arguments_set():
    case = with_arguments("parity.prompt", "max-model-len=2K", planted="rope-wraps-at-1024")
    assert case["status"] == "fail"
    assert re.search("starts at token 102[45],", case["message"])


@pytest.mark.usefixtures("outcome")
def test_arguments_that_vllm_overrides_fail_with_both_values():
    case = with_arguments("mode.arguments", "attention-backend=TRITON_ATTN", "async_scheduling=true", "block-size=64")
    assert case["message"].splitlines() == [
        "The engine accepted an option and ignored it: async_scheduling, attention_backend.",
        "async_scheduling was given as True, and the engine runs with False.",
        "attention_backend was given as TRITON_ATTN, and the engine runs with CPU_ATTN.",
    ]


@pytest.mark.usefixtures("outcome")
@pytest.mark.parametrize(
    ("argument", "planted", "status"),
    [
        ("kv-cache-dtype=fp8", "fp8-cache-emulated", "pass"),
        ("hf-overrides.rms_norm_eps=0.5", "", "pass"),
        ("logprobs-mode=processed_logprobs", "", "pass"),
        ("logprobs-mode=raw_logits", "activation-approximated", "fail"),
        ("load-format=dummy", "", "unsupported"),
    ],
)
def test_the_reference_follows_an_argument_or_says_that_it_cannot(argument, planted, status):
    case = with_arguments("parity.decode", argument, planted=planted)
    assert case["status"] == status, case["message"]


@pytest.mark.usefixtures("outcome")
@pytest.mark.parametrize(("planted", "status"), [("", "pass"), ("repetition-always-divides", "fail")])
def test_processed_logits_are_followed_through_a_requests_settings(planted, status):
    case = with_arguments("sampling.logit-sign-logprobs", "logprobs-mode=processed_logits", planted=planted)
    assert case["status"] == status, case["message"]


@pytest.mark.usefixtures("outcome")
def test_an_accident_at_boot_is_no_refusal_of_a_setting():
    case = trial("boot-has-an-accident", "llama.moved", "eager", ["parity.decode"])["parity.decode"]
    assert (case["status"], case["place"]) == ("blocked", "operational.py in _")


@pytest.mark.usefixtures("outcome")
def test_a_request_that_is_refused_is_a_gap_and_no_pass():
    found = trial("odd-requests-refused", "llama", "eager", ["structured.schema-ranges", "lora.other-prefix"])
    assert [(case["status"], case.get("why")) for case in found.values()] == [("unsupported", "refused")] * 2, found


@pytest.mark.usefixtures("outcome")
@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("""compilation-config: '{"cudagraph_mode": "NONE"}' """, {"compilation_config": {"cudagraph_mode": "NONE"}}),
        ("compilation-config.custom_ops+: all,-rms_norm", {"compilation_config": {"custom_ops": ["all", "-rms_norm"]}}),
        ("""compilation-config: '{"compile_sizes": [2]}' """, {"compilation_config": {"compile_sizes": [2]}}),
        ("cudagraph-capture-sizes: 8", {"cudagraph_capture_sizes": [8]}),
        ("tensor-parallel: '2'", {"tensor_parallel_size": 2}),
        ("max-model-len: 1K\nenable-prefix-caching: false", {"max_model_len": 1024, "enable_prefix_caching": False}),
        ("limit-mm-per-prompt: '{\"image\": 2}'", {"limit_mm_per_prompt": {"image": 2}}),
    ],
)
def test_a_file_means_what_it_means_to_vllm_serve(tmp_path, line, meant):
    (tmp_path / "serve.yaml").write_text(line)
    with closing(EnginePool(Settings(), print)) as pool:
        given = pool.sort_arguments(read_entries(str(tmp_path / "serve.yaml"), []))
    assert {name: given.engine[name] for name in meant} == meant


@pytest.mark.usefixtures("outcome")
@pytest.mark.parametrize(
    ("argument", "advice"),
    [
        ("max-model-length=9", "did you mean 'max_model_len'"),
        ("compilation-config.cudagraph_mod=NONE", "did you mean 'cudagraph_mode'"),
        ("kv-cache-dtype=fp9", "invalid choice: 'fp9'"),
    ],
)
def test_an_argument_that_vllm_does_not_have_is_refused_before_a_report_is_begun(argument, advice, tmp_path, capsys):
    assert cli.main(["run", "--backend=cpu", f"--engine-arg={argument}", f"--report={tmp_path / 'report'}"]) == 2
    assert advice in capsys.readouterr().err
    assert not (tmp_path / "report").exists()


@pytest.mark.usefixtures("outcome")
def test_a_serving_configuration_is_applied_and_its_servers_options_are_noted(tmp_path, capsys):
    (tmp_path / "serve.yaml").write_text(
        "port: 8000\napi-key: hunter2\nresponse-role: bot\nmax-num-seqs: 5\nenforce-eager: true\n"
        "additional-config: {store: {credentials: 'a,hunter2'}}\n"
    )
    words = ["--backend=cpu", "--model=llama", "--check=batch.configured", f"--engine-config={tmp_path / 'serve.yaml'}"]
    assert cli.main(["run", *words, f"--report={tmp_path}"]) == 0
    assert cases(tmp_path)["cpu/llama/eager/bfloat16/batch.configured"]["notes"][0] == "batches of 5"
    printed = capsys.readouterr().out
    assert "port was not used" in printed
    assert "response_role went to the server alone" in printed
    assert [file.name for file in tmp_path.rglob("*.*") if "hunter2" in file.read_text()] == ["serve.yaml"]


@pytest.mark.usefixtures("outcome")
def test_a_report_goes_into_the_current_folder_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["run", "--backend=cpu", "--model=llama", "--check=dispatch.source"]) == 0
    [report] = (tmp_path / "conformance-reports").iterdir()
    assert f"Report: {report}" in capsys.readouterr().out
    assert "Conformant: no (the evidence covers 1 of the" in (report / "summary.md").read_text().replace("**", "")


@pytest.mark.usefixtures("outcome")
def test_a_model_out_of_reach_costs_only_the_cases_that_need_it():
    found = trial("model-out-of-reach", "llama", "eager", ["mode.dtype", "batch.single"])
    assert (found["mode.dtype"]["status"], found["batch.single"]["status"]) == ("error", "pass")
    assert re.search(r"the model is elsewhere.*get_model\(\)", found["mode.dtype"]["message"], re.DOTALL)


@pytest.mark.usefixtures("outcome")
def test_a_batch_is_filled_under_a_scheduler_that_admits_slowly():
    found = trial("one-prefill-between-decodes", "llama", "eager", ["batch.drain", "batch.around-8"])
    assert [case["status"] for case in found.values()] == ["pass", "pass"], found
    assert any("lengthened" in note for note in found["batch.around-8"]["notes"])


def test_every_requirement_has_a_planted_fault_or_a_real_one():
    known = load_known_failures(sorted((ROOT / "fixtures" / "known-failures").glob("*.toml")))
    entries = [entry for entry in known.entries if entry.applies_to(PLANTED_IN, device="") and not entry.is_scope]
    patterns = [pattern for entry in entries for pattern in entry.patterns]
    case_ids = suite(
        "list", "--backend=cpu", *(f"--model={name}" for name in ("llama", "llava", "awq", *POOLING))
    ).stdout.split()
    # A requirement is left to a real fault only if vLLM fails it in every mode.
    passing = {
        case_id.rpartition("/")[2] for case_id in case_ids if not any(pattern.matches(case_id) for pattern in patterns)
    }
    aimed_at = {each for fault in FAULTS.values() if "fail" in fault.statuses for each in fault.caught_by}
    assert passing
    mended = {each for fault in FAULTS.values() if fault.control for each in fault.caught_by}
    # The rows of `combination` are one check, and no offloading connector runs on the CPU.
    unplanted = {each for each in (passing | mended) - aimed_at if not each.startswith("combination.")}
    assert unplanted == {"transfer.offloaded"}


def test_the_catalogue_holds_40_mechanisms_and_imports_no_engine():
    assert len({fault.mechanism for fault in FAULTS.values()}) >= 40
    probe = "import sys, planted_faults; print(sorted({'torch', 'vllm'} & sys.modules.keys()))"
    assert execute(sys.executable, "-c", probe, env=environment(PLANTED)).stdout == "[]\n"


@pytest.mark.parametrize(
    ("tokens", "top", "close"),
    [
        ((0, 0), (0, 1), True),
        ((4, 7), (4, 0), True),  # Nothing counts after the first difference.
        ((0, 5), (5, 0), False),
        ((1, 0), (1, 2), False),
        ((), (), True),
    ],
)
def test_the_rule_of_check_logprobs_close(tokens, top, close):
    reference = -np.arange(8.0)
    assert is_close(tokens, [top] * 2, [reference] * 2) is close
