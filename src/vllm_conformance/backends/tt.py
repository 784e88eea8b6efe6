"""Tenstorrent, through vllm-tt-plugin and tt-metal's own model implementations."""

from __future__ import annotations

from vllm_conformance.backends.declaration import Backend, Limits, Mode, Proof

UNTRACED = Proof(any_of=("tt-untraced",))
TRACED = Proof(any_of=("tt-trace",))
# tt-metal traces a prefill only at some padded lengths, which vary by model and device.
TRACED_OR_NOT = Proof(any_of=("tt-trace", "tt-untraced"))

NO_SPECULATION = "vllm-tt-plugin refuses speculative decoding"


def _trace_mode(name: str, setting: str, prefill: Proof, decode: Proof) -> Mode:
    return Mode(name, prefill, decode, {"additional_config": {"tt": {"trace_mode": setting}}})


TT = Backend(
    name="tt",
    platforms=("vllm_tt_plugin.platform.TTPlatform",),
    modes=(
        _trace_mode("eager", "none", UNTRACED, UNTRACED),
        _trace_mode("trace", "all", TRACED_OR_NOT, TRACED),
        _trace_mode("decode-trace", "decode_only", UNTRACED, TRACED),
    ),
    default_mode="trace",
    baseline="eager",
    dtypes=("bfloat16",),
    probes=("vllm_conformance.probes.tenstorrent:Programs",),
    limits=Limits(
        max_logprobs=20,
        block_size=64,
        lacks={
            "prompt-logprobs": "vllm-tt-plugin refuses prompt logprobs",
            "torch-layers": "tt-metal implements the models without torch layers",
            "lora": "vllm-tt-plugin refuses LoRA",
            "chunked-prefill": "vllm-tt-plugin never splits this model's prompts",
            "preemption": "vllm-tt-plugin sizes the KV cache itself, so the suite cannot make it scarce",
            "ngram-speculation": NO_SPECULATION,
            "draft-model": NO_SPECULATION,
            "drafting-heads": NO_SPECULATION,
            **dict.fromkeys(
                ("tensor-parallel", "pipeline-parallel", "expert-parallel", "context-parallel"),
                "tt-metal shards a model itself, and the plugin refuses vLLM's ranks",
            ),
            "compile-cache": "tt-metal builds its programs itself, so vLLM has no compiled model to keep",
        },
    ),
    engine_args={
        # tt-metal needs a power of two, and pads any prompt of over 128 tokens to 1024.
        "max_model_len": 1024,
        "max_num_batched_tokens": 1024,
        # The batch that the plugin's own examples serve.
        "max_num_seqs": 32,
        # Of the plugin's two precision profiles, the nearer to the host reference.
        "additional_config": {"tt": {"optimizations": "accuracy"}},
    },
    # tt-metal finds the weights through this variable, not through vLLM.
    env={"HF_MODEL": "{model}"},
    device_env="TT_VISIBLE_DEVICES",
    checkpoints=("meta-llama/Llama-3.2-1B",),
    packages=("ttnn",),
    setup_hint="In tt-metal's environment, where `import ttnn` works, install vllm-tt-plugin and its vLLM.",
)
