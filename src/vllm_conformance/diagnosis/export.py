"""Writes a failure's smallest form as a folder that a bug report can carry."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.paths import PACKAGE
from vllm_conformance.core.pooling import PoolingRequest
from vllm_conformance.core.secrets import WITHHELD, shown, without_secrets
from vllm_conformance.core.traffic import Request
from vllm_conformance.diagnosis.expected import expected_of
from vllm_conformance.diagnosis.trials import Attempt, Bench, Failed
from vllm_conformance.engine.http.calls import Exchange
from vllm_conformance.engine.http.command import server_words
from vllm_conformance.engine.http.routes import ROUTES
from vllm_conformance.engine.protocol import Generate, Pool
from vllm_conformance.handles.handle import Handle
from vllm_conformance.models import audio
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.oracle.logprobs_modes import RAW
from vllm_conformance.results.explanation import Explanation
from vllm_conformance.specs.spec import EngineSpec

SCRIPTS = Path(__file__).with_name("scripts")
HERE = "{folder}"
_LIBRARY = re.compile(r"(?<![\w.])/[^\s'\"]*/(?:site|dist)-packages/")
_PATH = re.compile(r"(?<![\w.:/}])(?:/[\w.@+-]+)+/(?=[\w.-])")


def without_paths(text: str) -> str:
    return _PATH.sub("", _LIBRARY.sub("", without_secrets(text)))


@dataclass(frozen=True)
class Exporter:
    folder: Path
    explanation: Explanation

    def write_traffic(self, bench: Bench, attempt: Attempt, failed: Failed) -> None:
        engine = bench.engine(attempt)
        if engine.reference.logprobs_mode != RAW:
            raise UsageError("only raw logprobs can be exported; run the case without logprobs_mode")
        batches = [self._batch(batch, engine.checkpoint) for batch in attempt.batches]
        meaning = "`expected.json` holds what Transformers gives in float32."
        self._write(engine, "engine", {"batches": batches}, meaning)
        (self.folder / "expected.json").write_text(json.dumps(expected_of(engine.reference, failed.run)))

    def write_call(self, bench: Bench, spec: EngineSpec) -> None:
        meaning = (
            f"`{self.explanation.tensors}` holds how the layer is built, its inputs, "
            "and its expected and actual output. `torch.load` reads it."
        )
        self._write(Handle(bench.pool, spec), "operator", {"call": self.explanation.tensors}, meaning)
        for name in ("layers.py", "attention_feed.py"):
            shutil.copyfile(PACKAGE / "internals" / name, self.folder / name)

    def write_exchanges(self, bench: Bench, spec: EngineSpec, batches: Sequence[Sequence[Exchange]]) -> None:
        engine = Handle(bench.pool, spec)
        arguments = self._arguments(engine) | self._portable(shown("", spec.server_arguments), "arguments")
        case = {
            "command": server_words(bench.pool.stack().server_command, arguments),
            "batches": [[_exchange(each) for each in batch] for batch in batches],
            "is_timed": "/latency." in self.explanation.case,
        }
        meaning = "`case.json` holds each call with the answer that it got. The fault shows while those answers repeat."
        self._write(engine, "server", case, meaning)

    def _write(self, engine: Handle, script: str, case: dict[str, Any], meaning: str) -> None:
        spec, stack = engine.spec, engine.engines.stack()
        own = shown("", {**spec.declared_variables, **spec.switches(engine.checkpoint)})
        environment = {name: value for name, value in own.items() if "{" not in value and not name.startswith("VC_")}
        environment |= {name: value for name, value in stack.switches.items() if value is not None}
        withheld = ", ".join(name for name, value in stack.switches.items() if value is None)
        arguments = self._arguments(engine)
        (self.folder / "case.json").write_text(json.dumps({"environment": environment, "arguments": arguments, **case}))
        parts = (SCRIPTS / f"{name}.py.in" for name in ("start", script, "main"))
        (self.folder / "reproduce.py").write_text("\n\n".join(part.read_text() for part in parts))
        versions = "\n".join(f"- {name} {each}" for name, each in (stack.build | stack.libraries).items() if each)
        text = [
            f"# {self.explanation.case}",
            "Run `python reproduce.py`. It needs vLLM alone, and exits with 1 while the fault shows, else with 0.",
            meaning,
            *([f"The run also had {withheld}, which may be secret. Set them first."] if withheld else []),
            f"## Versions\n\n- device {stack.device}\n{versions}",
            f"## Engine arguments\n\n````json\n{json.dumps(arguments, indent=1)}\n````",
            f"## Variables\n\n````json\n{json.dumps(environment, indent=1)}\n````",
            "## Diagnosis\n\n````\n" + "\n".join(self.explanation.lines()) + "\n````\n",
        ]
        (self.folder / "README.md").write_text(without_paths("\n\n".join(text)), encoding="utf-8")

    def _arguments(self, engine: Handle) -> dict[str, Any]:
        model = self._model(engine.model.selector, engine.checkpoint.path, engine.spec)
        return dict(self._portable(shown("", engine.arguments) | {"model": model}, "arguments"))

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

    def _batch(self, batch: Generate | Pool, checkpoint: Checkpoint) -> dict[str, Any]:
        if isinstance(batch, Pool):
            vectors = [
                _prompt(each) | {"activated": each.activated, "second_segment": each.second_segment}
                for each in batch.requests
            ]
            task = {"tokens": "token_embed", "classify": "classify"}.get(checkpoint.pooling, "embed")
            return {"task": task, "keep_prefixes": batch.keep_prefixes, "resets": batch.resets, "requests": vectors}
        requests = [self._request(request) for request in batch.requests]
        for request in requests if "encoder-decoder" in checkpoint.traits else ():
            request["audio"] = [audio.clip(request["prompt"]).tolist(), audio.SAMPLING_RATE]
        return {"seed": batch.draw, "keep_prefixes": batch.keep_prefixes, "resets": batch.resets, "requests": requests}

    def _request(self, request: Request) -> dict[str, Any]:
        # The script turns tokens into text with the engine's own tokenizer.
        settings = request.sampling_parameters(lambda tokens: list(tokens))  # type: ignore[arg-type, return-value]
        given: dict[str, Any] = {
            **_prompt(request),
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
        given |= {"salt": request.salt} if request.salt else {}
        if request.embeddings:
            given["embeddings"] = (
                np.frombuffer(request.embeddings, np.float32).reshape(len(request.prompt), -1).tolist()
            )
        return given


def _prompt(request: Request | PoolingRequest) -> dict[str, Any]:
    if not request.images:
        return {"prompt": request.prompt}
    return {"prompt": request.images.marked_prompt, "images": [png.hex() for png in request.images.pngs]}


def _exchange(exchange: Exchange) -> dict[str, Any]:
    call, reply = exchange.call, exchange.reply
    repeats = (not call.request.temperature or call.request.seed is not None) and call.request.abort_after is None
    return {
        "path": ROUTES[call.route].path,
        # The script asks the server for its model's name.
        "body": re.sub(r'^\{"model": "[^"]*"', '{"model": "MODEL"', exchange.body.decode("latin-1")),
        "status": reply and reply.status,
        "answer": (reply.events or [reply.body]) if reply and reply.status == 200 and repeats else None,
        "seconds": reply.seconds if reply else 0,
    }
