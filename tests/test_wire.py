"""Questions and answers cross between processes whole."""

import os
from typing import get_args

import msgspec
import numpy as np
import pytest

from vllm_conformance.core.errors import Crash
from vllm_conformance.core.traffic import Completion, Logprobs, Request, Run
from vllm_conformance.engine.protocol import EngineQuestion, Generate, ImporterQuestion, SortArguments, WorkerQuestion
from vllm_conformance.probes import Compilation
from vllm_conformance.process.protocol import LauncherQuestion
from vllm_conformance.process.supervision import Launcher
from vllm_conformance.process.wire import Done, Question, Raised, decode, encode
from vllm_conformance.reference.protocol import ReferenceQuestion

QUESTIONS = get_args(
    EngineQuestion | WorkerQuestion | ImporterQuestion | SortArguments | LauncherQuestion | ReferenceQuestion
)


def test_every_question_has_a_service_and_an_answer_that_can_be_decoded():
    def leaves(kind):
        return [leaf for each in kind.__subclasses__() for leaf in leaves(each)] or [kind]

    assert set(leaves(Question)) == set(QUESTIONS)
    for question in QUESTIONS:
        assert msgspec.inspect.type_info(question.value_type()) != msgspec.inspect.AnyType()


def test_a_request_may_hold_numpys_numbers_and_any_sequence():
    loose = Request(np.arange(3, 5), np.int32(2), temperature=1, logit_bias={5: np.float32(0.5)}, stop=None)
    [request] = decode(encode(Generate([loose])), EngineQuestion).requests
    assert request == Request((3, 4), 2, temperature=1.0, logit_bias=((5, 0.5),))


def test_a_probe_may_give_any_value_as_a_cause():
    assert decode(encode(Compilation("kernel", (1, 2), None)), Compilation) == Compilation("kernel", "(1, 2)")


def test_logprobs_come_back_bit_for_bit():
    values = np.array([[-0.1, np.nan], [-np.inf, 0]], np.float32).T
    run = Run((Completion(Request((3,), 2), 0, (7, 8), "length", logprobs=Logprobs(np.eye(2, dtype=int), values)),), ())
    [done] = decode(encode(Done.of(run)), Done | Raised).opened(Run).completions
    assert (done.logprobs.values.dtype, done.logprobs.values.tobytes()) == (values.dtype, values.tobytes())
    assert done.logprobs.ids.tolist() == [[1, 0], [0, 1]]


def test_a_crash_keeps_its_kind_even_if_its_message_is_not_text():
    with pytest.raises(Crash, match="no file"):
        decode(encode(Raised.of(Crash("no file \udcff"))), Done | Raised).opened(Run)


def test_a_variable_that_is_not_text_does_not_stop_a_fork(tmp_path):
    launcher = Launcher(os.environ, tmp_path / "launcher.log")
    try:
        child = launcher.fork("vllm_conformance.process.service:Service", {"NAME": "caf\udce9"}, tmp_path / "child.log")
        assert child.exit_status() is None
        child.end()
    finally:
        launcher.close()
