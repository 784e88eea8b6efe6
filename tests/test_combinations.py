"""The plan of the `combination` family, and the searches that take a failure apart."""

from itertools import combinations
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_conformance.api import Setup, features
from vllm_conformance.backends.cpu import CPU
from vllm_conformance.core import evidence
from vllm_conformance.core.errors import Crash, Nonconformance, Timeout
from vllm_conformance.core.meetings import FEATURES, headline, trigger_in
from vllm_conformance.core.places import innermost_frame
from vllm_conformance.core.subsets import apart, smallest
from vllm_conformance.lab.combination import Combination
from vllm_conformance.lab.limits import refusal_in
from vllm_conformance.lab.spec import EngineSpec
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.oracle.assertions import require_none
from vllm_conformance.planning.combinations import SPECULATION, array
from vllm_conformance.planning.covering import addition
from vllm_conformance.planning.plan import whole_profile
from vllm_conformance.results.known import load_known_failures

PARTS = list("abcdefg")
SOME = st.sets(st.sampled_from(PARTS), min_size=1, max_size=3)
SEEDED = settings(derandomize=True, database=None, deadline=None)


def test_the_rows_lack_no_pair_and_no_triple():
    assert addition(array()) == ""


@pytest.mark.parametrize("backend", ["cpu", "cuda", "hpu"])
def test_standard_boots_every_pair_of_features_that_can_meet(backend):
    ids = (each.partition("combination.with-")[2] for each in whole_profile(backend, "standard"))
    rows = [set(each.split(".")) for each in ids if each]
    unmet = [{*pair} for pair in combinations(FEATURES, 2) if not any({*pair} <= row for row in rows)]
    assert [pair for pair in unmet if not pair <= SPECULATION] == [{"ep", "pp2"}, {"tp2", "pp2"}]


@SEEDED
@given(SOME, st.booleans())
def test_the_smallest_failing_set_is_what_the_fault_needs(needed, in_halves):
    assert smallest(PARTS, lambda rest: needed <= set(rest), in_halves) == sorted(needed)


@SEEDED
@given(st.lists(SOME, max_size=5))
def test_a_known_failure_blinds_no_other_pair(clashes):
    subsets = [set(each) for each in apart(PARTS, clashes)]
    assert not any(clash <= subset for clash in clashes for subset in subsets)
    for pair in map(set, combinations(PARTS, 2)):
        assert any(pair <= subset for subset in subsets) != any(clash <= pair for clash in clashes)


@pytest.mark.parametrize("parts", [[], ["lora"], ["ngram", "bad-words"]])
def test_a_failing_set_can_be_read_back_from_its_message(parts):
    assert trigger_in(headline(parts)) == set(parts)


@pytest.mark.parametrize(
    ("log", "frame"),
    [
        (
            'Traceback (most recent call last):\n File "/a/site-packages/vllm/lora/ops.py", line 3, in shrink\n'
            ' File "/a/site-packages/torch/functional.py", line 9, in einsum\n',
            "vllm/lora/ops.py:3 in shrink",
        ),
        (
            '!!! Segfault encountered !!!\n File "./sigaction.c", line 0, in 0x7f\n'
            ' File "csrc/moe.cpp", line 242, in fused<float, 1>\n',
            "csrc/moe.cpp:242 in fused",
        ),
        (
            'ERROR Traceback (most recent call last):\n File "/a/site-packages/vllm/survived.py", line 1, in attempt\n'
            'Traceback (most recent call last):\n File "/a/site-packages/vllm/cause.py", line 2, in load\n'
            "The above exception was the direct cause of the following exception:\n"
            'Traceback (most recent call last):\n File "/a/site-packages/vllm/v1/engine/core.py", line 3, in run\n'
            ' File "/a/site-packages/vllm/wrapper.py", line 4, in load\n',
            "vllm/cause.py:2 in load",
        ),
        (
            'Traceback (most recent call last):\n File "/a/site-packages/vllm/survived.py", line 1, in attempt\n'
            'Thread 0x1 (most recent call first):\n File "/a/site-packages/tqdm/monitor.py", line 2 in run\n\n'
            'Current thread 0x2 (most recent call first):\n File "/a/site-packages/torch/ops.py", line 3 in call\n'
            ' File "/a/site-packages/vllm/hung.py", line 4 in wait\n File "/a/site-packages/vllm/b.py", line 5 in run',
            "vllm/hung.py:4 in wait",
        ),
        (
            'Traceback (most recent call last):\n File "/a/site-packages/vllm/conv.py", line 1, in forward\n'
            ' File "/a/site-packages/vllm/parameter.py", line 2, in __torch_function__\nRuntimeError: not transposed',
            "vllm/conv.py:1 in forward",
        ),
        (
            "(APIServer pid=1) Traceback (most recent call last):\n"
            '(APIServer pid=1) File "/a/site-packages/vllm/entrypoints/serving.py", line 1, in stream\n'
            '(APIServer pid=1) File "/a/site-packages/vllm/sampling_params.py", line 2, in refuse\n'
            "(Worker pid=2) Traceback (most recent call last):\n"
            '(Worker pid=2) File "/a/site-packages/vllm/v1/executor/loop.py", line 3, in run\n'
            '(Worker pid=2) File "/a/site-packages/vllm/builtin.py", line 4, in apply\n',
            "vllm/builtin.py:4 in apply",
        ),
        (
            "(APIServer pid=1) Traceback (most recent call last):\n"
            '(APIServer pid=1) File "/a/site-packages/vllm/config/model.py", line 1, in verify\n',
            "vllm/config/model.py:1 in verify",
        ),
        (
            'Traceback (most recent call last):\n File "/a/site-packages/vllm/conv.py", line 1, in forward\n'
            ' File "/a/site-packages/vllm/_cpu_ops.py", line 2, in conv\n',
            "vllm/conv.py:1 in forward",
        ),
        (
            'Segfault encountered\n File "include/intrin.h", line 9, in add(float)\n'
            ' File "csrc/moe.cpp", line 7, in void (anonymous namespace)::fused<float, gemm::Micro>(int)\n',
            "csrc/moe.cpp:7 in fused",
        ),
        ("It ended without a stack.", ""),
    ],
)
def test_a_crash_or_a_hang_is_placed_outside_the_plumbing(log, frame):
    assert innermost_frame(log) == frame


