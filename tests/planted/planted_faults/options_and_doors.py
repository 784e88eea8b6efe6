"""Faults that need a compiler option, a production size, a failing store, or a route that gives no completion."""

from planted_faults.catalogue import fault, harness_plant
from planted_faults.endurance import ADD_REQUEST, LOGITS
from planted_faults.patching import ENGINE_ARGS, RUNNER, after, around, before

NORM = "vllm.model_executor.layers.layernorm:RMSNorm.__init__"
REAL_SIZES = "qwen3_moe-real-sizes"


@fault("level-is-ignored", "mode.options-0", "mode.options-1", "mode.options-3", mode="compile")
def level_is_ignored():
    """The platform sets its own optimisation level over the user's."""
    before(f"{ENGINE_ARGS}.create_engine_config")(lambda given, *args: setattr(given, "optimization_level", 2))


@fault("custom-norm-is-wrong-in-a-graph", "mode.options-2", "mode.options-3", mode="compile")
def custom_norm_is_wrong_in_a_graph():
    """A custom op loses an argument when the model is compiled around it."""
    from vllm.config import get_current_vllm_config

    @after(NORM)
    def _(result, norm, *args):
        if get_current_vllm_config().compilation_config.mode and norm.enabled():
            norm.variance_epsilon = 0.5


@harness_plant("warmup-without-gradients")
def warmup_without_gradients():
    """As on a GPU, the encoder is first run in inference mode."""
    import torch

    around(f"{RUNNER}.warming_up_model")(lambda original, runner: torch.inference_mode()(original)(runner))


@fault(
    "compiled-encoder-is-wrong",
    "mode.compiled-encoder",
    model="qwen2_5_vl",
    mode="compile",
    control="warmup-without-gradients",
)
def compiled_encoder_is_wrong():
    """The tower's last norm loses its epsilon when the tower is compiled."""
    warmup_without_gradients()

    @after("vllm.model_executor.models.qwen2_5_vl:Qwen2_5_VisionTransformer.__init__")
    def _(result, tower, *args):
        if not tower.merger.do_not_compile:
            tower.merger.ln_q.variance_epsilon = 50.0


@fault("grid-ends-at-1024-rows", "context.real-sizes", model=REAL_SIZES)
def grid_ends_at_1024_rows():
    """A kernel's grid has 1,024 rows at most, and the later ones get the first row's result."""
    after(LOGITS)(lambda logits, *args: logits[1024:].copy_(logits[0].clone()))


@fault("token-ids-in-17-bits", "context.real-sizes", model=REAL_SIZES)
def token_ids_in_17_bits():
    """The embedding's lookup loses the high bit of a token's id."""

    @around("vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding.forward")
    def _(original, embedding, tokens):
        return original(embedding, tokens % 2**17)


@fault("salt-is-dropped", "scheduling.prefix-keys")
def salt_is_dropped():
    """A request's salt is no part of its blocks' keys."""
    before(ADD_REQUEST)(lambda engine, name, prompt, *args: prompt.pop("cache_salt", None))


@fault("chat-does-not-open-the-answer", "scheduling.chat", mode="compile")
def chat_does_not_open_the_answer():
    """LLM.chat leaves out the template's last tokens."""
    around("vllm:LLM.chat")(lambda original, *args, **kwargs: original(*args, **kwargs, add_generation_prompt=False))


@fault("load-errors-are-not-passed-on", "transfer.failing-store")
def load_errors_are_not_passed_on():
    """The runner does not tell the scheduler which blocks failed to load."""
    around("vllm.v1.core.sched.scheduler:Scheduler._handle_invalid_blocks")(lambda *args: set())


@fault("server-always-normalises", "pooling.server", model="roberta-cls")
def server_always_normalises():
    """The server loses a request's wish for a raw vector."""
    before("vllm.pooling_params:PoolingParams.verify")(
        lambda settings, *args: setattr(settings, "use_activation", True)
    )


@fault("sound-file-is-cut-short", "multimodal.server-audio", model="whisper")
def sound_file_is_cut_short():
    """Samples of 32 bits are counted as two each, so half of a file is read."""
    around("soundfile:SoundFile.read")(lambda original, *args, **kwargs: original(*args, **kwargs)[:8000])


@fault("tool-arguments-are-escaped-twice", "server.tool-call", mode="compile")
def tool_arguments_are_escaped_twice():
    """A whole answer gives a tool's arguments as a JSON string."""
    import json

    @after("vllm.tool_parsers.hermes_tool_parser:Hermes2ProToolParser.extract_tool_calls")
    def _(found, *args):
        for call in found.tool_calls:
            call.function.arguments = json.dumps(call.function.arguments)


@fault("batch-scales-the-logits", "parity.itself", model="OrionForCausalLM")
def batch_scales_the_logits():
    """In a step of a few rows, the logits are a third too large."""
    after(LOGITS)(lambda logits, *args: logits.mul_(4 / 3) if 1 < len(logits) < 16 else None)


@fault("no-cached-tokens-is-no-count", "server.cached-tokens-chat", "server.cached-tokens-completions", mode="compile")
def no_cached_tokens_is_no_count():
    """A count of 0 cached tokens is taken for none."""

    @after("vllm.outputs:RequestOutput.__init__")
    def _(result, output, *args):
        output.num_cached_tokens = output.num_cached_tokens or None


@fault("drafts-overrun-the-limit", "speculation.limit-ngram", "speculation.limit-draft")
def drafts_overrun_the_limit():
    """A row of the block table has no room for the drafts of a request that is about to reach the limit."""

    @before(f"{RUNNER}._prepare_inputs")
    def _(runner, *args):
        if runner.speculative_config and max(runner.input_batch.num_tokens_no_spec) + 3 > runner.max_model_len:
            raise IndexError("planted: the block table's row is too short")
