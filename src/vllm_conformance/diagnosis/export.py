"""Writes a failure's smallest form as a folder that a bug report can carry."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.secrets import WITHHELD, shown, without_secrets
from vllm_conformance.core.traffic import Completion, Request, Run
from vllm_conformance.diagnosis.trials import Attempt, Bench, Failed
from vllm_conformance.engine.protocol import Generate
from vllm_conformance.oracle import assertions
from vllm_conformance.oracle.audit import Audited, rms
from vllm_conformance.oracle.logprobs_modes import RAW
from vllm_conformance.oracle.reference import Reference
from vllm_conformance.oracle.shape import malformation
from vllm_conformance.results.explanation import Explanation

SCRIPT = Path(__file__).with_name("reproduce.py.in")
HERE = "{folder}"
_LIBRARY = re.compile(r"(?<![\w.])/[^\s'\"]*/(?:site|dist)-packages/")
_PATH = re.compile(r"(?<![\w.:/}])(?:/[\w.@+-]+)+/(?=[\w.-])")


def without_paths(text: str) -> str:
    return _PATH.sub("", _LIBRARY.sub("", without_secrets(text)))


@dataclass(frozen=True)
class Exporter:
    folder: Path
    explanation: Explanation

    def write(self, bench: Bench, attempt: Attempt, failed: Failed) -> None:
        spec, engine = attempt.spec, bench.engine(attempt)
        checkpoint, stack = engine.checkpoint, bench.pool.stack()
        if not checkpoint.task.startswith("generation"):
            raise UsageError(f"only generation can be exported, and the model's task is {checkpoint.task}")
        if engine.reference.logprobs_mode != RAW:
            raise UsageError("only raw logprobs can be exported; run the case without logprobs_mode")
        arguments = shown("", engine.arguments) | {"model": self._model(spec.model.selector, checkpoint.path, spec)}
        case = {
            "environment": {
                name: value
                for name, value in shown("", {**spec.backend.env, **spec.switches(checkpoint)}).items()
                if "{" not in value and not name.startswith("VC_")
            },
            "arguments": self._portable(arguments, "arguments"),
            "batches": [self._batch(batch) for batch in attempt.batches if isinstance(batch, Generate)],
        }
        expected = _expected(engine.reference, failed.run) if isinstance(failed.run, Run) else {"completions": []}
        (self.folder / "case.json").write_text(json.dumps(case))
        (self.folder / "expected.json").write_text(json.dumps(expected))
        shutil.copyfile(SCRIPT, self.folder / "reproduce.py")
        versions = "\n".join(f"- {name} {version}" for name, version in stack.build.items() if version)
        text = [
            f"# {self.explanation.case}",
            "Run `python reproduce.py`. It needs vLLM alone, and exits with 1 while the fault shows, else with 0. "
            "`expected.json` holds what Transformers gives in float32.",
            f"## Versions\n\n- device {stack.device}\n{versions}",
            f"## Engine arguments\n\n````json\n{json.dumps(case['arguments'], indent=1)}\n````",
            "## Diagnosis\n\n````\n" + "\n".join(self.explanation.lines()) + "\n````\n",
        ]
        (self.folder / "README.md").write_text(without_paths("\n\n".join(text)), encoding="utf-8")

    def _model(self, selector: str, path: str, spec: Any) -> str:
        """A real checkpoint is not copied. Its reader puts it, or a link to it, into the folder."""
        return path if spec.model.recipe else f"{HERE}/model" if Path(selector).exists() else selector

    def _portable(self, value: Any, name: str) -> Any:
        """The suite's own folders are copied, and any other path is left for the reader to fill in."""
        if isinstance(value, Mapping):
            inner = {key: key if name == "arguments" else f"{name.partition('_')[0]}-{key}" for key in value}
            return {key: self._portable(each, inner[key]) for key, each in value.items() if each != WITHHELD}
        if not (isinstance(value, str) and value.startswith("/")):
            return value
        target = self.folder / name
        if "/vc-" in value or "/checkpoints/" in value:
            shutil.copytree(value, target, dirs_exist_ok=True)
        return f"{HERE}/{name}"

    def _batch(self, batch: Generate) -> dict[str, Any]:
        requests = [self._request(request) for request in batch.requests]
        return {"seed": batch.draw, "keep_prefixes": batch.keep_prefixes, "resets": batch.resets, "requests": requests}

    def _request(self, request: Request) -> dict[str, Any]:
        # The script turns tokens into text with the engine's own tokenizer.
        settings = request.sampling_parameters(lambda tokens: list(tokens))  # type: ignore[arg-type, return-value]
        given: dict[str, Any] = {
            "prompt": request.prompt,
            "arrives": request.arrives,
            "abort_after": request.abort_after,
            "settings": settings,
        }
        if adapter := request.adapter:
            path = self._portable(adapter.path, f"adapter-{adapter.id}-{adapter.seed}")
            given["adapter"] = {
                "lora_name": adapter.name,
                "lora_int_id": adapter.id,
                "lora_path": path,
                "load_inplace": adapter.reload,
            }
        if request.images:
            given |= {"prompt": request.images.marked_prompt, "images": [png.hex() for png in request.images.pngs]}
        if request.embeddings:
            given["embeddings"] = (
                np.frombuffer(request.embeddings, np.float32).reshape(len(request.prompt), -1).tolist()
            )
        return given


def _expected(reference: Reference, run: Run) -> dict[str, Any]:
    checkpoint = reference.checkpoint
    faults = [malformation(done, checkpoint.vocabulary, checkpoint.eos) for done in run.completions]
    if any(faults):
        return {
            "completions": [
                {"malformed": _shape(done)} if fault else {}
                for done, fault in zip(run.completions, faults, strict=True)
            ]
        }
    audit, limits = reference.audit(run), {}
    for phase in assertions.PHASES:
        if rows := assertions.errors_in(audit, phase):
            noise = np.concatenate([errors.noise for _, errors in rows])
            limits[phase] = {
                "position": assertions.POSITION_LIMIT * float(noise.max()),
                "request": assertions.REQUEST_LIMIT * max(float(rms(errors.noise)) for _, errors in rows),
                "average": assertions.AVERAGE_LIMIT * float(rms(noise)),
                "positions_for_average": assertions.AVERAGE_POSITIONS,
            }
    return {"limits": limits, "completions": [_of_completion(reference, entry) for entry in audit]}


def _shape(done: Completion) -> list[Any]:
    """As the script spells it."""
    listed = [int((part.ids >= 0).sum()) if part else 0 for part in (done.prompt_logprobs, done.logprobs)]
    return [len(done.tokens), done.finish_reason, *listed]


def _of_completion(reference: Reference, entry: Audited) -> dict[str, Any]:
    done = entry.completion
    found: dict[str, Any] = {"tokens": done.tokens, "ruled_out": [choice.position for choice in entry.wrong_choices]}
    # Under a constraint, vLLM takes its logprobs after the mask.
    values = {} if done.request.structured_outputs else reference.expected_logprobs(done)
    for phase, reported, errors in (
        ("prompt", done.prompt_logprobs, entry.prompt),
        ("decode", done.logprobs, entry.decode),
    ):
        if reported and errors and phase in values:
            rows = zip(reported.ids.tolist(), values[phase].tolist(), strict=True)
            found[phase] = [
                {token: round(value, 7) for token, value in zip(*row, strict=True) if token >= 0} for row in rows
            ]
            found[f"{phase}_leeway"] = [] if errors.leeway is None else errors.leeway.tolist()
    return found
