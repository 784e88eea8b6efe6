"""A cache or weights that do not come back as they left."""

from planted_faults.catalogue import fault, harness_plant
from planted_faults.patching import RUNNER, after, around

CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.example_connector:ExampleConnector"
WORKER = "vllm.v1.worker.cpu_worker:CPUWorker"
CORE = "vllm.v1.engine.core:EngineCore"


@fault("last-layer-never-loaded", "transfer.saved", "transfer.handed-over")
def last_layer_never_loaded():
    """A connector reports its blocks as loaded before the last layer's have come."""

    @around(f"{CONNECTOR}.start_load_kv")
    def _(original, connector, context, **kwargs):
        every = context.no_compile_layers
        context.no_compile_layers = dict(list(every.items())[:-1])
        original(connector, context, **kwargs)
        context.no_compile_layers = every


@fault("load-skipped-beside-decodes", "transfer.busy")
def load_skipped_beside_decodes():
    """In a step that many requests decode in, nothing is loaded."""

    @around(f"{CONNECTOR}.start_load_kv")
    def _(original, connector, context, **kwargs):
        steps = list((context.attn_metadata or {}).values())
        if not steps or len(steps[0].seq_lens) < 8:
            original(connector, context, **kwargs)


@fault("connector-never-matches", "transfer.saved")
def connector_never_matches():
    """A connector saves every block and finds none."""
    around(f"{CONNECTOR}._found_match_for_request")(lambda *args: False)


@fault("reset-keeps-prefixes", "transfer.reset")
def reset_keeps_prefixes():
    """A reset of the prefix cache reports success and forgets nothing."""
    around("vllm.v1.core.block_pool:BlockPool.reset_prefix_cache")(lambda *args: True)


@fault("reload-skips-the-last-layer", "transfer.reloaded")
def reload_skips_the_last_layer():
    """After weights are reloaded, one projection still has its old packed copy."""

    @around(f"{RUNNER}.reload_weights")
    def _(original, runner, *args, **kwargs):
        import copy

        mlp = runner.model.model.layers[-1].mlp
        old = copy.copy(mlp.down_proj)
        old._parameters = {name: each if each is None else each.clone() for name, each in old._parameters.items()}
        original(runner, *args, **kwargs)
        mlp.down_proj = old


@harness_plant("sleep-emulated")
def sleep_emulated():
    """As a device does, the worker loses its cache in its sleep."""
    for test in ("is_sleep_mode_available", "is_cumem_allocator_available"):
        around(f"vllm.platforms.cpu:CpuPlatform.{test}")(lambda *args: True)

    @after(f"{WORKER}.sleep")
    def _(_, worker, *args):
        for cache in worker.model_runner.kv_caches:
            cache.zero_()


@fault("sleep-keeps-prefixes", "transfer.sleep-1", "transfer.sleep-2", control="sleep-emulated")
def sleep_keeps_prefixes():
    """The scheduler still knows the prefixes whose blocks were lost in sleep."""
    sleep_emulated()
    around(f"{CORE}._reset_caches")(lambda *args, **kwargs: None)
