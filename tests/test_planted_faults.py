"""The suite catches and names faults planted in real vLLM. benchmarks/detection.py plants them all."""

import linecache
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from running import PLANTED, ROOT, environment, execute, suite

from vllm_conformance.backends.cpu import CPU
from vllm_conformance.lab.host import Host
from vllm_conformance.results.known import load_known_failures

sys.path.insert(0, str(PLANTED))

from logprobs_close import is_close
from planted_faults import FAULTS
from trials import bench, trial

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
    ("model-falls-back-to-eager", "mode.execution", "fail", "did not run in compile.*python-layers"),
    ("settings-stay-with-row", "scheduling.field-presence-penalty", "fail", RULED_OUT),
    ("fp8-cache-wrong-scale", "scheduling.fp8-kv-cache", "fail", LOGPROBS_DIFFER),
    ("block-hash-ignores-adapter", "lora.prefix-cache", "fail", LOGPROBS_DIFFER),
    ("near-miss-drafts-accepted", "speculation.greedy-draft", "fail", RULED_OUT),
    ("ranks-draw-apart", "parallel.sampling", "fail", LOGPROBS_DIFFER),
    ("fp8-cache-ignored", "scheduling.fp8-kv-cache", "fail", "ignored it: fp8-kv-cache.*bytes_per_value=2"),
    ("tensor-parallelism-dropped", "parallel.sampling", "fail", "ignored it: tp2.*ranks=1"),
    ("speculation-dropped", "speculation.greedy-ngram", "fail", "ignored it: ngram.*speculation_method=None"),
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


@pytest.mark.parametrize(("name", "requirement", "status", "message"), QUICK, ids=[row[0] for row in QUICK])
def test_a_fault_is_caught_and_named(outcome, name, requirement, status, message):
    case = outcome(name, requirement)
    assert case["status"] == status, case["message"]
    assert re.search(message, case["message"], re.DOTALL), case["message"]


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


@pytest.mark.usefixtures("outcome")
def test_the_reference_takes_the_short_longrope_table_for_a_short_engine(tmp_path):
    recipe = (ROOT / "fixtures" / "models" / "phi3.toml").read_text()
    # The switch is no multiple of the length that the reference pads to.
    recipe = recipe.replace("embeddings = 64", "embeddings = 60") + "[engine]\nmax_model_len = 60\n"
    (tmp_path / "short.toml").write_text(recipe)
    [case] = trial("", tmp_path / "short.toml", "eager", ["parity.decode"]).values()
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


def test_every_requirement_has_a_planted_fault_or_a_real_one():
    known = load_known_failures([ROOT / "fixtures" / "known-failures" / "cpu.toml"])
    entries = [entry for entry in known.entries if entry.applies_to(PLANTED_IN, device="")]
    patterns = [pattern for entry in entries for pattern in entry.patterns]
    case_ids = suite("list", "--backend=cpu", "--model=llama").stdout.split()
    # A requirement is left to a real fault only if vLLM fails it in every mode.
    passing = {
        case_id.rpartition("/")[2] for case_id in case_ids if not any(pattern.matches(case_id) for pattern in patterns)
    }
    aimed_at = {each for fault in FAULTS.values() if "fail" in fault.statuses for each in fault.caught_by}
    assert passing
    mended = {each for fault in FAULTS.values() if fault.control for each in fault.caught_by}
    assert aimed_at >= passing | mended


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
