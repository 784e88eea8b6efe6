"""Adapters that are applied wrongly, or to the wrong request."""

from planted_faults.catalogue import fault
from planted_faults.patching import INPUT_BATCH, after, around, before

WORKER_MANAGER = "vllm.lora.worker_manager:LRUCacheWorkerLoRAManager"


@fault("lora-scaling-10-percent", "lora.single")
def lora_scaling():
    """An adapter's update is 10% too large."""

    @after("vllm.lora.peft_helper:PEFTHelper.__post_init__")
    def _(_, helper):
        helper.vllm_lora_scaling_factor *= 1.1


@fault("lora-rows-share-adapter", "lora.several")
def lora_rows_share_adapter():
    """In decode, the last row gets the adapter of the row before it."""

    @around(f"{INPUT_BATCH}.make_lora_inputs")
    def _(original, batch, *args):
        by_request, by_token, adapters = original(batch, *args)
        if len(by_token) == batch.num_reqs > 1 and all(by_token[-2:]):
            by_token = (*by_token[:-1], by_token[-2])
        return by_request, by_token, adapters


@fault("lora-slot-partly-overwritten", "lora.evicted")
def lora_slot_partly_overwritten():
    """An adapter that takes over a slot keeps the old one's weights in the last projection."""
    filled = set()

    @around("vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA.set_lora")
    def _(original, layer, slot, a, b):
        if slot in filled and layer.base_layer.prefix.endswith("2.mlp.down_proj"):
            return
        original(layer, slot, a, b)
        if b.any() and layer.base_layer.prefix.endswith("2.mlp.down_proj"):
            filled.add(slot)


@fault("lora-removal-ignored", "lora.reloaded")
def lora_removal_ignored():
    """A removed adapter stays loaded under its id."""
    around(f"{WORKER_MANAGER}.remove_adapter")(lambda original, manager, adapter_id: True)


@fault("lora-replacement-ignored", "lora.replaced-cold")
def lora_replacement_ignored():
    """A request to reload an adapter in place is ignored."""

    @before(f"{WORKER_MANAGER}.add_adapter")
    def _(manager, request):
        request.load_inplace = False


@fault("lora-files-cached-by-name", "lora.alike")
def lora_files_cached_by_name():
    """An adapter is read from the folder that its name first had."""
    folders = {}

    @before(f"{WORKER_MANAGER}._load_adapter")
    def _(manager, request):
        request.lora_path = folders.setdefault(request.lora_name, request.lora_path)


@fault("block-hash-ignores-adapter", "lora.prefix-cache")
def block_hash_ignores_adapter():
    """The prefix cache does not tell adapters apart."""
    around("vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys")(lambda original, request: [])


@fault("multi-lora-fails-profile-run", "lora.several", public_case="HabanaAI/vllm-fork 588")
def multi_lora_fails_profile_run():
    """With more than one adapter slot, the boot's trial run raises."""

    @before("vllm.v1.worker.cpu_worker:CPUWorker.determine_available_memory")
    def _(worker):
        if worker.lora_config and worker.lora_config.max_loras > 1:
            raise RuntimeError("planted: the trial batch has fewer rows than adapters")


@fault("head-adapter-dropped", "lora.head")
def head_adapter_dropped():
    """An adapter's change to the output layer is never added."""
    around("vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU.add_lora_logits")(
        lambda original, punica, logits, *args, **kwargs: logits
    )
