"""Which of the user's engine arguments the suite sets aside, and which the reference follows."""

from __future__ import annotations

from vllm_conformance.core.tables import Table
from vllm_conformance.core.unsupported import Reason, ruled_out
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.models.recipes import FAR_FROM, Model
from vllm_conformance.oracle.logprobs_modes import MODES
from vllm_conformance.reference.protocol import RoundKeysAndValues

SET_ASIDE = {
    "--model chooses the checkpoint": (
        "model model_tag served_model_name tokenizer hf_config_path revision tokenizer_revision code_revision"
    ),
    "the suite's server listens on 127.0.0.1, in plain HTTP": (
        "host port uds root_path api_key headless grpc grpc_port "
        "ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs enable_ssl_refresh"
    ),
    "the suite reads vLLM's statistics": "disable_log_stats",
    "no case calls its methods": "worker_extension_cls",
    "the suite sends nothing anywhere": "otlp_traces_endpoint collect_detailed_traces",
    "it would show on the server's command line, so set HF_TOKEN instead": "hf_token",
    "--engine-config names the file": "config",
    "--dtype chooses it, and so does its name in full": "dtype",
}
# These look for particular tokens or files, which only the real model has.
NOT_FOR_TINY_MODELS = dict.fromkeys(
    [
        "reasoning_parser",
        "reasoning_config",
        "tool_call_parser",
        "enable_auto_tool_choice",
        "tokenizer_mode",
        "config_format",
    ]
)
FP8_CACHES = {
    "fp8": RoundKeysAndValues("e4m3"),
    "fp8_e4m3": RoundKeysAndValues("e4m3"),
    "fp8_e5m2": RoundKeysAndValues("e5m2"),
}
# The values under which the engine computes what the reference does.
FOLLOWED = {
    "kv_cache_dtype": ("auto", "bfloat16", "float16", *FP8_CACHES),
    "kv_cache_dtype_skip_layers": ([],),
    "calculate_kv_scales": (False,),
    "logprobs_mode": MODES,
    "quantization": (),
    "quantization_config": (),
}


def set_aside(arguments: Table) -> dict[str, str]:
    """Why each argument that no engine gets is left out."""
    return {name: reason for reason, names in SET_ASIDE.items() for name in names.split() if name in arguments}


def require_no_reasoning(arguments: Table) -> None:
    if arguments.get("reasoning_parser"):
        raise ruled_out(
            Reason.ARGUMENTS, "a constraint, which a reasoning parser puts off until the thoughts have ended"
        )


def rounding_for(arguments: Table) -> RoundKeysAndValues | None:
    return FP8_CACHES.get(arguments.get("kv_cache_dtype", "auto"))


def state_arguments(model: Model, checkpoint: Checkpoint) -> dict[str, str]:
    """A state that sums thousands of tokens loses each new one if it is kept in 16 bits, as it is by default."""
    return {"mamba_ssm_cache_dtype": "float32"} if model.length > FAR_FROM and "recurrent" in checkpoint.traits else {}


def unfollowed(arguments: Table, model: Model, checkpoint: Checkpoint) -> str | None:
    """An argument that changes the arithmetic by design, in a way that the reference cannot repeat."""
    names = [name for name, values in FOLLOWED.items() if name in arguments and arguments[name] not in values]
    if checkpoint.has_dequantized:
        names = [name for name in names if not name.startswith("quantization")]
    elif checkpoint.quantization:  # The argument then only chooses the kernels that read it.
        names = [name for name in names if name != "quantization"]
    if arguments.get("load_format") == "dummy":
        names.append("load_format")
    if rounding_for(arguments) and ("fp8-kv-cache" in model.lacks or "mla" in checkpoint.traits):
        names.append("kv_cache_dtype")
    names += [name for name, value in state_arguments(model, checkpoint).items() if arguments.get(name, value) != value]
    return next((f"{name}={arguments[name]}" for name in names), None)
