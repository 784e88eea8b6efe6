"""The process that holds one engine."""

from __future__ import annotations

import contextlib
import faulthandler
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm_conformance.core.errors import SuiteError
from vllm_conformance.core.traffic import Request, Run
from vllm_conformance.engine.child import vllm_api
from vllm_conformance.engine.child.stepping import drive
from vllm_conformance.engine.facts import EngineFacts, WrappingTrial
from vllm_conformance.process.service import Service, crash_or_own_fault, describe

WORKER_EXTENSION = "vllm_conformance.engine.child.worker.ConformanceExtension"


class EngineService(Service):
    _engine: vllm_api.OfflineEngine

    def blame(self, error: Exception) -> Exception:
        return crash_or_own_fault(error)

    def boot(
        self,
        arguments: dict[str, Any],
        probes: Sequence[str],
        sees_layers: bool,
        regional_warmup: Sequence[Sequence[Request]],
    ) -> EngineFacts:
        self._engine = vllm_api.OfflineEngine(arguments | {"worker_extension_cls": WORKER_EXTENSION})
        # A native library may have taken the signals over, and it prints no Python stack.
        faulthandler.disable()
        faulthandler.enable()
        if regional_warmup:
            self.on_ranks("compile_regions", len(regional_warmup))
        for requests in regional_warmup:
            drive(self._engine, requests, watch=False, beat=self.beat)
        return self._engine.facts(tuple(self.on_ranks("attach", list(probes), sees_layers)))

    def generate(self, requests: Sequence[Request], draw: int, watch: bool, keep_prefixes: bool) -> Run:
        # What was served before must not change this run: not its cache hits, nor its random draws.
        if not keep_prefixes:
            self._engine.forget_prefixes()
        self.on_ranks("reseed", draw)
        return drive(self._engine, requests, watch, self.beat)

    def on_ranks(self, method: str, *args: Any) -> list[Any]:
        answers = self._engine.on_ranks(method, *args)
        for answer in answers:
            if isinstance(answer, SuiteError):
                raise answer
        return answers

    def remove_adapter(self, adapter_id: int) -> None:
        self._engine.remove_adapter(adapter_id)

    def try_wrapping(self, request: Request) -> WrappingTrial:
        def serve(wrapped: bool) -> tuple[int, ...]:
            self.on_ranks("start_trial_pass", wrapped)
            return self.generate([request], 0, False, False).completions[0].tokens

        serve(wrapped=False)
        plain_tokens = serve(wrapped=False)
        same_tokens, raised = False, ""
        try:
            same_tokens = serve(wrapped=True) == plain_tokens
        except Exception as error:
            if isinstance(failure := crash_or_own_fault(error), SuiteError):
                raise failure from error
            raised = describe(error)
        trial: WrappingTrial = self.on_ranks("end_trial")[0]
        return replace(trial, same_tokens=same_tokens, raised=raised)

    def close(self) -> None:
        with contextlib.suppress(Exception):  # It may never have booted, or have crashed.
            self._engine.shut_down()
