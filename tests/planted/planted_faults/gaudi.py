"""Faults in vllm-gaudi's own runner, for its rehearsal."""

from planted_faults.catalogue import harness_plant
from planted_faults.patching import around, before
from planted_faults.recompile import count_history

RUNNER = "vllm_gaudi.v1.worker.hpu_model_runner:HPUModelRunner"


@harness_plant("gaudi-penalties-recompile")
def penalties_recompile():
    """The penalties compile anew each time the history grows by 32 tokens."""
    import torch

    count = torch.compile(count_history, backend="hpu_backend", dynamic=False)

    @before(f"{RUNNER}._run_sampling")
    def _(runner, *args):
        if not runner.input_batch.no_penalties:
            longest = max(request.num_computed_tokens for request in runner.requests.values())
            count(torch.zeros(32 * (1 + longest // 32), device="hpu"))


@harness_plant("gaudi-dynamo-cache-too-small")
def dynamo_cache_too_small():
    """The plugin's allowance for Dynamo is one graph a function."""
    import torch

    @before(f"{RUNNER}.warmup_graphs")
    def _(*args):
        torch._dynamo.config.cache_size_limit = 1


@harness_plant("gaudi-swap-mended")
def swap_mended():
    """Two rows really swap their allowed tokens. The plugin's tuple assignment leaves both with the second's."""

    @around("vllm_gaudi.v1.worker.hpu_input_batch:InputBatch.swap_states")
    def _(original, batch, one, other):
        mask = batch.allowed_token_ids_mask_cpu_tensor
        first = None if mask is None else mask[one].clone()
        original(batch, one, other)
        if mask is not None:
            mask[other] = first


@harness_plant("gaudi-whole-model-mended")
def whole_model_mended():
    """The runner finds the model inside its wrapper. The plugin's own class test fails once the whole is compiled."""
    around(f"{RUNNER}.get_model")(lambda original, runner: runner.model.model)


@harness_plant("gaudi-window-mended")
def window_mended():
    """Any window gets its masks, and they are no wider over an earlier chunk than within this one."""
    import torch

    around("vllm_gaudi.v1.worker.hpu_model_runner:is_interleaved")(lambda original, config: True)

    @around("vllm_gaudi.v1.worker.hpu_model_runner:HPUAttentionMetadataProcessor._set_attn_bias_for_sliding_window")
    def _(original, processor, metadata, rows, length, window, *args):
        narrower = original(processor, metadata, rows, length, window - 1, *args).window_attn_bias[..., :-length]
        masked = original(processor, metadata, rows, length, window, *args)
        bias = torch.cat([narrower, masked.window_attn_bias[..., -length:]], dim=-1)
        return masked._replace(window_attn_bias=bias)
