"""The drivers that ask a server over HTTP. They patch nothing, and they see neither steps nor probes."""

from __future__ import annotations

import contextlib
import json
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from vllm_conformance.core.errors import Crash, Nonconformance, SuiteError, Timeout
from vllm_conformance.core.facts import EngineFacts, parallel_sizes
from vllm_conformance.core.traffic import Run
from vllm_conformance.core.unsupported import Reason, not_from_outside, ruled_out
from vllm_conformance.engine.driver import Driver, Launch
from vllm_conformance.engine.environment import free_port
from vllm_conformance.engine.http import description
from vllm_conformance.engine.http.address import api_key
from vllm_conformance.engine.http.calls import OF_AN_ABSENT_ROUTE, Call, Exchange, Json, Reply, turned_down
from vllm_conformance.engine.http.client import OF_A_GATEWAY, Client, Unrest
from vllm_conformance.engine.http.command import server_words
from vllm_conformance.engine.http.routes import body_of, completions_of
from vllm_conformance.engine.protocol import Boot, Generate
from vllm_conformance.process.supervision import POLL_SECONDS, Executable, is_at_work

# Assumed of a server that shows no metrics. It only places some prompts' lengths.
USUAL_BLOCK_SIZE = 16


class HttpDriver(Driver):
    """Asks a server that is already running."""

    name = "endpoint"

    def __init__(self, launch: Launch, url: str, model: str = "") -> None:
        super().__init__(launch)
        self.client = Client(url, api_key(), launch.step_timeout, may_have_gateway=self.name == HttpDriver.name)
        self.model = model
        # It is told of each batch of calls before that is sent.
        self.listener: Callable[[list[Exchange]], None] = lambda batch: None
        self._salt = uuid.uuid4().hex
        self._spell = cache(self._detokenize)

    def boot(self, boot: Boot) -> EngineFacts:
        return self._facts(pickle.loads(boot.arguments))

    def _facts(self, arguments: Mapping[str, Any]) -> EngineFacts:
        """What the server does not say is taken to be as the arguments have it."""
        served = next(each for each in description.served_models(self.client) if self.model in ("", each.name))
        self.model, cache = served.name, description.cache_settings(self.client)
        numbers = {name: int(value) for name, value in cache.items() if value.isdigit()}
        return EngineFacts(
            dtype=arguments["dtype"],
            block_size=numbers.get("block_size") or arguments.get("block_size", USUAL_BLOCK_SIZE),
            max_length=served.max_length or arguments["max_model_len"],
            max_sequences=arguments["max_num_seqs"],
            prefill_chunk=arguments["max_num_batched_tokens"] if arguments["enable_chunked_prefill"] else None,
            prefix_caching=cache.get("enable_prefix_caching") == "True",
            tensor_parallel_size=arguments.get("tensor_parallel_size", 1),
            ranks=(),
            kv_cache_dtype=cache.get("cache_dtype", "auto"),
            kv_cache_blocks=numbers.get("num_gpu_blocks"),
        )

    def generate(self, workload: Generate) -> Run:
        inside = (each.adapter or each.images or each.embeddings or each.kv_transfer for each in workload.requests)
        if workload.watch or workload.resets or any(inside):
            raise not_from_outside()
        # vLLM gives prompt logprobs only in a whole answer, of which an abort would leave nothing.
        calls = [
            Call(request, stream=True) if request.prompt_logprobs is None else Call(replace(request, abort_after=None))
            for request in workload.requests
        ]
        # Under a new salt, nothing that was served before is found in the prefix cache.
        self._salt = self._salt if workload.keep_prefixes else uuid.uuid4().hex
        before = description.metrics(self.client)
        replies, _ = self.send([call.with_options(cache_salt=self._salt + (call.request.salt or "")) for call in calls])
        counters = {name: value - before.get(name, 0) for name, value in description.metrics(self.client).items()}
        return Run(
            tuple(done for row, reply in enumerate(replies) for done in completions_of(reply, row)), (), counters
        )

    def send(self, calls: Sequence[Call], watch_health: bool = False) -> tuple[list[Reply], Unrest]:
        bodies = [call.raw or json.dumps(body_of(call, self.model, self._spell)).encode() for call in calls]
        self.listener(batch := list(map(Exchange, calls, bodies)))
        with self.launch.progress.during("serving", f"waiting for {self.launch.name}") as waiting:
            replies, unrest = self.client.send(list(zip(calls, bodies, strict=True)), waiting, watch_health)
        for exchange, reply in zip(batch, replies, strict=True):
            exchange.reply = reply
        if failed := next((reply for reply in replies if reply.status >= 500), None):
            self._require_alive(failed)
        lost = next((reply for reply in replies if reply.status in OF_A_GATEWAY), None)
        if lost and self.name == HttpDriver.name:
            raise SuiteError(
                "A gateway keeps failing, so the engine's answer is not known.",
                f"For {lost.call}, it gave {lost.status} each time: {lost.complaint}",
            )
        return replies, unrest

    def post(self, path: str, fields: Json, wav: bytes | None) -> Json:
        with self.launch.progress.during("serving", f"waiting for {self.launch.name}"):
            status, text = self.client.exchange(path, {"model": self.model, **fields}, wav)
        if status in OF_AN_ABSENT_ROUTE:
            raise ruled_out(Reason.REFUSED, f"the route {path}", f"It answered {status}.")
        if status != 200:
            raise Nonconformance(turned_down(status), f"At {path}, it gave {status}: {text:.600}")
        return dict(json.loads(text))

    def _require_alive(self, failed: Reply) -> None:
        if self.client.fetch("/health") is None:
            raise Crash(
                "The server's engine died.", f"For {failed.call}, it gave {failed.status}: {failed.body['error']:.600}"
            )

    def _detokenize(self, tokens: Sequence[int]) -> str:
        text = description.field_of(self.client, "/detokenize", "prompt", {"model": self.model, "tokens": tokens})
        if text is None:
            raise ruled_out(Reason.REFUSED, "the /detokenize route, which the check needs to write tokens as text")
        return str(text)

    def end(self, gently: bool) -> None:
        pass


