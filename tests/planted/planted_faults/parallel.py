"""Ranks that disagree, or combine their parts wrongly."""

from planted_faults.catalogue import fault
from planted_faults.patching import RUNNER, after_loading, around


@fault("shared-expert-reduced-twice", "parallel.parity", model="granitemoehybrid-uncached", public_case="49122")
def shared_expert_reduced_twice():
    """The shared expert's output is summed over the ranks twice."""
    from vllm.distributed import tensor_model_parallel_all_reduce

    @around("vllm.model_executor.models.granitemoeshared:GraniteMoeSharedMLP.forward")
    def _(original, expert, hidden):
        return tensor_model_parallel_all_reduce(original(expert, hidden))


@fault("ranks-draw-apart", "parallel.sampling")
def ranks_draw_apart():
    """The second rank samples with randomness of its own, and goes on from its own tokens."""
    import torch
    from vllm.distributed import get_tensor_model_parallel_rank

    @around(f"{RUNNER}._sample")
    def _(original, *args):
        torch.rand(get_tensor_model_parallel_rank())
        return original(*args)


@fault("second-rank-ignores-eager", "parallel.mode")
def second_rank_ignores_eager():
    """The second rank compiles its layers, although eager was asked for."""
    from vllm.distributed import get_tensor_model_parallel_rank

    @after_loading
    def _(model):
        if get_tensor_model_parallel_rank():
            for layer in model.model.layers:
                layer.compile(backend="eager", dynamic=True)
