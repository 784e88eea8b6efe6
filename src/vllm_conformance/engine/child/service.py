"""The process that holds one engine."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import pickle
from collections import Counter
from dataclasses import replace
from typing import Any

from msgspec import structs

from vllm_conformance.core.errors import SuiteError
from vllm_conformance.core.facts import EngineFacts, WrappingTrial
from vllm_conformance.core.places import Thrown
from vllm_conformance.core.pooling import PoolingRequest
from vllm_conformance.core.traffic import Request, Run
from vllm_conformance.engine import protocol
from vllm_conformance.engine.child import census
from vllm_conformance.engine.child.asking import AskedEngine
from vllm_conformance.engine.child.blame import crash_or_own_fault
from vllm_conformance.engine.child.holdings import holdings
from vllm_conformance.engine.child.stepping import drive, pool
from vllm_conformance.internals import changes
from vllm_conformance.internals.in_force import in_force
from vllm_conformance.models.child.tasks import TASKS
from vllm_conformance.process.service import Service


class EngineService(Service):
    questions = protocol.EngineQuestion
    _engine: AskedEngine
    _boot: protocol.Boot

    def answer(self, question: protocol.EngineQuestion) -> object:
        match question:
            case protocol.Boot():
                self._boot = question
                return self.boot(question)
            case protocol.BootAgain():
                self.close()
                del self._engine
                gc.collect()
                self.boot(structs.replace(self._boot, forked_ranks=0))
                return None
            case protocol.RenderChat(messages):
                return self._engine.prompt_of_chat(messages)
            case protocol.Holdings():
                by_process = dict(self._engine.ask_ranks(protocol.HoldingsOnRank()))
                by_process |= {} if os.getpid() in by_process else {os.getpid(): holdings()}
                return {**sum(map(Counter, by_process.values()), Counter()), "blocks": self._engine.blocks_in_use()}
            case protocol.Generate():
                return self.generate(question)
            case protocol.Pool(requests, watch, keep_prefixes, resets):
                if not keep_prefixes:
                    self._engine.forget_prefixes()
                return pool(self._engine, requests, watch, self.beat, resets)
            case protocol.Sleep(level):
                return self._engine.sleep_and_wake(level)
            case protocol.ReloadWeights(folder):
                self._engine.reload_weights(folder)
                return None
            case protocol.TryWrapping(request):
                return self.try_wrapping(request)
            case protocol.TakeCensus(sees_layers):
                return census.take(self._engine, sees_layers, self.beat)
            case protocol.CompareArguments(arguments):
                on_ranks = self._engine.ask_ranks(protocol.CompareOnRank(arguments))
                return [in_force(self._engine.config, arguments), *on_ranks]
            case protocol.RemoveAdapter(adapter_id):
                self._engine.remove_adapter(adapter_id)
                return None
        of_ranks: protocol.RankQuestion[Any] = question
        return self._engine.ask_ranks(of_ranks)

    def blame(self, error: Exception) -> Exception:
        return crash_or_own_fault(error)

    def boot(self, boot: protocol.Boot) -> EngineFacts:
        if boot.forked_ranks:
            changes.fork_ranks(boot.forked_ranks)
        self._engine = engine = AskedEngine(pickle.loads(boot.arguments), TASKS[boot.task])
        # A native library may have taken the signals over, and it prints no Python stack.
        faulthandler.disable()
        faulthandler.enable()
        if boot.regional_warmup:
            engine.ask_ranks(protocol.CompileRegions(len(boot.regional_warmup)))
        for requests in boot.regional_warmup:
            if engine.pools:
                pool(engine, [PoolingRequest(request.prompt) for request in requests], watch=False, beat=self.beat)
            else:
                drive(engine, requests, watch=False, beat=self.beat)
        self.reseed(0)
        ranks = tuple(engine.ask_ranks(protocol.Attach(boot.probes, boot.sees_layers)))
        made = changes.applied()
        for on_rank in engine.ask_ranks(protocol.AppliedChanges()):
            made |= on_rank
        return replace(engine.facts(ranks), changes=made)

    def generate(self, workload: protocol.Generate) -> Run:
        # What was served before must not change this run: not its cache hits, nor its random draws.
        if not workload.keep_prefixes:
            self._engine.forget_prefixes()
        self.reseed(workload.draw)
        return drive(self._engine, workload.requests, workload.watch, self.beat, workload.resets)

    def reseed(self, seed: int) -> None:
        """Several ranks keep the seeds that vLLM gave them, as the same seed on each would hide that they differ."""
        if self._engine.has_one_rank:
            self._engine.ask_ranks(protocol.Reseed(seed))

    def try_wrapping(self, request: Request) -> WrappingTrial:
        def serve(wrapped: bool) -> tuple[int, ...]:
            self._engine.ask_ranks(protocol.StartTrialPass(wrapped))
            return self.generate(protocol.Generate([request])).completions[0].tokens

        serve(wrapped=False)
        plain_tokens = serve(wrapped=False)
        same_tokens, raised = False, None
        try:
            same_tokens = serve(wrapped=True) == plain_tokens
        except Exception as error:
            if isinstance(failure := crash_or_own_fault(error), SuiteError):
                raise failure from error
            raised = Thrown.of(error)
        trial = self._engine.ask_ranks(protocol.EndTrial())[0]
        return replace(trial, same_tokens=same_tokens, raised=raised)

    def close(self) -> None:
        with contextlib.suppress(Exception):  # It may never have booted, or have crashed.
            self._engine.shut_down()