def ended(kind, words, frame):
    failure = kind(f"The engine raised {words}")
    failure.frame = frame
    return failure


@pytest.mark.parametrize(
    ("other", "alike"),
    [
        (ended(Crash, "RuntimeError.\nWorker failed", "vllm/bad_words.py:36 in apply"), True),
        (ended(Crash, "IndexError.\nindex 1", ""), True),
        (ended(Crash, "RuntimeError.", "vllm/sampler.py:9 in forward"), False),
        (ended(Timeout, "IndexError.", "vllm/bad_words.py:36 in apply"), False),
    ],
)
def test_a_crash_is_known_again_by_its_error_or_its_place(other, alike):
    assert other.is_like(ended(Crash, "IndexError.\nindex 8", "vllm/bad_words.py:36 in apply")) is alike


def test_crashes_without_a_place_are_told_apart_by_their_errors():
    assert not ended(Crash, "IndexError.", "").is_like(ended(Crash, "RuntimeError.", ""))


@pytest.mark.parametrize(
    ("error", "function", "refused"),
    [
        ("AssertionError: All drafting layers should share a group", "validate_same_kv_cache_group", True),
        ("AssertionError: the shapes differ", "load_weights", False),
        ("ValueError: Bloom does not support LoRA yet.", "load_lora_model", True),
        ("ValidationError: 1 error\nmamba_cache_mode\n  Input should be 'align' or 'none'", "__init__", True),
        ("ValidationError: 1 error\n  Value error, Model Runner V2 requires Triton.", "__init__", True),
        ("AttributeError: 'Runner' object has no attribute 'drafter'", "initialize", False),
    ],
)
def test_only_a_deliberate_message_at_boot_is_a_refusal(error, function, refused):
    setup = Setup.of([features.DRAFT_MODEL], combined=True)
    spec = EngineSpec(CPU, built_in_models()["llama"], CPU.mode("eager"), "bfloat16", setup)
    assert bool(refusal_in(f"{error}\nRaised at {__file__}:1 in {function}.", spec)) is refused


@pytest.mark.parametrize(
    ("model", "dtype", "error", "refused"),
    [
        ("mxfp4-moe", "float16", "torch.float16 is not supported for quantization method gpt_oss_mxfp4.", True),
        ("llama", "float16", "torch.float16 is not supported for quantization method fp8.", False),
        ("gemma2", "float16", "The model type 'gemma2' does not support float16. Reason: instability.", True),
        ("gemma2", "bfloat16", "The model type 'gemma2' does not support float16. Reason: instability.", False),
    ],
)
def test_vllm_may_refuse_the_dtype_that_a_model_was_given(model, dtype, error, refused):
    spec = EngineSpec(CPU, built_in_models()[model], CPU.mode("eager"), dtype)
    assert bool(refusal_in(f"ValueError: {error}", spec)) is refused


@pytest.mark.parametrize(("culprits", "taken_apart"), [(["late"], False), (["late", "vendors"], True)])
def test_a_compilation_that_is_known_costs_no_boots_and_hides_nothing(tmp_path, culprits, taken_apart):
    entry = 'scope = "*"\nstatus = "fail"\nsignature = "compiled"\nculprits = "late"\nreason = "No warmup"'
    (tmp_path / "known.toml").write_text(f"[[failure]]\n{entry}")
    known = load_known_failures([tmp_path / "known.toml"]).triggers("cpu/m/e/d/combination.x", [], "0.36.0", "")
    engine, served = Mock(lack=lambda feature: None, backend=CPU, mode=CPU.mode("eager")), []

    class Compiling(Combination):
        def _serve(self, engine, setup, kinds):
            served.append(kinds)
            require_none(culprits, "The busy workload compiled")

    evidence.begin()
    with pytest.raises(Nonconformance, match="compiled: late"):
        Compiling(engine, None, known).assert_right([features.LORA])
    assert (len(served) > 1) is taken_apart
