"""Everything that the suite changes in its subject. A change that is made is listed in the boot's record.

Nothing here imports torch or vLLM until it is called, as one change must come before both.
"""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from vllm_conformance.core.passing import pass_on
from vllm_conformance.internals.toolchain import instruction_set
from vllm_conformance.process.spares import spawn_from_spares

if TYPE_CHECKING:
    from vllm.config import VllmConfig

CHANGES = {
    "multiprocessing-off": "The engine core runs in the driver's process (VLLM_ENABLE_V1_MULTIPROCESSING=0).",
    "worker-extension": "Each worker has one more method, and probes wrap its compilers to count their calls.",
    "reseeded-ranks": "The random generators of torch and NumPy are seeded before each workload, on a lone rank.",
    "registry-subprocess": "The model registry inspects an architecture in a fork, not in a new Python process.",
    "forked-ranks": "A rank that vLLM spawns is a fork that has imported vLLM and done nothing else.",
    "aot-loader": "The ahead-of-time loader uses the suite's Inductor cache in place of one inside vLLM's.",
    "graph-cache-tag": "torch's graph cache key also holds the environment, the device and the instruction set.",
    "graph-cache-key": "torch's graph cache key leaves out the random name that ahead-of-time compilation adds.",
    "regional-compilation": "The suite wraps each layer in torch.compile, and sets Dynamo's cache limit as Gaudi does.",
    "decoder-start-token": "The config's decoder start token (Whisper's) is set to the first token of each prompt.",
}
# The name of the extension is all that reaches each worker, so it holds that of a plugin's own.
WORKER_MODULE, BESIDE = "vllm_conformance.engine.child.worker", "ConformanceExtension+"
_applied: set[str] = set()


def applied() -> dict[str, str]:
    """The changes that were made in this process."""
    return {name: CHANGES[name] for name in sorted(_applied)}


def turn_multiprocessing_off() -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    _applied.add("multiprocessing-off")


@cache
def extend_workers() -> None:
    """vLLM takes one extension, and a plugin may have its own. So the suite's joins it once the plugins have chosen."""
    from vllm.v1.engine.llm_engine import LLMEngine

    build = LLMEngine.__init__

    def build_extended(engine: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        parallel = vllm_config.parallel_config
        parallel.worker_extension_cls = f"{WORKER_MODULE}.{BESIDE}{parallel.worker_extension_cls.replace('.', '/')}"
        pass_on(build, engine, vllm_config, *args, **kwargs)

    LLMEngine.__init__ = build_extended
    _applied.add("worker-extension")


def prepare_worker() -> None:
    """Called in each worker before it loads the model."""
    _keep_inductor_cache(os.environ.get("VC_INDUCTOR_CACHE"))
    _tag_graphs(os.environ.get("VC_GRAPH_TAG", ""))
    if os.environ.get("VC_REUSE_GRAPHS") == "1":
        _key_graphs_by_content()


def reseed(seed: int) -> None:
    import numpy as np
    import torch

    # vLLM's V1 runner draws from torch's generator, and V2 seeds each request from NumPy's.
    torch.manual_seed(seed)
    np.random.seed(seed)
    _applied.add("reseeded-ranks")


def inspect_models_in_forks() -> None:
    """vLLM inspects each new architecture in a process that imports everything anew. A fork need not."""

    def in_a_fork(inspect: Callable[[], Any]) -> Any:
        import cloudpickle

        # Not in this process: what a model imports can break a worker that starts after it.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(_call_pickled, cloudpickle.dumps(inspect)).result()

    from vllm.model_executor.models import registry

    registry._run_in_subprocess = in_a_fork
    _applied.add("registry-subprocess")


def _call_pickled(function: bytes) -> Any:
    return pickle.loads(function)()


def fork_ranks(count: int) -> None:
    def draw_own_seeds() -> None:
        """Spawned ranks begin with unlike seeds, which shows a worker that forgets to set them."""
        importlib.import_module("numpy.random").seed()
        importlib.import_module("torch").default_generator.seed()

    spawn_from_spares(count, draw_own_seeds)
    _applied.add("forked-ranks")


def compile_regions(wrap: Callable[[], object], warmup_shapes: int) -> None:
    import torch

    # Gaudi's allowance: five graphs for each shape that is warmed up.
    torch._dynamo.config.cache_size_limit = 1 + 5 * warmup_shapes
    wrap()
    _applied.add("regional-compilation")


def start_token_setter(config: Any) -> Callable[[Sequence[int]], None]:
    """vLLM puts the decoder's start token before any prompt that lacks it, which would shift every position."""
    if not getattr(config, "is_encoder_decoder", False):
        return lambda prompt: None
    _applied.add("decoder-start-token")
    return lambda prompt: setattr(config, "decoder_start_token_id", prompt[0])


def _keep_inductor_cache(shared: str | None) -> None:
    """vLLM moves Inductor's cache into its own, which is new for each boot. Move it back."""
    from vllm.compilation import decorators

    load = getattr(decorators, "_try_load_aot_compiled_fn", None)
    if shared and load:

        def load_with_shared_cache(*args: Any, **kwargs: Any) -> Any:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = shared
            return pass_on(load, *args, **kwargs)

        decorators._try_load_aot_compiled_fn = load_with_shared_cache
        _applied.add("aot-loader")


def _tag_graphs(tag: str) -> None:
    """torch's cache key leaves out the CPU, and any switch that changes how an operator is lowered."""
    import torch

    torch.compiler.config.cache_key_tag += f" {tag} {torch.backends.cpu.get_cpu_capability()}"
    # Inductor's compile workers read it from here, and key their autotuning by it.
    os.environ["TORCH_COMPILE_CACHE_KEY_TAG"] = torch.compiler.config.cache_key_tag
    _applied.add("graph-cache-tag")


def _key_graphs_by_content() -> None:
    """Under vLLM's AOT compilation torch puts a random name into its cache key, so no boot would find a graph."""
    with contextlib.suppress(ImportError, AttributeError):
        pickler = importlib.import_module("torch._functorch._aot_autograd.autograd_cache").AOTAutogradCachePickler
        reduce = pickler._reduce_aot_config

        def reduce_without_name(self: Any, config: Any) -> Any:
            named = getattr(config, "precompile_backend_id", None)
            return pass_on(reduce, self, replace(config, precompile_backend_id=instruction_set()) if named else config)

        pickler._reduce_aot_config = reduce_without_name
        _applied.add("graph-cache-key")
