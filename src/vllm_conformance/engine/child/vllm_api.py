"""The module that drives vLLM, and that knows how its releases differ."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import platform
import re
import sys
import time
from collections.abc import Sequence
from importlib.metadata import distributions, entry_points
from pathlib import Path
from typing import Any

from vllm_conformance.engine.child import changes

# A platform plugin may read the switch as vLLM imports it.
changes.turn_multiprocessing_off()

import torch
import vllm
from torch.utils._pytree import tree_leaves
from vllm import LLM, PoolingParams, SamplingParams, envs
from vllm.compilation.counter import compilation_counter
from vllm.distributed import parallel_state
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from vllm_conformance.core.cpu import cpu_name
from vllm_conformance.core.errors import Timeout
from vllm_conformance.core.pooling import PoolingRequest
from vllm_conformance.core.traffic import Images, Request
from vllm_conformance.engine.child.cache_groups import cache_groups
from vllm_conformance.engine.facts import EngineFacts, Rank, parallel_sizes
from vllm_conformance.engine.protocol import RankQuestion
from vllm_conformance.models.child import vision
from vllm_conformance.models.child.tasks import GenerationFromImages, Task
from vllm_conformance.process.wire import Done, Raised, Value, decode, encode

# Every boot needs these, and a fork gets them for nothing.
PRELOADED = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.engine.core",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.layers.quantization.online.base",
    "torch.distributed.tensor.experimental",
    "sympy.physics.units",
)
# A value that turns each field on, with which to ask whether an engine takes it.
SAMPLE_FIELDS = {
    **dict.fromkeys(("top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"), 0.5),
    **dict.fromkeys(("top_k", "n", "seed", "min_tokens", "logprobs", "prompt_logprobs"), 2),
    **{name: [3] for name in ("allowed_token_ids", "stop_token_ids", "logprob_token_ids")},
    "logit_bias": {3: 1.0},
}
# A connector, or a step that was scheduled ahead, gives its blocks back after its requests have ended.
RELEASE_SECONDS = 30


def version() -> str:
    return str(vllm.__version__)


def platform_classes() -> tuple[str, ...]:
    """The active class and then its bases, each under its own name and under any other that its package gives it."""
    names = []
    for cls in type(current_platform).__mro__[:-1]:
        package = cls.__module__.partition(".")[0]
        modules = {name: each for name, each in list(sys.modules.items()) if each and name.partition(".")[0] == package}
        names.append(f"{cls.__module__}.{cls.__qualname__}")
        names += sorted(f"{at}.{name}" for at in modules for name, each in vars(modules[at]).items() if each is cls)
    return tuple(dict.fromkeys(names))


def compiled_models_saved_and_loaded() -> tuple[int, int]:
    counter = compilation_counter
    if counter.num_aot_compiles or counter.num_aot_artifacts_loaded:
        return counter.num_aot_artifacts_saved, counter.num_aot_artifacts_loaded
    # Without ahead-of-time compilation, vLLM caches each piece of a model.
    return counter.num_compiled_artifacts_saved, counter.num_compiled_artifacts_loaded


def declines_compile_cache(model: Any) -> bool:
    """As the Transformers backend does from 0.35 on."""
    return any(vars(module).get("_allow_aot_compile") is False for module in model.modules())


def quantized_kernels(model: Any) -> tuple[str, ...]:
    names = set()
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if method is not None and not re.search("Unquantized|KVCache", type(method).__name__):
            owner = getattr(layer, "scheme", None) or method
            parts = {type(part).__name__ for part in vars(owner).values()}
            names |= {type(owner).__name__, *(name for name in parts if name.endswith("Kernel"))}
    return tuple(sorted(names))


def language_model(model: Any) -> Any:
    with contextlib.suppress(AttributeError, NotImplementedError):
        return model.get_language_model()
    return model


def model_of(worker: Any) -> Any:
    """vLLM asks every worker for `get_model`, and some plugins leave it out."""
    for owner in (worker, getattr(worker, "model_runner", None)):
        with contextlib.suppress(AttributeError, NotImplementedError):
            return owner.get_model()  # type: ignore[union-attr]
    return worker.model_runner.model


def refused_by_platform() -> dict[str, str]:
    def refusal(**settings: Any) -> str:
        try:
            current_platform.validate_request({"type": "token", "prompt_token_ids": [3]}, SamplingParams(**settings))
        except Exception as error:
            return str(error)
        return ""

    asked = {"prompt-logprobs": refusal(prompt_logprobs=1), "seeds": refusal(seed=1)}
    # If it refuses a plain request too, it is this way of asking that it dislikes.
    return {} if refusal() else {capability: words for capability, words in asked.items() if words}


def warmed_logprobs() -> dict[str, int]:
    if not hasattr(SamplingParams, "for_sampler_warmup"):
        return {}
    asked = SamplingParams.for_sampler_warmup()
    counts = {"logprobs": asked.logprobs, "prompt_logprobs": asked.prompt_logprobs}
    return {name: count for name, count in counts.items() if count}


def device_memory() -> int:
    with contextlib.suppress(Exception):  # A platform need not implement it.
        return int(current_platform.get_device_total_memory())
    return 0


def device_name() -> str:
    if current_platform.is_cpu():
        import cpuinfo

        # The library takes a second, and on x86 gives what Linux does.
        return cpu_name() or str(cpuinfo.get_cpu_info().get("brand_raw", platform.machine()))
    with contextlib.suppress(Exception):  # A platform need not implement it.
        return str(current_platform.get_device_name())
    return str(current_platform.device_name)


def device_count() -> int:
    return (os.cpu_count() or 1) if current_platform.is_cpu() else int(current_platform.device_count())


def tensor_parallel_size() -> int | None:
    """Of this rank's group; None in a worker that has set up no group."""
    try:
        return int(parallel_state.get_tensor_model_parallel_world_size())
    except AssertionError:
        return None


