"""Ranks that disagree, or combine their parts wrongly."""

from planted_faults.catalogue import fault
from planted_faults.patching import RUNNER, after, after_loading, around


@fault("shared-expert-reduced-twice", "parallel.parity", model="granitemoehybrid-uncached", public_case="49122")
def shared_expert_reduced_twice():
    """The shared expert's output is summed over the ranks twice."""
    from vllm.distributed import tensor_model_parallel_all_reduce

    @around("vllm.model_executor.models.granitemoeshared:GraniteMoeSharedMLP.forward")
    def _(original, expert, hidden):
        return tensor_model_parallel_all_reduce(original(expert, hidden))


@fault("ranks-draw-apart", "parallel.sampling", model="llama-uneven")
def ranks_draw_apart():
    """The second rank samples with randomness of its own, and goes on from its own tokens."""
    import torch
    from vllm.distributed import get_tensor_model_parallel_rank

    @around(f"{RUNNER}._sample")
    def _(original, *args):
        torch.rand(get_tensor_model_parallel_rank())
        return original(*args)


@fault("second-rank-ignores-eager", "parallel.mode", model="llama-uneven")
def second_rank_ignores_eager():
    """The second rank compiles its layers, although eager was asked for."""
    from vllm.distributed import get_tensor_model_parallel_rank

    @after_loading
    def _(model):
        if get_tensor_model_parallel_rank():
            for layer in model.model.layers:
                layer.compile(backend="eager", dynamic=True)


@fault("ranks-seeded-apart", "parallel.sampling", model="llama-uneven")
def ranks_seeded_apart():
    """Each rank adds its number to the seed at boot."""
    from vllm.distributed import get_tensor_model_parallel_rank

    @around("vllm.v1.worker.cpu_worker:set_random_seed")
    def _(original, seed, *args):
        return original(seed + get_tensor_model_parallel_rank(), *args)


@fault("ranks-compile-per-batch", "parallel.recompile", mode="compile")
def ranks_compile_per_batch():
    """Gathering the ranks' logits compiles for each number of rows."""
    import torch

    same = torch.compile(lambda logits: logits + 0, dynamic=False, backend="eager")
    around("vllm.model_executor.layers.logits_processor:LogitsProcessor._gather_logits")(
        lambda original, *args: same(original(*args))
    )


@fault("lone-kv-head-not-shared", "parallel.layout-tp2", model="llama-uneven")
def lone_kv_head_not_shared():
    """With fewer KV heads than ranks, the second rank's copy of the values is never loaded."""
    from vllm.distributed import get_tensor_model_parallel_rank

    @after_loading
    def _(model):
        attention = model.model.layers[0].self_attn
        if get_tensor_model_parallel_rank() and attention.total_num_kv_heads == 1:
            attention.qkv_proj.register_forward_hook(lambda _, inputs, output: _without_values(attention, output))


def _without_values(attention, output):
    output[0][:, -attention.kv_size :] = 0


@fault("stage-drops-residual", "parallel.layout-pp2", model="llama-uneven", mode="compile")
def stage_drops_residual():
    """The first stage sends its hidden states twice, and its residual never."""

    @after(f"{RUNNER}._model_forward")
    def _(output, runner):
        if hasattr(output, "tensors"):
            output.tensors["residual"] = output.tensors["hidden_states"].clone()


@fault("second-replica-scales-logits", "parallel.replicas-dp2", model="llama-uneven")
def second_replica_scales_logits():
    """The second replica's logits are 10% too large."""

    @after(f"{RUNNER}.load_model")
    def _(_, runner, *args):
        runner.model.logits_processor.scale *= 1 + 0.1 * runner.parallel_config.data_parallel_index
