"""The pool for a server that is already running. It boots nothing, and never looks for vLLM."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from vllm_conformance.backends import Backend
from vllm_conformance.core.digests import files_digest
from vllm_conformance.core.errors import EngineFailure, Unsupported, UsageError
from vllm_conformance.core.facts import GivenArguments, Stack
from vllm_conformance.core.traffic import Request
from vllm_conformance.core.unsupported import Reason, ruled_out
from vllm_conformance.core.version import version as suite_version
from vllm_conformance.engine.http import description
from vllm_conformance.engine.http.address import api_key
from vllm_conformance.engine.http.client import Client
from vllm_conformance.engine.http.driver import HttpDriver
from vllm_conformance.engine.protocol import Generate
from vllm_conformance.models.catalogue import HUB_ID
from vllm_conformance.models.recipes import Model
from vllm_conformance.planning.engine_arguments import Entry, as_table
from vllm_conformance.pool.pool import EnginePool, Settings
from vllm_conformance.pool.running import Running
from vllm_conformance.specs import sizes
from vllm_conformance.specs.given import FOLLOWED
from vllm_conformance.specs.spec import EngineSpec

# The arguments that describe an endpoint to the suite.
DESCRIBING = (*FOLLOWED, "hf_overrides", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "max_logprobs")
LOOPBACK = ("localhost", "127.0.0.1", "::1")
SAMPLE_TEXT = "Grüße to 12 tokenizers."
# The same weights, however badly served, leave a quarter of their first tokens among the reference's likeliest.
SAMPLE_PROMPTS, LIKELIEST = 24, 5


def servable(model: Model) -> Model:
    """A tiny model as `vllm-conformance checkpoint` writes it: fit for every check and every profile."""
    return replace(model, length=sizes.length({}, "release"), reads_text=True, vocabulary=0) if model.recipe else model


class EndpointPool(EnginePool):
    def __init__(self, settings: Settings, say: Callable[[str], None], url: str, described: EngineSpec) -> None:
        if missing := [name for name in ("torch", "transformers") if not find_spec(name)]:
            raise UsageError(
                f"the host reference needs {' and '.join(missing)}: pip install 'vllm-conformance[endpoint]'"
            )
        self._client, self._described = Client(url, api_key(), settings.step_timeout, True), described
        try:
            self._served = _served_model(self._client, described.model)
            version = description.field_of(self._client, "/version", "version")
            cache = description.cache_settings(self._client)
        except EngineFailure as failure:
            raise UsageError(f"no server answers at the endpoint. {' '.join(failure.details)}") from None
        super().__init__(settings, say)
        self._stack = Stack((), {"vllm": str(version or "unknown"), "suite": suite_version()}, f"the endpoint {url}")
        self._same_weights: bool | None = None
        self._shown = {
            "kv_cache_dtype": cache.get("cache_dtype", "auto"),
            "mamba_ssm_cache_dtype": cache.get("mamba_ssm_cache_dtype"),
            "enable_prefix_caching": cache.get("enable_prefix_caching") == "True",
        }

    def stack(self) -> Stack:
        return self._stack

    def active_backend(self) -> Backend:
        return self._described.backend

    def absence(self, backend: Backend) -> None:
        return None

    def sort_arguments(self, entries: Sequence[Entry]) -> GivenArguments:
        """They say how the server was started. With no vLLM to ask, only those that the suite reads are checked."""
        arguments = as_table(entries)
        for name, value in arguments.items():
            if name not in DESCRIBING and (close := difflib.get_close_matches(name, DESCRIBING, 1, cutoff=0.9)):
                raise UsageError(f"unknown engine argument {name!r}; did you mean {close[0]!r}?")
            if name in DESCRIBING and name.startswith("max_") and not isinstance(value, int):
                raise UsageError(
                    f"with an endpoint, the engine argument {name} must be a plain number; {value!r} is not"
                )
        self._require_same_checkpoint()
        return GivenArguments({**self._shown, **arguments})

    def require_present(self, spec: EngineSpec) -> None:
        if not spec.setup.suits_an_endpoint:
            raise ruled_out(Reason.ENDPOINT, "a boot with the check's own arguments")
        # Not sooner, as the sample would warm the server up.
        if self._same_weights is None and not spec.setup.cold:
            self._same_weights = self._answers_like_the_reference(spec)
        if self._same_weights is False:
            raise self._other_model(
                "its answers have nothing in common with that model's. Either it has loaded another, "
                "or it computes nonsense; it does not show which"
            )

    def _model_of(self, spec: EngineSpec) -> Model:
        return servable(spec.served_model)

    def _start(self, spec: EngineSpec, arguments: Mapping[str, Any], switches: Mapping[str, str]) -> Running:
        log = self._scratch / "endpoint.log"
        log.write_text("")
        launch = self._launch(spec, self._host.bare(), {}, log)
        return Running(spec, HttpDriver(launch, self._client.url, self._served.name), contextlib.ExitStack(), 1)

    def _require_same_checkpoint(self) -> None:
        """From what the server says of itself. Where that settles it, no sample is needed."""
        model, reference, served = self._described.model, self.reference(self._described), self._served
        folder, root = Path(reference.checkpoint.path), Path(served.root)
        if urlsplit(self._client.url).hostname in LOOPBACK and root.is_absolute() and (root / "config.json").is_file():
            if not (root.samefile(folder) or _contents(root) == _contents(folder)):
                raise self._other_model(f"it has loaded {root}, whose weights or configuration differ")
            self._same_weights = True
        elif HUB_ID.fullmatch(served.root) and HUB_ID.fullmatch(model.selector) and not Path(model.selector).exists():
            if served.root.lower() != model.selector.lower():
                raise self._other_model(f"it has loaded {served.root}")
            self._same_weights = True

        first = description.field_of(self._client, "/detokenize", "prompt", {"model": served.name, "tokens": [0]})
        tokens = description.field_of(
            self._client, "/tokenize", "tokens", {"model": served.name, "prompt": SAMPLE_TEXT}
        )
        ours = reference.vocabulary.text([0], skip_specials=False)
        if first is not None and first.strip() != ours.strip():
            raise self._other_model(f"its token 0 is {first!r}, and that model's is {ours!r}")
        if tokens is not None and tuple(tokens) != reference.tokenize(SAMPLE_TEXT):
            raise self._other_model("its tokenizer is another")
        if model.recipe and first is not None:  # A tiny model's first token names its weights.
            self._same_weights = True

    def _answers_like_the_reference(self, spec: EngineSpec) -> bool:
        reference = self.reference(spec, lambda: self._served.max_length or sizes.MAX_LENGTH)
        drawn = np.random.default_rng(0).integers(3, reference.checkpoint.vocabulary - 1, (SAMPLE_PROMPTS, 4))
        prompts = [tuple(row) for row in drawn.tolist()]
        try:
            logits = reference.next_logits(prompts)
        except Unsupported:
            return True
        with self.driving(self.running(spec, dict)) as driver:
            run = driver.generate(Generate([Request(prompt, 1) for prompt in prompts]))
        pairs = zip(run.completions, logits, strict=True)
        alike = sum(not set(done.tokens).isdisjoint(np.argsort(-row)[:LIKELIEST]) for done, row in pairs)
        return 4 * alike >= SAMPLE_PROMPTS

    def _other_model(self, sign: str) -> UsageError:
        return UsageError(
            f"the server at {self._client.url} does not seem to serve --model {self._described.model.selector}: {sign}"
        )


def _served_model(client: Client, model: Model) -> description.ServedModel:
    served = description.served_models(client)
    if len({each.root or each.name for each in served}) == 1:
        return served[0]
    for each in served:
        if {model.selector, model.name} & {each.name, each.root}:
            return each
    names = ", ".join(each.name for each in served)
    raise UsageError(
        f"the server at {client.url} has several models, and --model {model.selector} is none of them: {names}"
    )


def _contents(folder: Path) -> str:
    return files_digest([folder / "config.json", *folder.glob("*.safetensors")])
