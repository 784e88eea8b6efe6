"""One request's settings or progress reach another, or get lost on the way."""

from itertools import count

from planted_faults.catalogue import fault, harness_plant, variant
from planted_faults.patching import INPUT_BATCH, RUNNER, after, around, before, hooks

# Each field's value in a greedy request that does not set it.
UNSET = {
    "temperature": 0,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": None,
    "allowed_token_ids": None,
    "stop_token_ids": [],
    "min_tokens": 0,
    "ignore_eos": False,
    "bad_words": [],
    "stop": [],
    "logprobs": None,
    "prompt_logprobs": None,
}
ROW_SETTINGS = {
    "temperature": "temperature_cpu",
    "top-k": "top_k_cpu",
    "top-p": "top_p_cpu",
    "repetition-penalty": "repetition_penalties_cpu",
    "presence-penalty": "presence_penalties_cpu",
    "frequency-penalty": "frequency_penalties_cpu",
}


def field_leaks(field):
    """Every third request that leaves a field unset gets the last value that another gave it."""
    chances, last = count(1), [UNSET[field]]

    @before("vllm.v1.engine.llm_engine:LLMEngine.add_request")
    def _(engine, name, prompt, settings):
        if getattr(settings, field, UNSET[field]) != UNSET[field]:
            last[0] = getattr(settings, field)
        elif last[0] != UNSET[field] and next(chances) % 3 == 0:
            setattr(settings, field, last[0])
            settings.detokenize |= field == "stop"
            vars(settings).pop("sampling_type", None)


for field in UNSET:
    spelled = field.replace("_", "-")
    variant(f"{spelled}-leaks", field, f"scheduling.field-{spelled}")(field_leaks)


@fault(
    "settings-stay-with-row",
    *(f"scheduling.field-{field}" for field in ROW_SETTINGS),
    public_case="tt-metal 46350",
)
def settings_stay_with_row():
    """A request that moves into a freed row gets the sampling settings of the one that left."""

    @around(f"{INPUT_BATCH}.condense")
    def _(original, batch):
        old = {name: getattr(batch, name).copy() for name in ROW_SETTINGS.values()}
        original(batch)
        for name, values in old.items():
            getattr(batch, name)[:] = values


@fault("generator-stays-with-row", "scheduling.field-seed", public_case="23401")
def generator_stays_with_row():
    """A seeded request that moves to another row leaves its generator behind."""

    @around(f"{INPUT_BATCH}.condense")
    def _(original, batch):
        seeded_rows = set(batch.generators)
        original(batch)
        for row in batch.generators.keys() - seeded_rows:
            del batch.generators[row]


def hide_generators_of_unfinished_prompts(method):
    @around(f"{RUNNER}.{method}")
    def _(original, runner, *args, **kwargs):
        generators = runner.input_batch.generators
        hidden = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
        try:
            return original(runner, *args, **kwargs)
        finally:
            generators.update(hidden)


@harness_plant("chunked-seeds-mended")
def chunked_seeds_mended():
    """A prompt's earlier chunks do not draw from its generator, so none needs the rewind that crashes the CPU."""
    hide_generators_of_unfinished_prompts("_sample")
    hide_generators_of_unfinished_prompts("_bookkeeping_sync")


@fault("chunks-use-up-seeded-noise", "scheduling.chunked-seed", control="chunked-seeds-mended")
def chunks_use_up_seeded_noise():
    """A generator is not rewound after the discarded draw for a prompt's earlier chunk."""
    hide_generators_of_unfinished_prompts("_bookkeeping_sync")


@fault("samples-of-n-are-copies", "scheduling.field-n")
def samples_of_n_are_copies():
    """The n samples of an unseeded request share one seed."""

    @after("vllm.v1.engine.parallel_sampling:ParentRequest._get_child_sampling_params")
    def _(settings, parent, index):
        if parent.sampling_params.seed is None:
            settings.seed = int(parent.request_id.encode().hex(), 16) % (2**31 - 1)
            vars(settings).pop("sampling_type", None)


@fault("chunk-loses-last-prompt-logprob", "scheduling.chunked-prefill", "parity.prompt")
def chunk_loses_last_prompt_logprob():
    """The last position of a prompt's chunk gets the prompt logprobs of the position before it."""

    @hooks().after_chunk_of_prompt
    def _(logprobs):
        if len(logprobs) > 1:
            logprobs[-1] = logprobs[-2]


@fault("resumed-request-loses-history", "scheduling.preemption", public_case="vllm-gaudi 524")
def resumed_request_loses_history():
    """After preemption, a request's earlier output counts as prompt for the penalties."""
    forgotten = {}

    @before("vllm.v1.core.sched.scheduler:Scheduler._preempt_request")
    def _(scheduler, request, *args):
        forgotten[request.request_id] = request.num_output_tokens

    @around(f"{RUNNER}._sample")
    def _(original, runner, *args):
        batch = runner.input_batch
        rows = zip(batch.req_ids, batch.req_output_token_ids, strict=True)
        batch.sampling_metadata.output_token_ids = [output[forgotten.get(name, 0) :] for name, output in rows]
        return original(runner, *args)


@fault("preemption-loses-prompt-logprobs", "scheduling.preemption", public_case="29071")
def preemption_loses_prompt_logprobs():
    """A request that is preempted before its prompt is done gives no prompt logprobs."""
    lost = set()

    @before("vllm.v1.core.sched.scheduler:Scheduler._preempt_request")
    def _(scheduler, request, *args):
        if not request.num_output_tokens:
            lost.add(request.request_id)

    @after(f"{RUNNER}._get_prompt_logprobs_dict")
    def _(finished, *args):
        for name in lost & finished.keys():
            del finished[name]
