"""The rule of vLLM's `check_logprobs_close`, as a pytest plugin that applies it to a trial's engine."""

from dataclasses import replace

import numpy as np
import pytest

from vllm_conformance.core.errors import Outcome
from vllm_conformance.handles.handle import Handle
from vllm_conformance.planning.features import PLAIN
from vllm_conformance.reference.protocol import Passage
from vllm_conformance.workloads.builder import Workloads

PROMPT_LENGTHS = (12, 15, 18, 20, 22, 25, 28, 32)
TOKENS = 32
TOP = 5


def is_close(tokens, top_tokens, reference_logits):
    """At the first token that differs, each side's must be among the other's top ones; the rest is ignored.

    Until then the contexts agree, so scoring the engine's tokens gives the reference's own greedy run.
    """
    for token, top, logits in zip(tokens, top_tokens, reference_logits, strict=False):
        best = np.argsort(-logits, kind="stable")[:TOP]
        if token != best[0]:
            return bool(token in best and best[0] in top)
    return True


class LogprobsClose:
    """Asks the engine of the trial's first case, so that the rule gets the same model, mode and options."""

    objects = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item):
        if self.objects is None:
            self.objects = not self._passes(item.funcargs["supplies"].handle)

    def _passes(self, engine):
        if engine.spec.setup.served:
            return True  # The rule asks no server.
        # An uncompiled engine stands in for the mode, which the rule must get.
        setup = PLAIN if engine.spec.setup.uncompiled or engine.spec.setup.large else engine.spec.setup
        # The rule has no proof of a feature, and its reference does nothing alike.
        bare = tuple(replace(each, took_effect=lambda facts: True, reference=None) for each in setup.features)
        engine = Handle(engine.engines, replace(engine.spec, setup=replace(setup, features=bare)))
        workloads = Workloads(engine, seed=0, family="logprobs-close", profile="standard")
        requests = [workloads.request(length, TOKENS, logprobs=TOP) for length in PROMPT_LENGTHS]
        try:
            completions = engine.generate(requests).completions
        except Outcome as outcome:
            if outcome.status == "error":
                raise
            return False
        scores = engine.reference._scores([Passage(done.request.prompt, done.tokens) for done in completions])
        return all(
            is_close(done.tokens, done.logprobs.ids, score.output.rounded)
            for done, score in zip(completions, scores, strict=True)
        )
