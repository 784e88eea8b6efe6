"""Where faults enter the V1 model runner. runner_v2.py has the same names."""

from dataclasses import replace

from planted_faults.patching import INPUT_BATCH, RUNNER, SAMPLER, after, around, before

TRUNCATE = "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p"
GATHER_LOGPROBS = f"{SAMPLER}.gather_logprobs"
COPY_STATES = "vllm.v1.worker.mamba_utils:do_mamba_copy_block"


def after_forward(act):
    """`act(hidden, requests, runner)` may change the step's hidden states."""
    after(f"{RUNNER}._model_forward")(lambda hidden, runner: act(hidden, runner.input_batch.num_reqs, runner))


def before_sampling(act):
    before(f"{RUNNER}._sample")(lambda runner, logits, *args: act(len(logits)))


def around_penalties(replacement):
    """`replacement(original, logits, metadata, outputs)` runs only in steps that have a penalty."""

    @around(f"{SAMPLER}.apply_penalties")
    def _(original, logits, metadata, outputs):
        return logits if metadata.no_penalties else replacement(original, logits, metadata, outputs)


def around_temperature(replacement):
    """`replacement(original, logits)` changes the logits in place."""

    @around(f"{SAMPLER}.apply_temperature")
    def _(original, logits, *args):
        replacement(lambda given: original(given, *args), logits)
        return logits


def cut_by_min_p_first():
    @around(f"{SAMPLER}.sample")
    def _(original, sampler, logits, metadata):
        processors = metadata.logitsprocs
        early, processors.argmax_invariant = processors.argmax_invariant, []
        for processor in early:
            logits = processor.apply(logits)
        sampled = original(sampler, logits, metadata)
        processors.argmax_invariant = early
        return sampled


def greedy_when(condition):
    @around(f"{SAMPLER}.sample")
    def _(original, sampler, logits, metadata):
        greedy = replace(metadata, all_greedy=True, all_random=False)
        return original(sampler, logits, greedy if condition(len(logits)) else metadata)


def draw_with(change):
    """`change(seeded, rows)` gets the noise of each row that has a seed, and gives the noise to draw with."""

    @around("vllm.v1.sample.ops.topk_topp_sampler:TopKTopPSampler.forward_cpu")
    def _(original, sampler, logits, generators, k, p):
        return original(sampler, logits, change(generators, len(logits)), k, p)


def noise_from(seed):
    import torch

    return torch.Generator().manual_seed(seed)


def restarted(noise):
    return noise.manual_seed(noise.initial_seed())


def lose_first_block_of_last_row():
    @around(f"{INPUT_BATCH}.condense")
    def _(original, batch):
        moves = batch.num_reqs == 1 and 0 not in batch.req_id_to_index.values()
        original(batch)
        if moves:
            batch.block_table[0].block_table.np[0, 0] = 0


def after_chunk_of_prompt(act):
    """`act` gets the logprobs so far of each prompt that is not finished."""

    @after(f"{RUNNER}._get_prompt_logprobs_dict")
    def _(_, runner, hidden, scheduled):
        for name, tokens in scheduled.items():
            request = runner.requests[name]
            if so_far := request.in_progress_prompt_logprobs_cpu:
                act(so_far.logprobs[: request.num_computed_tokens + tokens])
