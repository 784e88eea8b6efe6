"""Feeds a workload to an engine step by step, and records what came back."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vllm_conformance.core.errors import Timeout
from vllm_conformance.core.pooling import Pooled, PoolingRequest, PoolingRun
from vllm_conformance.core.traffic import REFUSED, Completion, Logprobs, Request, Run, Step
from vllm_conformance.engine.child.asking import AskedEngine
from vllm_conformance.engine.protocol import StartWatching, StopWatching

if TYPE_CHECKING:
    from vllm_conformance.internals.offline import RequestOutput

# An engine that takes this many steps in a row without giving a token will never give one.
IDLE_STEPS = 2000
# A grammar is compiled in a thread, and a connector may fetch in one, while steps go by.
BACKGROUND_SECONDS = 120
_run_numbers = itertools.count()


@dataclass
class _Output:
    tokens: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class _Pending:
    row: int
    request: Request
    outputs: list[_Output]
    prompt_logprobs: list[Any] = field(default_factory=list)
    cached_tokens: int = 0
    # Of a prompt with images, what the engine made of it.
    prompt: tuple[int, ...] | None = None
    kv_transfer: str | None = None

    @property
    def started(self) -> bool:
        return any(output.tokens for output in self.outputs)

    def take(self, result: RequestOutput, step: int) -> None:
        # The final result may repeat the prompt's logprobs.
        self.prompt_logprobs = self.prompt_logprobs or list(result.prompt_logprobs or ())
        self.cached_tokens = self.cached_tokens or result.num_cached_tokens or 0
        if self.request.images and not self.prompt:
            self.prompt = tuple(result.prompt_token_ids)
        if result.kv_transfer_params:
            self.kv_transfer = json.dumps(result.kv_transfer_params)
        for delta in result.outputs:
            # A sample too many runs into the last one, which then fails on its length.
            output = self.outputs[min(delta.index, len(self.outputs) - 1)]
            output.tokens += delta.token_ids
            output.steps += [step] * len(delta.token_ids)
            output.logprobs += delta.logprobs or ()
            output.finish_reason = delta.finish_reason

    def completions(self) -> list[Completion]:
        return [
            Completion(
                self.request,
                self.row,
                tuple(output.tokens),
                output.finish_reason,
                tuple(output.steps),
                _pack(output.logprobs, output.tokens),
                _pack(self.prompt_logprobs[1:], self.request.prompt[1:]),
                self.cached_tokens,
                self.prompt,
                self.kv_transfer,
            )
            for output in self.outputs
        ]


def _pack(positions: Sequence[Any], tokens: Sequence[int]) -> Logprobs | None:
    return Logprobs.of([{token: entry.logprob for token, entry in (row or {}).items()} for row in positions], tokens)


def drive(
    engine: AskedEngine,
    requests: Sequence[Request],
    watch: bool,
    beat: Callable[[], None],
    resets: Sequence[int] = (),
) -> Run:
    run_number = next(_run_numbers)
    everyone = {
        f"{run_number}.{row}": _Pending(row, request, [_Output() for _ in range(request.n)])
        for row, request in enumerate(requests)
    }
    waiting = sorted(everyone, key=lambda name: everyone[name].request.arrives)
    live: dict[str, _Pending] = {}
    steps: list[Step] = []
    idle, heard = 0, time.monotonic()
    while waiting or live:
        due = len(steps) if live else max(len(steps), everyone[waiting[0]].request.arrives)
        while waiting and everyone[waiting[0]].request.arrives <= due:
            name = waiting.pop(0)
            if engine.add(name, everyone[name].request):
                live[name] = everyone[name]
            else:
                everyone[name].outputs = [_Output(finish_reason=REFUSED)]
        if len(steps) in resets:
            engine.forget_prefixes(of_running_requests=True)
        started = {name for name, pending in live.items() if pending.started}
        prefilling = len(live) - len(started)

        results, seconds, signals = _step(engine, watch)
        for result in results:
            pending = everyone[result.request_id]
            pending.take(result, len(steps))
            limit = pending.request.abort_after
            # An engine that ignores max_tokens is cut short, and fails on the length.
            overrun = any(len(output.tokens) > pending.request.max_tokens for output in pending.outputs)
            if result.finished:
                live.pop(result.request_id, None)
            elif overrun or (limit is not None and len(pending.outputs[0].tokens) >= limit):
                engine.abort(result.request_id)
                live.pop(result.request_id, None)
        decoding = len(started.intersection(result.request_id for result in results))
        steps.append(Step(seconds, decoding, prefilling, signals))
        idle, heard = (0, time.monotonic()) if results else (idle + 1, heard)
        patient = engine.has_connector or any(pending.request.structured_outputs for pending in live.values())
        if idle > IDLE_STEPS and not (patient and time.monotonic() - heard < BACKGROUND_SECONDS):
            raise Timeout("The engine steps but gives no tokens.", f"{len(live)} requests were left unfinished.")
        beat()

    completions = tuple(done for pending in everyone.values() for done in pending.completions())
    return Run(completions, tuple(steps), engine.counted_since_asked())


def pool(
    engine: AskedEngine,
    requests: Sequence[PoolingRequest],
    watch: bool,
    beat: Callable[[], None],
    resets: Sequence[int] = (),
) -> PoolingRun:
    run_number, idle = next(_run_numbers), 0
    for row, request in enumerate(requests):
        engine.add_for_pooling(f"{run_number}.{row}", request)
    done: dict[int, Pooled] = {}
    steps: list[Step] = []
    while live := len(requests) - len(done):
        if len(steps) in resets:
            engine.forget_prefixes(of_running_requests=True)
        results, seconds, signals = _step(engine, watch)
        for result in results:
            row = int(result.request_id.partition(".")[2])
            values = result.outputs.data.float().cpu().numpy()
            done[row] = Pooled(requests[row], row, values, result.num_cached_tokens or 0)
        steps.append(Step(seconds, 0, live, signals))
        if (idle := 0 if results else idle + 1) > IDLE_STEPS:
            raise Timeout("The engine steps but gives no vectors.", f"{live} requests were left unfinished.")
        beat()
    return PoolingRun(tuple(done[row] for row in sorted(done)), tuple(steps))


def _step(engine: AskedEngine, watch: bool) -> tuple[list[Any], float, tuple[dict[str, int], ...]]:
    if watch:
        engine.ask_ranks(StartWatching())
    began = time.perf_counter()
    results = engine.step()
    seconds = time.perf_counter() - began
    return results, seconds, tuple(engine.ask_ranks(StopWatching())) if watch else ()