class ServerDriver(HttpDriver):
    """Starts vLLM's server, with its own processes and scheduling."""

    name = "server"

    def __init__(self, launch: Launch, command: Sequence[str], server_arguments: Mapping[str, Any]) -> None:
        port = free_port()
        super().__init__(launch, f"http://127.0.0.1:{port}")
        self._command, self._own = command, {**server_arguments, "host": "127.0.0.1", "port": port}
        self._program: Executable | None = None

    def boot(self, boot: Boot) -> EngineFacts:
        launch, arguments = self.launch, pickle.loads(boot.arguments)
        words = server_words(self._command, arguments | self._own)
        # Or a vLLM source tree in the current folder would replace the installed vLLM.
        environment = {"PYTHONSAFEPATH": "1", **launch.environment}
        self._program = program = launch.launcher.execute([sys.executable, "-m", *words], environment, launch.log)
        began = time.monotonic()
        with launch.progress.during("boot", f"booting {launch.name}") as waiting:
            while not self._is_up():
                silence = time.monotonic() - began
                if (is_overdue := waiting(silence)) and is_at_work(program.pid):
                    waiting()  # It has not hung, so the time budget stops it.
                if (status := program.exit_status()) is not None:
                    raise Crash("The server's process died.", f"Cause: exit status {status}.")
                if is_overdue or silence > launch.boot_timeout:
                    raise Timeout("The server hung.", f"It was not up after {min(silence, launch.boot_timeout):.4g} s.")
                time.sleep(POLL_SECONDS)
        shows_more = launch.environment.get("VLLM_SERVER_DEV_MODE") == "1"
        settings = description.parallel_settings(self.client) if shows_more else arguments
        return replace(self._facts(arguments), parallel=parallel_sizes(settings))

    def _is_up(self) -> bool:
        with contextlib.suppress(Crash, Timeout):
            return self.client.fetch("/health") is not None
        return False

    def end(self, gently: bool) -> None:
        if self._program:
            self._program.end()
