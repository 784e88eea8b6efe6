"""Drives vLLM's offline engine."""

from __future__ import annotations

import importlib
import json
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

# Before vLLM, which it prepares.
from vllm_conformance.internals import changes, installed  # isort: split

import torch
from vllm import LLM, PoolingParams, SamplingParams, envs
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from vllm_conformance.core.errors import Timeout
from vllm_conformance.core.facts import CompilerInForce, EngineFacts, Rank, parallel_sizes
from vllm_conformance.core.pooling import PoolingRequest
from vllm_conformance.core.traffic import Images, Request
from vllm_conformance.internals.cache_groups import cache_groups
from vllm_conformance.models.child import vision
from vllm_conformance.models.child.tasks import GenerationFromImages, Task
from vllm_conformance.models.recipes import SEEDED_WEIGHTS

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.outputs import RequestOutput as RequestOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

# A value that turns each field on, with which to ask whether an engine takes it.
SAMPLE_FIELDS = {
    **dict.fromkeys(("top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"), 0.5),
    **dict.fromkeys(("top_k", "n", "seed", "min_tokens", "logprobs", "prompt_logprobs"), 2),
    **{name: [3] for name in ("allowed_token_ids", "stop_token_ids", "logprob_token_ids")},
    "logit_bias": {3: 1.0},
}
# A connector, or a step that was scheduled ahead, gives its blocks back after its requests have ended.
RELEASE_SECONDS = 30


class OfflineEngine:
    """vLLM's offline engine, driven a step at a time."""

    def __init__(self, arguments: dict[str, Any], task: Task) -> None:
        changes.turn_multiprocessing_off()  # Again, as a fork gets a new environment.
        if arguments.get("load_format") == SEEDED_WEIGHTS:
            importlib.import_module("vllm_conformance.internals.seeded_weights")
        changes.extend_workers()
        self._llm = LLM(**arguments)
        self._engine = self._llm.llm_engine
        self._core: EngineCore | None = getattr(self._engine.engine_core, "engine_core", None)
        self._task = task
        self._start_with = changes.start_token_setter(self._engine.model_config.hf_config)
        self._counted = self.counters()

    def call_ranks(self, message: bytes) -> list[bytes]:
        return list(self._llm.collective_rpc("conformance_call", args=(message,)))

    @property
    def has_one_rank(self) -> bool:
        return bool(self.config.parallel_config.world_size == 1)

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
            enforces_eager=bool(config.model_config.enforce_eager),
            can_sleep=bool(config.model_config.enable_sleep_mode),
            state_cache_mode=getattr(config.cache_config, "mamba_cache_mode", ""),
            async_scheduling=bool(scheduler.async_scheduling),
            custom_ops=tuple(sorted({name for rank in ranks for name in rank.custom_ops})),
            compiler_passes=tuple(
                name for name, on in vars(config.compilation_config.pass_config).items() if on is True
            ),
            compiler=CompilerInForce(
                int(config.optimization_level),
                str(config.compilation_config.cudagraph_mode),
                tuple(config.compilation_config.custom_ops),
                tuple(config.compilation_config.disabled_custom_ops),
            ),
            capture_sizes=tuple(config.compilation_config.cudagraph_capture_sizes or ()),
            refused=installed.refused_by_platform(),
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
    def config(self) -> VllmConfig:
        return self._engine.vllm_config

    @property
    def has_connector(self) -> bool:
        return self.config.kv_transfer_config is not None

    def add(self, name: str, request: Request) -> bool:
        """False if vLLM refuses a request that it need not accept, such as one with a constraint."""
        adapter = request.adapter
        lora = adapter and LoRARequest(adapter.name, adapter.id, adapter.path, load_inplace=adapter.reload)
        self._start_with(request.prompt)
        prompt = self._prompt(request.prompt, request.images)
        if request.embeddings:
            rows = torch.frombuffer(bytearray(request.embeddings), dtype=torch.float32).view(len(request.prompt), -1)
            prompt = {"prompt_embeds": rows.to(self.config.model_config.dtype)}
        prompt |= {"cache_salt": request.salt} if request.salt else {}
        try:
            self._engine.add_request(name, prompt, self._sampling_params(request), lora_request=lora)
        except (ValueError, VLLMValidationError) as refusal:
            if not (request.structured_outputs or request.may_be_refused):
                raise
            print(f"vLLM refused {request.structured_outputs or request}: {refusal}")
            return False
        return True

    def prompt_of_chat(self, messages: list[Any]) -> tuple[int, ...]:
        [output] = self._llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
        return tuple(output.prompt_token_ids or ())

    def add_for_pooling(self, name: str, request: PoolingRequest) -> None:
        pair = None
        if request.second_segment is not None:
            # As vLLM's scoring routes pass a pair's segments on.
            from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids

            segments = [int(at >= request.second_segment) for at in range(len(request.prompt))]
            pair = {"compressed_token_type_ids": compress_token_type_ids(segments)}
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

    def step(self) -> list[RequestOutput]:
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
                    "The engine does not let go of its cache.",
                    f"It refused a reset for {RELEASE_SECONDS} s while idle.",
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

    def blocks_in_use(self) -> int:
        """Of the KV cache. A cached prefix that no request holds counts as free."""
        assert self._core
        scheduler: Scheduler = self._core.scheduler
        blocks = scheduler.kv_cache_manager.block_pool
        return int(blocks.num_gpu_blocks - blocks.get_num_free_blocks())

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
