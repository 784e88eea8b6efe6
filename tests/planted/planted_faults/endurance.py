"""Faults that show only after long service, at the edge of a limit, or through one way in."""

from itertools import count

from planted_faults.catalogue import fault
from planted_faults.patching import ATTENTION_BUILDER, after, around, before

ADD_REQUEST = "vllm.v1.engine.llm_engine:LLMEngine.add_request"
LOGITS = "vllm.model_executor.layers.logits_processor:LogitsProcessor.forward"


@fault("finished-requests-are-kept", "endurance.holdings", mode="compile")
def finished_requests_are_kept():
    """Something is noted of each request, and never taken away."""
    noted = {}
    before(ADD_REQUEST)(lambda engine, name, *args: noted.update({name: [len(noted)]}))


@fault("request-counter-wraps", "endurance.answers", mode="compile")
def request_counter_wraps():
    """Past the 2,048th request, the logits are a fifth too large."""
    served = []
    before(ADD_REQUEST)(lambda *args: served.append(None))
    after(LOGITS)(lambda logits, *args: logits.mul_(1.2) if len(served) > 2048 else None)


@fault("graphs-are-evicted", "endurance.recompile", mode="compile")
def graphs_are_evicted():
    """A helper's graph is dropped after each thousand requests, and compiles again."""
    import torch

    from vllm_conformance.probes.dynamo import fresh_function

    requests = count(1)
    before(ADD_REQUEST)(
        lambda *args: next(requests) % 1000 or torch.compile(fresh_function(), backend="eager")(torch.ones(2))
    )


@fault("second-engine-inherits-a-scale", "endurance.second-engine", mode="compile")
def second_engine_inherits_a_scale():
    """Each boot in a process scales the logits once more."""
    boots = []
    before("vllm.v1.engine.llm_engine:LLMEngine.__init__")(lambda *args: boots.append(None))
    after(LOGITS)(lambda logits, *args: logits.mul_(1.2 ** (len(boots) - 1)))


@fault("length-limit-one-short", "scheduling.limit-length")
def length_limit_one_short():
    """An output ends one token before the engine's limit."""

    @around("vllm.v1.core.sched.scheduler:check_stop")
    def _(original, request, limit, *args):
        return original(request, limit - 1, *args)


@fault("last-token-refused", "scheduling.limit-vocabulary")
def last_token_refused():
    """The check of a prompt's ids is off by one."""

    @before(ADD_REQUEST)
    def _(engine, name, prompt, settings):
        if (
            getattr(settings, "logprobs", None)
            and prompt.get("prompt_token_ids", [0])[-1] == engine.model_config.get_vocab_size() - 1
        ):
            raise ValueError("planted: the token is out of the vocabulary")


@fault("tiny-top-p-is-no-limit", "scheduling.limit-settings")
def tiny_top_p_is_no_limit():
    """A top_p that rounds to 0 in 16 bits is taken for unset."""

    @before(ADD_REQUEST)
    def _(engine, name, prompt, settings):
        if getattr(settings, "top_p", 1) < 1e-4:
            settings.top_p = 1.0


@fault(
    "constraint-gives-way",
    "scheduling.conflict-short-constraint",
    "scheduling.conflict-masked-constraint",
    mode="compile",
)
def constraint_gives_way():
    """A constraint that another field contradicts is dropped without a word."""

    @before(ADD_REQUEST)
    def _(engine, name, prompt, settings):
        if getattr(settings, "min_tokens", 0) or getattr(settings, "allowed_token_ids", None):
            settings.structured_outputs = None


@fault("preempted-prompt-loses-its-start", "pooling.preempted", model="qwen3-embedding")
def preempted_prompt_loses_its_start():
    """A prompt that is sent back to wait comes again without its first tokens."""

    @after("vllm.v1.core.sched.scheduler:Scheduler._preempt_request")
    def _(result, scheduler, request, *args):
        request.num_computed_tokens = 128


@fault("chat-adds-a-second-start", "multimodal.chat", model="llava", public_case="55197")
def chat_adds_a_second_start():
    """LLM.chat adds the tokenizer's special tokens to those of the template."""

    @around("vllm:LLM.chat")
    def _(original, *args, **kwargs):
        return original(*args, **kwargs, tokenization_kwargs={"add_special_tokens": True})


@fault("decoded-images-are-cached", "multimodal.server-backgrounds", model="llava", mode="compile", public_case="49975")
def decoded_images_are_cached():
    """An image is decoded once for all requests that bring the same bytes."""
    decoded = {}

    @around("vllm.multimodal.media.image:ImageMediaIO.load_bytes")
    def _(original, reader, data, *args, **kwargs):
        return decoded.setdefault(bytes(data), original(reader, data, *args, **kwargs))


@fault(
    "window-of-the-whole-group",
    "context.unlike-layers-one-cache",
    model="gemma3_text",
    mode="compile",
    public_case="51756",
)
def window_of_the_whole_group():
    """Attention's work is split as if each layer of a cache group had the first one's window."""
    around(f"{ATTENTION_BUILDER}._group_sliding_window")(lambda original, builder: 320)
