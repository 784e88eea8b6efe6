"""The pytest side of the reference's process."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable

from vllm_conformance.core.errors import EngineFailure, SuiteError, Unsupported, UsageError
from vllm_conformance.core.unsupported import Reason, ruled_out
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.models.recipes import Model
from vllm_conformance.models.vocabulary import Vocabulary
from vllm_conformance.process.progress import Progress
from vllm_conformance.process.supervision import Child, log_tail
from vllm_conformance.process.wire import Question, Value
from vllm_conformance.reference.protocol import Prepare, ReadVocabulary

SERVICE = "vllm_conformance.reference.child.service:ReferenceService"
# Without a heartbeat: a download, or loading a large checkpoint.
DEADLINE_SECONDS = 3600.0


def _is_about_the_model(failure: SuiteError) -> bool:
    """A process that died or hung, a full disk and a full memory say nothing of what Transformers can build."""
    exhausted = ("MemoryError", *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM)))
    return bool(failure.thrown) and not any(words in str(each) for each in failure.thrown for words in exhausted)


class ReferenceClient:
    """Holds one model at a time. `start` gives it a process that runs SERVICE."""

    def __init__(self, start: Callable[[], Child], progress: Progress, seed: int, trust_remote_code: bool) -> None:
        self._start, self._progress = start, progress
        self._settings = (seed, trust_remote_code)
        self._child: Child | None = None
        self._model: Model | None = None
        self._prepared: Checkpoint | UsageError | Unsupported | None = None
        self._vocabulary: dict[str, Vocabulary] = {}

    def begin(self, model: Model) -> Child:
        """Start on the model without waiting, so that this overlaps with importing vLLM."""
        if model != self._model and self._model and self._prepared is None:
            self.close()  # Its answer about the last model was never read.
        self._child = self._child or self._start()
        if model != self._model:
            self._model, self._prepared = model, None
            self._child.send(Prepare(model, *self._settings))
        return self._child

    def checkpoint(self, model: Model) -> Checkpoint:
        child = self.begin(model)
        if self._prepared is None:
            try:
                self._prepared = self._receive(child, Prepare(model, *self._settings), f"preparing {model.name}")
            except (UsageError, SuiteError) as refusal:
                if isinstance(refusal, SuiteError) and not _is_about_the_model(refusal):
                    raise
                if model.recipe and model.recipe.architecture:  # The user gave no recipe that could be at fault.
                    self._prepared = ruled_out(Reason.MODEL, "a tiny form that Transformers can build", str(refusal))
                elif isinstance(refusal, UsageError):
                    self._prepared = refusal
                else:
                    raise
        if isinstance(self._prepared, Exception):
            raise self._prepared.with_traceback(None)
        return self._prepared

    def vocabulary(self, model: Model) -> Vocabulary:
        path = self.checkpoint(model).path
        if path not in self._vocabulary:
            self._vocabulary = {path: self.ask(model, ReadVocabulary())}
        return self._vocabulary[path]

    def ask(self, model: Model, question: Question[Value]) -> Value:
        self.checkpoint(model)
        child = self.begin(model)
        child.send(question)
        return self._receive(child, question, f"scoring {model.name} on the host")

    def _receive(self, child: Child, question: Question[Value], activity: str) -> Value:
        try:
            with self._progress.during("reference", activity) as waiting:
                return child.receive(question, DEADLINE_SECONDS, waiting)
        except (EngineFailure, SuiteError) as failure:
            self.close()
            raise SuiteError(
                "The host reference failed.", *failure.details, log_tail(child.log), thrown=failure.thrown
            ) from None

    def release(self) -> Child | None:
        """Give up the process if it is idle, so that another run can use its imports; else end it."""
        idle = None
        if self._prepared:
            idle, self._child = self._child, None
        self.close()
        return idle

    def close(self) -> None:
        child, self._child, self._model = self._child, None, None
        if child:
            with contextlib.suppress(SuiteError):
                child.end(gently=False)
