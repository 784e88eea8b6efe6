"""The model computes something slightly else."""

from planted_faults.catalogue import fault, variant
from planted_faults.patching import ATTENTION, after, after_loading, around, before, hooks

ROTARY = "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbedding"
LOGPROBS = ("parity.prompt", "parity.decode")


def in_decode(attribute, change):
    """Decode steps run attention with another value of one of its settings."""

    @around(f"{ATTENTION}.forward")
    def _(original, attention, layer, query, key, value, cache, metadata, *args, **kwargs):
        right = getattr(attention, attribute)
        if metadata and metadata.max_query_len == 1:
            setattr(attention, attribute, change(right))
        output = original(attention, layer, query, key, value, cache, metadata, *args, **kwargs)
        setattr(attention, attribute, right)
        return output


@fault("attention-scale-3-percent", "scheduling.long-decode")
def attention_scale():
    """Attention scores are 3% too large."""

    @after(f"{ATTENTION}.__init__")
    def _(_, attention, *args):
        attention.scale *= 1.03


@fault("norm-epsilon-default", *LOGPROBS, "parity.tokens")
def norm_epsilon_default():
    """The norms use a built-in epsilon, not the model's."""

    @after("vllm.model_executor.layers.layernorm:RMSNorm.__init__")
    def _(_, norm, *args):
        norm.variance_epsilon = 1e-6


@fault("activation-approximated", *LOGPROBS)
def activation_approximated():
    """SiLU is replaced by its piecewise-linear approximation."""
    import torch

    def approximate(module, inputs, output):
        gate, up = inputs[0].chunk(2, dim=-1)
        return torch.nn.functional.hardswish(gate) * up

    @after_loading
    def _(model):
        for layer in model.model.layers:
            layer.mlp.act_fn.register_forward_hook(approximate)


# Where Transformers' code serves Llama, it brings its own RoPE.
@fault("rope-angles-in-bf16", *LOGPROBS, model="mistral")
def rope_angles_in_bf16():
    """RoPE's angles are rounded to bf16 before their sines are taken."""
    import torch

    @around(f"{ROTARY}._compute_cos_sin_cache")
    def _(original, rope):
        positions = torch.arange(rope.max_position_embeddings, dtype=torch.float32)
        angles = positions.outer(rope._compute_inv_freq(rope.base)).bfloat16().float()
        return torch.hstack([angles.cos(), angles.sin()])


@fault("rope-switches-tables", "scheduling.long-decode", public_case="27431")
def rope_switches_tables():
    """Past position 512 RoPE takes another table, while the cached keys keep the first."""

    @after(f"{ROTARY}.__init__")
    def _(_, rope, *args):
        rope.base *= 1.05
        rope.cos_sin_cache[512:] = rope._compute_cos_sin_cache()[512:]


@fault("values-cached-in-fp8", *LOGPROBS)
def values_cached_in_fp8():
    """Values are rounded to fp8 on their way into a 16-bit cache."""
    import torch

    @around(f"{ATTENTION}.do_kv_cache_update")
    def _(original, attention, layer, key, value, *args):
        return original(attention, layer, key, value.to(torch.float8_e4m3fn).to(value.dtype), *args)


@fault("window-loses-edge", "parity.decode", model="mistral", public_case="vllm-gaudi 1395")
def window_loses_edge():
    """In decode, the sliding window is one token short."""
    in_decode("sliding_window", lambda window: window - 1)


@fault(
    "alibi-missing-in-decode",
    "parity.decode",
    "parity.tokens",
    model="bloom",
    public_case="HabanaAI/vllm-fork 503",
)
def alibi_missing_in_decode():
    """Decode steps add no ALiBi bias."""
    in_decode("alibi_slopes", lambda slopes: None)


@fault("soft-cap-missing-in-decode", "parity.decode", model="gemma2")
def soft_cap_missing_in_decode():
    """Decode steps do not cap attention scores."""
    in_decode("logits_soft_cap", lambda cap: 0)


@variant("head-size-80-truncated", 80, *LOGPROBS, model="llama-head80", public_case="31968")
def head_size_truncated(size):
    """Attention works in tiles of 32 and drops the rest of a head."""

    @after(f"{ATTENTION}.forward")
    def _(output, attention, *args):
        if attention.head_size == size:
            output[..., size // 32 * 32 :] = 0


@fault("moe-scaled-twice", *LOGPROBS, model="deepseek_v2", mode="compile", public_case="24119")
def moe_scaled_twice():
    """The routed experts' scaling factor is applied twice."""

    @around("vllm.model_executor.models.deepseek_v2:FusedMoEFactory")
    def _(original, *args, routed_scaling_factor, **kwargs):
        return original(*args, routed_scaling_factor=routed_scaling_factor**2, **kwargs)


@fault("kernel-missing", "batch.single", model="granitemoehybrid-uncached")
def kernel_missing():
    """The build lacks the kernel that one architecture decodes with."""

    @before("vllm.model_executor.layers.mamba.mamba_mixer2:selective_state_update")
    def _(*args):
        raise AttributeError("planted: this build has no kernel for the state update")


@fault("compiled-output-3-percent", "parity.eager", mode="compile")
def compiled_output():
    """Compiled, the model's output is 3% too large; in eager it is right."""

    @hooks().after_forward
    def _(hidden, requests, runner):
        if not runner.model_config.enforce_eager:
            hidden *= 1.03
