"""Asks the installed vLLM about itself and its platform, with no engine."""

from __future__ import annotations

import contextlib
import importlib
import os
import platform
import re
import sys
from functools import cache
from importlib.metadata import distributions, entry_points
from pathlib import Path
from typing import Any

from vllm_conformance.internals import changes

# A platform plugin may read the switch as vLLM imports it.
changes.turn_multiprocessing_off()

import vllm
from vllm import SamplingParams
from vllm.platforms import current_platform

from vllm_conformance.core.cpu import cpu_name
from vllm_conformance.core.facts import CompilerChoices

# Every boot needs these, and a fork gets them for nothing.
PRELOADED = {
    "vllm": (
        "v1.worker.cpu_worker",
        "v1.engine.core",
        "model_executor.models.llama",
        "model_executor.layers.quantization.online.base",
    ),
    "torch": ("distributed.tensor.experimental",),
    "sympy": ("physics.units",),
}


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


def model_sources() -> tuple[str, ...]:
    plugin = importlib.import_module(type(current_platform).__module__.partition(".")[0])
    roots = {Path(root) for package in (vllm, plugin) for root in getattr(package, "__path__", ())}
    folders = (root / name for root in roots for name in ("model_executor/models", "models"))
    return tuple(sorted(str(folder) for folder in folders if folder.is_dir()))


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


def compiler_choices() -> CompilerChoices:
    from vllm.config import CUDAGraphMode, PassConfig
    from vllm.config.vllm import OptimizationLevel

    passes = (name for name, field in PassConfig.__dataclass_fields__.items() if field.type is bool)
    return CompilerChoices(tuple(map(int, OptimizationLevel)), tuple(CUDAGraphMode.__members__), tuple(passes))


def device_memory() -> int:
    with contextlib.suppress(Exception):  # A platform need not implement it.
        return int(current_platform.get_device_total_memory())
    return 0


def free_bytes_once_opened() -> int:
    import torch

    kind = current_platform.device_type
    torch.ones(8, device=kind).sum().item()
    return int(getattr(torch, kind).mem_get_info()[0])


def device_name() -> str:
    if current_platform.is_cpu():
        import cpuinfo

        # The library takes a second, and on x86 gives what Linux does.
        return cpu_name() or str(cpuinfo.get_cpu_info().get("brand_raw", platform.machine()))
    with contextlib.suppress(Exception):  # A platform need not implement it.
        return str(current_platform.get_device_name())
    return str(current_platform.device_name)


def device_count() -> int:
    # The class need not define it: a platform passes unknown names on to torch's module for its device.
    passing_on: Any = current_platform
    return (os.cpu_count() or 1) if current_platform.is_cpu() else int(passing_on.device_count())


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


@cache
def server_arguments() -> frozenset[str]:
    """Read from the source, as importing the server takes seconds."""
    sources = Path(vllm.__file__).with_name("entrypoints").glob("*/cli_args.py")
    return frozenset(name for file in sources for name in re.findall(r"^    (\w+): ", file.read_text(), re.MULTILINE))


def server_command() -> tuple[str, ...]:
    """What follows `python -m`."""
    # Since 0.30, /inference/v1/generate is off unless it is asked for.
    routes = ["--enable-scale-out"] if "enable_scale_out" in server_arguments() else []
    if any(distributions(name="vllm")):
        return ("vllm.entrypoints.cli.main", "serve", "{model}", *routes)
    # `vllm serve` dies in a build that is distributed under another name.
    return ("vllm.entrypoints.openai.api_server", "--model", "{model}", *routes)


def preload() -> None:
    importlib.import_module("torch._inductor.compile_fx")
    # vLLM loads plugins first, so that they can replace what these modules bind.
    plugins = {point.module.partition(".")[0] for point in entry_points(group="vllm.general_plugins")}
    for package, modules in PRELOADED.items() if plugins <= {"vllm"} else ():
        for module in modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(f"{package}.{module}")
    changes.inspect_models_in_forks()
