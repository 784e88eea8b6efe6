"""The checks' handle on the host reference."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_conformance.core.errors import EngineFailure, SuiteError, UsageError
from vllm_conformance.core.traffic import Adapter, Completion, Floats, Run
from vllm_conformance.engine.facts import Checkpoint
from vllm_conformance.lab.host import Host
from vllm_conformance.models.catalogue import Model
from vllm_conformance.oracle.assertions import require
from vllm_conformance.oracle.audit import Audited, audit_one, scored_ids
from vllm_conformance.oracle.processing import Mistake
from vllm_conformance.oracle.shape import malformation
from vllm_conformance.process.progress import Progress
from vllm_conformance.process.supervision import Child
from vllm_conformance.reference.protocol import Passage, Scores
from vllm_conformance.reference.score_cache import ScoreCache, Scored

SERVICE = "vllm_conformance.reference.child.service:ReferenceService"
# Scores are fetched in portions of this many logits, so that memory does not grow with the workload.
PORTION_LOGITS = 2**24
# Without a heartbeat: a download, or loading a large checkpoint.
DEADLINE_SECONDS = 3600.0


class ReferenceProcess:
    """Holds one model at a time."""

    def __init__(
        self,
        host: Host,
        environment: Mapping[str, str],
        progress: Progress,
        seed: int,
        trust_remote_code: bool,
    ) -> None:
        self._host, self._environment, self._progress = host, environment, progress
        self._settings = (seed, trust_remote_code)
        self._child: Child | None = None
        self._model: Model | None = None
        self._prepared: Checkpoint | UsageError | None = None

    def begin(self, model: Model) -> Child:
        """Start on the model without waiting, so that this overlaps with importing vLLM."""
        if model != self._model and self._model and self._prepared is None:
            self.close()  # Its answer about the last model was never read.
        if not self._child:
            self._child, self._host.idle_reference = self._host.idle_reference, None
        if not self._child:
            self._child = self._host.bare().fork(SERVICE, self._environment, self._host.scratch / "reference.log")
        if model != self._model:
            self._model, self._prepared = model, None
            self._child.send("prepare", model, *self._settings)
        return self._child

    def checkpoint(self, model: Model) -> Checkpoint:
        child = self.begin(model)
        if self._prepared is None:
            try:
                self._prepared = self._answer(child, f"preparing {model.name}")
            except UsageError as refusal:
                self._prepared = refusal
        if isinstance(self._prepared, UsageError):
            raise self._prepared.with_traceback(None)
        return self._prepared

    def ask(self, model: Model, method: str, *args: Any) -> Any:
        self.checkpoint(model)
        child = self.begin(model)
        child.send(method, *args)
        return self._answer(child, f"scoring {model.name} on the host")

    def _answer(self, child: Child, activity: str) -> Any:
        try:
            with self._progress.during("reference", activity) as waiting:
                return child.receive(DEADLINE_SECONDS, waiting)
        except (EngineFailure, SuiteError) as failure:
            self.close()
            detail = str(failure).partition("\n")[2]
            raise SuiteError(f"The host reference failed.\n{detail}\n{child.log_tail()}") from None

    def release(self) -> None:
        if self._child and self._prepared:
            self._host.idle_reference, self._child = self._child, None
        self.close()

    def close(self) -> None:
        child, self._child, self._model = self._child, None, None
        if child:
            with contextlib.suppress(SuiteError):
                child.end(gently=False)


class Reference:
    def __init__(self, process: ReferenceProcess, model: Model, dtype: str, scratch: Path, cache: ScoreCache) -> None:
        self._process, self._model, self._dtype, self._scratch = process, model, dtype, scratch
        self._cache = cache

    @property
    def checkpoint(self) -> Checkpoint:
        return self._process.checkpoint(self._model)

    def audit(self, run: Run, mistakes: Collection[Mistake] = (), fp8_kv_cache: bool = False) -> list[Audited]:
        """Score the engine's own tokens. Short, empty or non-finite output fails here."""
        checkpoint = self.checkpoint
        for completion in run.completions:
            fault = malformation(completion, checkpoint.vocabulary, checkpoint.eos)
            require(not fault, "The engine's output is malformed.", f"The engine is wrong: {completion} {fault}.")

        def judge() -> list[dict[str, Any]]:
            scores = self._scores([_passage(completion) for completion in run.completions], fp8_kv_cache)
            pairs = zip(run.completions, scores, strict=True)
            entries = (audit_one(completion, score, checkpoint.eos, mistakes) for completion, score in pairs)
            # The engine's output is not kept: it is in the key, so it must come again bit for bit.
            return [{name: part for name, part in vars(entry).items() if name != "completion"} for entry in entries]

        inputs = ("audit", run.completions, sorted(mistake.name for mistake in mistakes), fp8_kv_cache)
        judged = zip(run.completions, self._cached(inputs, judge), strict=True)
        return [Audited(completion, **parts) for completion, parts in judged]

    def next_logits(self, prompts: Sequence[tuple[int, ...]]) -> list[Floats]:
        passages = [Passage(prompt, (0,)) for prompt in prompts]
        return self._cached(("next", prompts), lambda: [score.output.exact[0] for score in self._scores(passages)])

    def _cached(self, inputs: object, score: Callable[[], Scored]) -> Scored:
        return self._cache.get((self.checkpoint.scorer, self._dtype, inputs), score)

    def adapter(self, name: str, id: int, seed: int, path: str | None = None) -> Adapter:
        """Write a LoRA adapter, into a new folder unless `path` is given."""
        folder = path or str(Path(tempfile.mkdtemp(dir=self._scratch), "adapter"))
        self._process.ask(self._model, "write_adapter", seed, Path(folder))
        return Adapter(name, id, folder, seed)

    def draft_model(self) -> str:
        folder = tempfile.mkdtemp(dir=self._scratch)
        self._process.ask(self._model, "write_draft", Path(self.checkpoint.path), Path(folder))
        return folder

    def _scores(self, passages: Sequence[Passage], fp8_kv_cache: bool = False) -> Iterator[Scores]:
        longest = max((len(passage.output) for passage in passages), default=1)
        size = max(1, PORTION_LOGITS // (longest * self.checkpoint.vocabulary))
        for start in range(0, len(passages), size):
            yield from self._process.ask(
                self._model, "score", passages[start : start + size], self._dtype, fp8_kv_cache
            )


def _passage(completion: Completion) -> Passage:
    request, prompt_logprobs = completion.request, completion.prompt_logprobs
    return Passage(
        request.prompt,
        completion.tokens,
        scored_ids(prompt_logprobs) if prompt_logprobs else None,
        request.adapter.seed if request.adapter else None,
    )