def other_groups(model: Any) -> dict[str, int]:
    """Experts are read from the layers, as their group exists whether or not it is used."""
    sizes = {}
    for kind, short in (("pipeline", "pp"), ("decode-context", "dcp"), ("prefill-context", "pcp")):
        with contextlib.suppress(AssertionError, AttributeError):
            sizes[kind] = int(getattr(parallel_state, f"get_{short}_group")().world_size)
    if experts := [layer.moe_config.ep_size for layer in model.modules() if hasattr(layer, "moe_config")]:
        sizes["expert"] = int(min(experts))
    return sizes


def custom_ops(worker: Any) -> tuple[str, ...]:
    config = getattr(worker, "vllm_config", None)
    return tuple(config.compilation_config.enabled_custom_ops) if config else ()


def operator_of(module: Any) -> str:
    """The code that does a layer's work, where the platform chooses it."""
    if method := getattr(module, "_forward_method", None):
        return str(getattr(method, "__qualname__", method))
    owners = (module, getattr(module, "routed_experts", None))
    chosen = (getattr(owner, name, None) for owner in owners for name in ("impl", "scheme", "quant_method"))
    return type(next(filter(None, chosen), module)).__name__


def attention_backends(worker: Any) -> tuple[str, ...]:
    names = set()
    for layer in _stateful_layers(worker):
        with contextlib.suppress(Exception):  # Some layers have no backend, and some backends no name.
            names.add(str(layer.get_attn_backend().get_name()))
    return tuple(sorted(names))


def uses_attention_backend(worker: Any, name: str) -> bool:
    """A backend's own name need not be the one that selects it, so its class counts too."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    names = set(attention_backends(worker))
    for layer in _stateful_layers(worker):
        with contextlib.suppress(Exception):
            path = AttentionBackendEnum[name.upper()].get_path()
            names |= {name.upper()} if path.endswith(f".{layer.get_attn_backend().__name__}") else set()
    return name.upper() in names


def kv_cache_bytes_per_value(worker: Any) -> int | None:
    """A layer's cache may be several tensors, of which the largest holds keys or values, not scales."""
    sizes = []
    for layer in _stateful_layers(worker):
        cache = getattr(layer, "kv_cache", None) if hasattr(layer, "kv_cache_dtype") else None
        if tensors := [leaf for leaf in tree_leaves(cache) if torch.is_tensor(leaf) and leaf.numel()]:
            sizes.append(max(tensors, key=torch.numel).element_size())
    return max(sizes, default=None)


def _stateful_layers(worker: Any) -> list[Any]:
    config = getattr(worker, "vllm_config", None)
    return list(config.compilation_config.static_forward_context.values()) if config else []


def serve_parser() -> Any:
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


