"""The plan of the `combination` family, and the searches that take a failure apart."""

from itertools import combinations
from unittest.mock import Mock

import pytest
from covering import SPECULATION, addition
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_conformance.api import features
from vllm_conformance.backends.cpu import CPU
from vllm_conformance.core import evidence
from vllm_conformance.core.errors import Crash, Nonconformance, Timeout
from vllm_conformance.core.meetings import FEATURES, headline
from vllm_conformance.core.places import CodeLine, Thrown, innermost_frame
from vllm_conformance.core.subsets import apart, smallest
from vllm_conformance.handles.combination import Combination
from vllm_conformance.oracle.assertions import require_none
from vllm_conformance.planning.combinations import array, features_of
from vllm_conformance.planning.plan import whole_profile
from vllm_conformance.pool.tracing import traced
from vllm_conformance.results.known import load_known_failures
from vllm_conformance.results.older import with_outcome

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
def test_an_old_reports_failing_set_is_read_from_its_message(parts):
    assert with_outcome({"status": "fail", "message": headline(parts)})["trigger"] == sorted(parts)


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
        (
            'Traceback (most recent call last):\n File "/a/site-packages/vllm/v1/executor/loop.py", line 1, in run\n'
            ' File "/a/site-packages/vllm/quicker.py", line 2, in forward\nAssertionError\n'
            'Traceback (most recent call last):\n File "/a/site-packages/vllm/v1/executor/loop.py", line 1, in run\n'
            " File \"/a/site-packages/vllm/reported.py\", line 3, in draft\nAttributeError: no 'drafter'\n"
            'Traceback (most recent call last):\n File "/a/site-packages/vllm/v1/engine/core.py", line 4, in boot\n'
            "RuntimeError: Worker failed with error 'no 'drafter'', please check the stack trace above",
            "vllm/reported.py:3 in draft",
        ),
        (
            'Segfault encountered\n File "./sigaction.c", line 0, in 0x7f\n File "<unknown>", line 0, in 0x7e\n'
            ' File "<unknown>", line 0, in cpu_fused_moe(at::Tensor&, bool)\n'
            ' File "Objects/methodobject.c", line 443, in cfunction_vectorcall_FASTCALL_KEYWORDS\n',
            "native code in cpu_fused_moe",
        ),
        ("It ended without a stack.", ""),
    ],
)
def test_a_crash_or_a_hang_is_placed_outside_the_plumbing(log, frame):
    assert str(innermost_frame(log) or "") == frame


@pytest.mark.parametrize("raised", [KeyError("0.3"), RuntimeError("x is not transposed")])
def test_a_workers_error_is_named_once_whatever_the_engine_makes_of_it(raised):
    log = (
        "(Worker_PP0 pid=1) Traceback (most recent call last):\n"
        '(Worker_PP0 pid=1)  File "/vllm/conv.py", line 1, in f\n'
        "(Worker_PP0 pid=1) RuntimeError: x is not transposed\n"
    )
    thrown = Thrown(type(raised).__name__, str(raised), CodeLine("scheduler.py", 2, "update"), False)
    assert str(traced(Crash("The engine raised.", str(thrown), thrown=(thrown,)), log)).count("not transposed") == 1


def ended(kind, words, frame):
    return kind(*f"The engine raised {words}".split("\n"), frame=frame)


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


@pytest.mark.parametrize(("culprits", "taken_apart"), [(["late"], False), (["late", "vendors"], True)])
def test_a_compilation_that_is_known_costs_no_boots_and_hides_nothing(tmp_path, culprits, taken_apart):
    entry = 'scope = "*"\nstatus = "fail"\nsignature = "compiled"\nculprits = "late"\nreason = "No warmup"'
    (tmp_path / "known.toml").write_text(f"[[failure]]\n{entry}")
    known = load_known_failures([tmp_path / "known.toml"]).triggers("cpu/m/e/d/combination.x", [], "0.36.0", "")
    engine, served = Mock(**{"handle.lack.return_value": None}, backend=CPU, mode=CPU.mode("eager")), []

    class Compiling(Combination):
        def _serve(self, engine, setup, kinds):
            served.append(kinds)
            require_none(culprits, "The busy workload compiled")

    evidence.begin()
    with pytest.raises(Nonconformance, match="compiled: late"):
        Compiling(engine, None, known).assert_right([features.LORA])
    assert (len(served) > 1) is taken_apart


def met_by(tmp_path, trigger, row, faults):
    """Serves a row on a double that crashes wherever all the parts of one of the faults meet."""
    entry = f'scope = "*"\nstatus = "crash"\nsignature = "known"\ntrigger = "{trigger}"\nreason = "Traced"'
    (tmp_path / "known.toml").write_text(f"[[failure]]\n{entry}")
    case_id = "cpu/m/e/d/combination.x"
    known = load_known_failures([tmp_path / "known.toml"]).triggers(case_id, ["combination.x"], "0.36.0", "")

    class Faulty(Combination):
        def _serve(self, engine, setup, kinds):
            for words, parts in faults.items():
                if {*parts.split()} <= {*(feature.name for feature in setup.features), *kinds}:
                    raise Crash(words)

    seen, failure = evidence.begin(), None
    try:
        Faulty(
            Mock(**{"handle.lack.return_value": None}, backend=CPU, mode=CPU.mode("eager")), None, known
        ).assert_right(features_of(row))
    except Crash as crash:
        failure = crash.record
    return failure, [" + ".join(each["of"]) for each in seen.meetings if each["outcome"] == "apart"]


@pytest.mark.parametrize(
    ("known", "vendors", "found"),
    [
        ("draft prompt-embeddings embedded-prompts", "draft prompt-embeddings top-k", "draft prompt-embeddings top-k"),
        (
            "draft prompt-embeddings embedded-prompts",
            "lora adapters prompt-embeddings embedded-prompts",
            "lora prompt-embeddings",
        ),
        ("draft prompt-embeddings", "draft lora bad-words", "bad-words draft lora"),
        ("never", "draft lora prompt-embeddings", "draft lora prompt-embeddings"),
    ],
)
def test_a_known_failure_of_two_features_hides_no_other(tmp_path, known, vendors, found):
    faults = {"known": known, "new": vendors}
    failure, _ = met_by(tmp_path, "draft + prompt-embeddings", "draft.lora.prompt-embeddings", faults)
    assert (failure.clause, " ".join(failure.trigger)) == ("new", found)


@pytest.mark.parametrize(
    ("fault", "apart"), [("draft pp2", ["draft + pp2"]), ("draft pp2 top-k", ["draft + pp2"]), ("never", [])]
)
def test_a_pair_is_kept_apart_only_while_its_fault_is_there_and_that_is_recorded(tmp_path, fault, apart):
    assert met_by(tmp_path, "draft + pp2", "draft.lora.pp2", {"known": fault})[1] == apart
