"""The one module that imports vLLM, and that knows how its releases differ."""

from __future__ import annotations

import contextlib
import importlib
import os
import platform
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import vllm
from vllm import LLM, SamplingParams
from vllm.compilation.counter import compilation_counter
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind

from vllm_conformance.core.traffic import Request
from vllm_conformance.engine.child.prompts import engine_prompt
from vllm_conformance.engine.facts import EngineFacts, Rank

# Every boot needs these, and a fork gets them for nothing.
PRELOADED = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.engine.core",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.layers.quantization.online.base",
    "torch.distributed.tensor.experimental",
    "sympy.physics.units",
)
NOT_SAMPLING_PARAMS = ("adapter", "arrives", "abort_after")


def version() -> str:
    return str(vllm.__version__)


def platform_classes() -> tuple[str, ...]:
    return tuple(f"{cls.__module__}.{cls.__qualname__}" for cls in type(current_platform).__mro__[:-1])


def compiled_models_saved_and_loaded() -> tuple[int, int]:
    return compilation_counter.num_aot_artifacts_saved, compilation_counter.num_aot_artifacts_loaded


def devices() -> tuple[str, int]:
    """The device's name and how many there are. A platform need not implement either."""
    name, count = str(current_platform.device_name), 1
    if current_platform.is_cpu():
        import cpuinfo

        return cpuinfo.get_cpu_info().get("brand_raw", platform.machine()), os.cpu_count() or 1
    with contextlib.suppress(Exception):
        name = str(current_platform.get_device_name())
    with contextlib.suppress(Exception):
        count = int(current_platform.device_count())
    return name, count


def preload() -> None:
    importlib.import_module("torch._inductor.compile_fx")
    # vLLM loads plugins first, so that they can replace what these modules bind.
    plugins = {point.module.partition(".")[0] for point in entry_points(group="vllm.general_plugins")}
    for name in PRELOADED if plugins <= {"vllm"} else ():
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    # vLLM inspects each new architecture in a subprocess so as not to touch a device. A fork touches none.
    registry = importlib.import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda inspect: inspect()  # type: ignore[attr-defined]


def keep_inductor_cache() -> None:
    """vLLM moves Inductor's cache into its own, which is new for each boot. Move it back."""
    shared = os.environ.get("VC_INDUCTOR_CACHE")
    decorators: Any = importlib.import_module("vllm.compilation.decorators")
    load = getattr(decorators, "_try_load_aot_compiled_fn", None)
    if shared and load:

        def load_with_shared_cache(*args: Any, **kwargs: Any) -> Any:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = shared
            return load(*args, **kwargs)

        decorators._try_load_aot_compiled_fn = load_with_shared_cache


class OfflineEngine:
    """vLLM's offline engine, driven a step at a time."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._llm = LLM(**arguments)
        self._engine = self._llm.llm_engine
        self._counted = self.counters()

    def on_ranks(self, method: str, *args: Any) -> list[Any]:
        return list(self._llm.collective_rpc("conformance_call", args=(method, *args)))

    def facts(self, ranks: tuple[Rank, ...]) -> EngineFacts:
        config = self._engine.vllm_config
        scheduler = config.scheduler_config
        return EngineFacts(
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            block_size=config.cache_config.block_size,
            max_length=config.model_config.max_model_len,
            max_sequences=scheduler.max_num_seqs,
            prefill_chunk=scheduler.max_num_batched_tokens if scheduler.enable_chunked_prefill else None,
            prefix_caching=bool(config.cache_config.enable_prefix_caching),
            tensor_parallel_size=config.parallel_config.tensor_parallel_size,
            ranks=ranks,
        )

    def add(self, name: str, request: Request) -> None:
        adapter = request.adapter
        lora = adapter and LoRARequest(adapter.name, adapter.id, adapter.path, load_inplace=adapter.reload)
        prompt = engine_prompt(request.prompt, self._engine.model_config.hf_config)
        self._engine.add_request(name, prompt, self._sampling_params(request), lora_request=lora)

    def _sampling_params(self, request: Request) -> SamplingParams:
        settings = {name: value for name, value in request.settings().items() if name not in NOT_SAMPLING_PARAMS}
        settings |= {"temperature": request.temperature, "ignore_eos": request.ignore_eos}
        for name, value in settings.items():
            if name in ("bad_words", "stop"):
                settings[name] = [self._llm.get_tokenizer().decode(list(tokens)) for tokens in value]
            elif isinstance(value, tuple):
                settings[name] = dict(value) if name == "logit_bias" else list(value)
        return SamplingParams(**settings, detokenize=bool(request.stop), output_kind=RequestOutputKind.DELTA)

    def step(self) -> list[Any]:
        return list(self._engine.step())

    def abort(self, name: str) -> None:
        self._engine.abort_request([name])

    def forget_prefixes(self) -> None:
        self._llm.reset_prefix_cache()

    def counters(self) -> dict[str, float]:
        metrics = self._llm.get_metrics()
        return {metric.name: metric.value for metric in metrics if type(metric).__name__ == "Counter"}

    def counted_since_asked(self) -> dict[str, float]:
        before, self._counted = self._counted, self.counters()
        return {name: value - before.get(name, 0) for name, value in self._counted.items()}

    def remove_adapter(self, adapter_id: int) -> None:
        self._engine.remove_lora(adapter_id)

    def shut_down(self) -> None:
        self._engine.engine_core.shutdown()


def model_sources() -> tuple[str, ...]:
    plugin = importlib.import_module(type(current_platform).__module__.partition(".")[0])
    roots = {Path(root) for package in (vllm, plugin) for root in getattr(package, "__path__", ())}
    folders = (root / name for root in roots for name in ("model_executor/models", "models"))
    return tuple(sorted(str(folder) for folder in folders if folder.is_dir()))
