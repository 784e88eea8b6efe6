"""Where faults enter the CPU's standalone V2 model runner. runner_v1.py says what each name is for."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from planted_faults.patching import after, around, before

PACKAGE = "vllm.v1.worker.cpu"
RUNNER = f"{PACKAGE}.standalone_model_runner:StandaloneCPUModelRunner"
SAMPLER = f"{PACKAGE}.sampler:CPUSampler"
STATES = f"{PACKAGE}.sampler:CPUSamplingStates"
DRAW = f"{PACKAGE}.sampler:gumbel_sample"
TRUNCATE = f"{PACKAGE}.sampler:apply_top_k_top_p"
GATHER_LOGPROBS = f"{PACKAGE}.sampler:compute_topk_scores"
COPY_STATES = f"{PACKAGE}.model_states.mamba_hybrid:MambaHybridModelState.preprocess_state"


@dataclass
class Penalties:
    """A step's rows, under the names that the V1 runner's metadata has."""

    prompt_token_ids: torch.Tensor
    repetition_penalties: torch.Tensor
    presence_penalties: torch.Tensor
    frequency_penalties: torch.Tensor
    max_num_logprobs: int | None


def after_forward(act):
    before(f"{RUNNER}.sample")(lambda runner, hidden, batch, *args: act(hidden, batch.num_reqs, runner))


def before_sampling(act):
    before(f"{RUNNER}.sample")(lambda runner, hidden, batch, *args: act(batch.num_reqs))


def _sampler_at_work():
    seen = SimpleNamespace()
    before(f"{SAMPLER}.sample")(lambda sampler, *args: setattr(seen, "states", sampler.sampling_states))
    return seen


def around_penalties(replacement):
    sampler = _sampler_at_work()

    @around(f"{PACKAGE}.logits_processors:CPUPenalties.apply")
    def _(original, own, logits, step):
        def penalise(logits, metadata, outputs):
            given, (rows, width) = copy.copy(own), metadata.prompt_token_ids.shape
            given.repetition_penalty = metadata.repetition_penalties
            given.presence_penalty = metadata.presence_penalties
            given.frequency_penalty = metadata.frequency_penalties
            given.req_states = SimpleNamespace(all_token_ids=metadata.prompt_token_ids, prompt_len_np=[width] * rows)
            given._output_tokens = lambda slot, row, step: torch.tensor(outputs[row], dtype=torch.long)
            return original(given, logits, SimpleNamespace(expanded_idx_mapping=torch.arange(rows)))

        slots, held = step.expanded_idx_mapping.tolist(), own.req_states
        settings = own.repetition_penalty[slots], own.presence_penalty[slots], own.frequency_penalty[slots]
        if not any(each.any() for each in (settings[0] - 1, *settings[1:])):
            return logits
        prompts = [held.all_token_ids[slot, : held.prompt_len_np[slot]].long() for slot in slots]
        padded = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_value=logits.shape[1])
        outputs = [own._output_tokens(slot, row, step).tolist() for row, slot in enumerate(slots)]
        most = sampler.states.max_num_logprobs(slots)
        return replacement(penalise, logits, Penalties(padded, *settings, None if most < 0 else most), outputs)


def around_temperature(replacement):
    @around(f"{STATES}.apply_temperature")
    def _(original, states, logits, *args):
        replacement(lambda given: original(states, given, *args), logits)


def cut_by_min_p_first():
    from vllm.v1.worker.cpu.sampler import CPUSamplingStates

    before(f"{STATES}.apply_temperature")(CPUSamplingStates.apply_min_p)
    around(f"{STATES}.apply_min_p")(lambda *args: None)


def greedy_when(condition):
    @around(DRAW)
    def _(original, logits, *args, **kwargs):
        return logits.argmax(dim=1) if condition(len(logits)) else original(logits, *args, **kwargs)


def draw_with(change):
    """Here a row's noise is a seed and a position."""
    sampler = _sampler_at_work()

    @around(DRAW)
    def _(original, logits, slots, temperatures, seeds, positions, **kwargs):
        has_seed = sampler.states.seeds_set
        seeded = {row: (int(seeds[slot]), int(positions[row])) for row, slot in enumerate(slots) if has_seed[slot]}
        seeds, positions = torch.randint_like(seeds, 2**62), positions.clone()
        for row, noise in change(seeded, len(logits)).items():
            seeds[slots[row]], positions[row] = noise
        return original(logits, slots, temperatures, seeds, positions, **kwargs)


def noise_from(seed):
    return seed, 0


def restarted(noise):
    return noise_from(noise[0])


def lose_first_block_of_last_row():
    earlier = []

    @before(f"{PACKAGE}.block_table:CPUBlockTables.gather_block_tables")
    def _(tables, slots, *args):
        if len(slots) == 1 and int(slots) in earlier[1:]:
            tables.block_tables[0][int(slots), 0] = 0
        earlier[:] = slots.tolist()


def after_chunk_of_prompt(act):
    @after(f"{PACKAGE}.logprob:CPUPromptLogprobsWorker.compute_prompt_logprobs")
    def _(_, worker, *args):
        for chunks in filter(None, worker.in_progress_prompt_logprobs.values()):
            act(chunks[-1].logprobs)