def argument_fields() -> dict[str, Any]:
    """The field of each engine argument. For some tables, only the configuration's field names their class."""
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

    return {
        name: VllmConfig.__dataclass_fields__.get(name, own) for name, own in EngineArgs.__dataclass_fields__.items()
    }


def server_command() -> tuple[str, ...]:
    """What follows `python -m`."""
    sources = Path(vllm.__file__).with_name("entrypoints").glob("*/cli_args.py")
    # Since 0.30, /inference/v1/generate is off unless it is asked for.
    routes = ["--enable-scale-out"] if any(b"enable_scale_out" in file.read_bytes() for file in sources) else []
    if any(distributions(name="vllm")):
        return ("vllm.entrypoints.cli.main", "serve", "{model}", *routes)
    # `vllm serve` dies in a build that is distributed under another name.
    return ("vllm.entrypoints.openai.api_server", "--model", "{model}", *routes)


def preload() -> None:
    importlib.import_module("torch._inductor.compile_fx")
    # vLLM loads plugins first, so that they can replace what these modules bind.
    plugins = {point.module.partition(".")[0] for point in entry_points(group="vllm.general_plugins")}
    for name in PRELOADED if plugins <= {"vllm"} else ():
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    changes.inspect_models_in_forks()


class OfflineEngine:
    """vLLM's offline engine, driven a step at a time."""

    def __init__(self, arguments: dict[str, Any], task: Task) -> None:
        changes.turn_multiprocessing_off()  # Again, as a fork gets a new environment.
        self._llm = LLM(**changes.with_worker_extension(arguments))
        self._engine = self._llm.llm_engine
        self._core = getattr(self._engine.engine_core, "engine_core", None)
        self._task = task
        self._start_with = changes.start_token_setter(self._engine.model_config.hf_config)
        self._counted = self.counters()

    def ask_ranks(self, question: RankQuestion[Value]) -> list[Value]:
        replies = self._llm.collective_rpc("conformance_call", args=(encode(question),))
        return [decode(reply, Done | Raised).opened(question.rank_value_type()) for reply in replies]

    def facts(self, ranks: tuple[Rank, ...]) -> EngineFacts:
        config = self._engine.vllm_config
        scheduler, core = config.scheduler_config, self._core
        cache = getattr(core and core.scheduler, "kv_cache_config", None)
        return EngineFacts(
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            block_size=config.cache_config.block_size,
            max_length=config.model_config.max_model_len,
            max_sequences=scheduler.max_num_seqs,
            prefill_chunk=scheduler.max_num_batched_tokens if scheduler.enable_chunked_prefill else None,
            prefix_caching=bool(config.cache_config.enable_prefix_caching),
            tensor_parallel_size=config.parallel_config.tensor_parallel_size,
            ranks=ranks,
            model_implementation="transformers" if config.model_config.using_transformers_backend() else "vllm",
            kv_cache_dtype=config.cache_config.cache_dtype,
            kv_cache_blocks=config.cache_config.num_gpu_blocks,
            cache_groups=cache_groups(cache, config) if cache else None,
            lora_slots=config.lora_config.max_loras if config.lora_config else 0,
            speculation_method=config.speculative_config.method if config.speculative_config else None,
            grammar_engine=config.structured_outputs_config.backend,
            quantization=config.model_config.quantization,
            takes_embeddings=bool(config.model_config.enable_prompt_embeds),
            parallel=parallel_sizes(vars(config.parallel_config)),
            executor=type(core.model_executor).__name__ if core else "",
            connector=type(core.scheduler.get_kv_connector()).__name__ if core and self.has_connector else "",
            can_sleep=bool(config.model_config.enable_sleep_mode),
            state_cache_mode=getattr(config.cache_config, "mamba_cache_mode", ""),
            async_scheduling=bool(scheduler.async_scheduling),
            custom_ops=tuple(sorted({name for rank in ranks for name in rank.custom_ops})),
            compiler_passes=tuple(
                name for name, on in vars(config.compilation_config.pass_config).items() if on is True
            ),
            capture_sizes=tuple(config.compilation_config.cudagraph_capture_sizes or ()),
            refused=refused_by_platform(),
            refused_fields=self._refused_under_speculation(),
            breakable_graphs=bool(
                getattr(config.compilation_config, "use_breakable_cudagraph", None)
                or getattr(envs, "VLLM_USE_BREAKABLE_CUDAGRAPH", None)
            ),
        )

    def _refused_under_speculation(self) -> dict[str, str]:
        config = self.config

        def refusal(name: str, speculation: Any) -> str:
            settings = SamplingParams(**{name: SAMPLE_FIELDS[name]})
            try:
                settings.verify(config.model_config, speculation, config.structured_outputs_config, None)
            except (ValueError, VLLMValidationError) as error:
                return str(error)
            return ""

        names = [name for name in SAMPLE_FIELDS if config.speculative_config and not refusal(name, None)]
        return {name: words for name in names if (words := refusal(name, config.speculative_config))}

    @property
    def config(self) -> Any:
        return self._engine.vllm_config

    @property
    def has_connector(self) -> bool:
        return self.config.kv_transfer_config is not None

    def add(self, name: str, request: Request) -> bool:
        """False if vLLM does not accept the request's constraint, which it need not."""
        adapter = request.adapter
        lora = adapter and LoRARequest(adapter.name, adapter.id, adapter.path, load_inplace=adapter.reload)
        self._start_with(request.prompt)
        prompt = self._prompt(request.prompt, request.images)
        if request.embeddings:
            rows = torch.frombuffer(bytearray(request.embeddings), dtype=torch.float32).view(len(request.prompt), -1)
            prompt = {"prompt_embeds": rows.to(self.config.model_config.dtype)}
        try:
            self._engine.add_request(name, prompt, self._sampling_params(request), lora_request=lora)
        except (ValueError, VLLMValidationError) as refusal:
            if not request.structured_outputs:
                raise
            print(f"vLLM refused {request.structured_outputs}: {refusal}")
            return False
        return True

    def add_for_pooling(self, name: str, request: PoolingRequest) -> None:
        # As vLLM's scoring routes pass a pair's segments on.
        pair = None if request.second_segment is None else {"compressed_token_type_ids": request.second_segment}
        settings = PoolingParams(task=self._task.pooling_task, use_activation=request.activated, extra_kwargs=pair)
        self._engine.add_request(name, self._prompt(request.prompt, request.images), settings)

    @property
    def pools(self) -> bool:
        return bool(self._task.pooling_task)

    def _prompt(self, tokens: Sequence[int], images: Images | None) -> dict[str, Any]:
        if not images:
            return self._task.engine_prompt(tokens)
        return self._task.engine_prompt(images.marked_prompt) | {
            "multi_modal_data": {"image": vision.opened(images.pngs)}
        }

    def _sampling_params(self, request: Request) -> SamplingParams:
        settings = request.sampling_parameters(lambda tokens: self._llm.get_tokenizer().decode(list(tokens)))
        if request.structured_outputs:
            settings["structured_outputs"] = StructuredOutputsParams(**settings["structured_outputs"])
        if request.kv_transfer:
            settings["extra_args"] = {"kv_transfer_params": json.loads(request.kv_transfer)}
        return SamplingParams(**settings, detokenize=bool(request.stop), output_kind=RequestOutputKind.DELTA)

    def step(self) -> list[Any]:
        outputs = list(self._engine.step())
        # Async scheduling keeps a sampler's exception for later, and the next step would crash on what it left undone.
        for pending, *_ in getattr(self._core, "batch_queue", None) or ():
            if pending.done():
                pending.result()
        return outputs

    def abort(self, name: str) -> None:
        self._engine.abort_request([name])

    def forget_prefixes(self, of_running_requests: bool = False) -> None:
        deadline = time.monotonic() + RELEASE_SECONDS
        while self._llm.reset_prefix_cache(of_running_requests) is False:
            if time.monotonic() > deadline:
                raise Timeout(
                    f"The engine does not let go of its cache.\nIt refused a reset for {RELEASE_SECONDS} s while idle."
                )
            self.step()
            time.sleep(0.05)
        if isinstance(self._task, GenerationFromImages) and not of_running_requests:
            self._engine.reset_encoder_cache()

    def sleep_and_wake(self, level: int) -> bool:
        self._llm.sleep(level)
        slept = bool(self._engine.is_sleeping())
        if level == 1:
            self._llm.wake_up()
        else:  # That level keeps no weights.
            self._llm.wake_up(["weights"])
            self._llm.collective_rpc("reload_weights")
            self._llm.wake_up(["kv_cache"])
        return slept

    def reload_weights(self, folder: str) -> None:
        self._llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})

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
