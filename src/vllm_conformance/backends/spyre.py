"""IBM Spyre, through sendnn-inference and the models of IBM's Foundation Model Stack."""

from __future__ import annotations

from vllm_conformance.backends.common import DYNAMO, RENDEZVOUS, UNCOMPILED, module_needed
from vllm_conformance.backends.declaration import Backend, Limits, Mode, Proof

COMPILED = Proof(any_of=("dynamo",), none_of=("python-layers",))
SENDNN = module_needed("torch_sendnn", "IBM's compiler for the card")
NO_SPECULATION = "sendnn-inference has no speculative decoding"

SPYRE = Backend(
    name="spyre",
    platforms=("sendnn_inference.platform.SpyrePlatform",),
    # The plugin takes the dtype from its Dynamo backend, whatever it is asked for.
    modes=(
        Mode("eager", UNCOMPILED, UNCOMPILED, env={"SENDNN_INFERENCE_DYNAMO_BACKEND": "eager"}, dtypes=("float32",)),
        Mode(
            "compile",
            COMPILED,
            COMPILED,
            # The most rows that the plugin gives a model that is not in its own list.
            {"max_num_seqs": 32},
            {"SENDNN_INFERENCE_DYNAMO_BACKEND": "sendnn"},
            needs=(SENDNN,),
            dtypes=("float16",),
        ),
    ),
    default_mode="compile",
    baseline="eager",
    dtypes=("float16", "float32"),
    probes=(DYNAMO,),
    limits=Limits(
        block_size=64,
        prompt_padding=64,
        model_types=("llama", "granite", "granite_swa", "granitemoehybrid", "qwen3", "gpt_bigcode"),
        lacks={
            "prompt-logprobs": "sendnn-inference refuses prompt logprobs",
            "lora": "sendnn-inference has no LoRA",
            "ngram-speculation": NO_SPECULATION,
            "draft-model": NO_SPECULATION,
            "drafting-heads": NO_SPECULATION,
            "fp8-kv-cache": "sendnn-inference keeps an fp8 cache only for fp8 checkpoints",
            "preemption": "sendnn-inference admits a request only when all the blocks that it may need are free",
            "compile-cache": "torch_sendnn keeps the compiled programs, in a cache that vLLM does not count",
        },
    ),
    # Or the plugin replaces the suite's thread counts with its own.
    env={**RENDEZVOUS, "SENDNN_INFERENCE_UPDATE_THREAD_CONFIG": "0"},
    packages=("ibm-fms", "fms-model-optimizer", "torch-sendnn"),
    stand_in=lambda: "" if SENDNN.met() else "the host's processor in place of a Spyre card",
    setup_hint="In IBM's Spyre image, install sendnn-inference and its vLLM.",
)
