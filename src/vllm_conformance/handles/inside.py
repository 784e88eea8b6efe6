"""Looks inside an engine that the suite steps by hand. A server shows none of this."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_conformance.core.census import Census
from vllm_conformance.core.errors import Crash, SuiteError
from vllm_conformance.core.facts import Compilation, Compiled, Keep, Sampled, ServedLayer, WrappingTrial
from vllm_conformance.core.secrets import WITHHELD, shown
from vllm_conformance.core.tables import leaves
from vllm_conformance.core.traffic import Adapter, Request
from vllm_conformance.core.unsupported import Reason, ruled_out
from vllm_conformance.engine import protocol
from vllm_conformance.handles.handle import Handle
from vllm_conformance.oracle.assertions import POSITION_LIMIT
from vllm_conformance.specs.refusals import missing_kernel


@dataclass(frozen=True)
class Inside:
    _handle: Handle

    @property
    def platform(self) -> str:
        """The class of the platform that vLLM chose when it was imported."""
        return self._handle.engines.stack().platform_classes[0]

    @property
    def model_sources(self) -> list[Path]:
        return [Path(folder) for folder in self._handle.engines.stack().model_sources]

    def require_warmup(self) -> None:
        if (mode := self._handle.mode).no_warmup:
            raise ruled_out(Reason.DECLARED, f"a warmup in mode {mode.name}: {mode.no_warmup}")

    def require_model(self) -> None:
        self._handle.require_model()

    def require_probes(self) -> None:
        self._handle.require_probes()

    def compilations(self) -> list[Compiled]:
        """What has compiled on any rank since warmup, or since the last call."""
        self.require_probes()
        return [compiled for rank in self._handle.ask(protocol.Compilations()) for compiled in rank]

    def blind_probes(self) -> list[str]:
        return [name for rank in self._handle.ask(protocol.BlindProbes()) for name in rank]

    def cache_limit_hits(self) -> list[str]:
        return [hit for rank in self._handle.ask(protocol.CacheLimitHits()) for hit in rank]

    def sees_cache_limit(self) -> bool:
        return all(self._handle.ask(protocol.ProvokeCacheLimit()))

    def census(self) -> Census:
        """The operators, layers and libraries that serve a small request."""
        if (census := self._handle.census()).failure:
            raise SuiteError("The census could not be taken.", census.failure)
        return census

    def prompt_of_chat(self, messages: list[dict[str, Any]]) -> tuple[int, ...]:
        return self._handle.ask(protocol.RenderChat(messages))

    def holdings(self) -> dict[str, int]:
        """The blocks, tensors, objects, files and threads that the engine holds."""
        return self._handle.ask(protocol.Holdings())

    def graph_breaks(self) -> list[Compilation]:
        return self._handle.ask(protocol.GraphBreaks())[0]

    def layers(self) -> list[ServedLayer]:
        self.require_model()
        return self._handle.ask(protocol.Layers())[0]

    def arguments_in_force(self) -> tuple[set[str], dict[str, str], set[str]]:
        """By dotted name: the arguments that were kept, what became of the others, and those that no process shows."""
        facts = self._handle.facts
        binding = shown("", self._handle.spec.binding_arguments(facts.asked, facts))
        asked = {".".join(path): value for path, value in leaves(binding) if value != WITHHELD}
        found = self._handle.ask(protocol.CompareArguments(binding))
        overridden = {
            name: f"{name} was given as {asked[name]}, and the engine runs with {value}."
            for each in found
            for name, value in each.overridden.items()
            if name in asked
        }
        kept = {name for each in found for name in each.kept} - overridden.keys()
        return kept, overridden, asked.keys() - kept - overridden.keys()

    def try_wrapping(self, request: Request) -> WrappingTrial:
        self.require_model()
        self._handle.census()
        try:
            return self._handle.ask(protocol.TryWrapping(request))
        finally:
            self._handle.engines.stop()  # Its layers stay wrapped.

    def try_operator(self, name: str, seed: int) -> list[Sampled]:
        """Build that layer of vLLM's in each worker, and run it at the shapes of real models."""
        self.require_model()
        try:
            return [
                sample for rank in self._handle.ask(protocol.TryOperator(name, seed, self._keep())) for sample in rank
            ]
        except Crash as crash:
            raise missing_kernel(crash.thrown) or crash from None

    def try_attention(self, requests: Sequence[Request]) -> list[Sampled]:
        """Serve the requests with seeded queries, keys and values in place of the model's own."""
        self.require_model()
        shapes = [(each.prompt[0], len(each.prompt), each.max_tokens) for each in requests]
        self._handle.ask(protocol.FeedAttention(shapes))
        self._handle.generate(requests)
        return [sample for rank in self._handle.ask(protocol.JudgeAttention(self._keep())) for sample in rank]

    def _keep(self) -> Keep | None:
        if not (history := self._handle.engines.history):
            return None
        history.called = self._handle.spec
        return Keep(str(history.call_file), POSITION_LIMIT)

    @contextmanager
    def capturing(self) -> Iterator[list[str]]:
        """Record what each module gets and gives in the block. The list then names a file for each rank."""
        self.require_model()
        files: list[str] = []
        self._handle.ask(protocol.StartCapture())
        yield files
        files += self._handle.ask(protocol.EndCapture(self._handle.reference.new_folder()))

    @contextmanager
    def losing_loads(self) -> Iterator[None]:
        """In the block, every other load of vLLM's example connector fails."""
        self._handle.census()
        self._handle.ask(protocol.LoseLoads(self._handle.facts.block_size))
        try:
            yield
        finally:
            self._handle.engines.stop()

    def sleep_and_wake(self, level: int) -> bool:
        return self._handle.ask(protocol.Sleep(level))

    def reload_weights(self, folder: str) -> None:
        self._handle.ask(protocol.ReloadWeights(folder))

    def remove_adapter(self, adapter: Adapter) -> None:
        self._handle.ask(protocol.RemoveAdapter(adapter.id))
