"""The engine quietly serves in another way than it was asked to."""

from planted_faults.catalogue import fault, harness_plant
from planted_faults.patching import ENGINE_ARGS, RUNNER, after, after_loading, before


@fault("model-falls-back-to-eager", "mode.execution", mode="compile", public_case="15413")
def model_falls_back_to_eager():
    """Compilation is turned off for the model, without a word."""

    @before(f"{ENGINE_ARGS}.create_engine_config")
    def _(arguments, *args):
        arguments.enforce_eager = True


@fault("one-layer-falls-back-to-eager", "mode.execution", mode="regional", public_case="vllm-gaudi 973")
def one_layer_falls_back_to_eager():
    """The last layer runs uncompiled."""
    import torch

    @after_loading
    def _(model):
        layer = model.model.layers[-1]
        layer.forward = torch.compiler.disable(layer.forward)


@fault("largest-batches-run-eager", "mode.execution", mode="compile", public_case="vllm-ascend 16049")
def largest_batches_run_eager():
    """Steps with more than 64 rows bypass the compiled model."""
    from vllm.forward_context import get_forward_context

    @before(f"{RUNNER}._model_forward")
    def _(runner):
        get_forward_context().skip_compiled = runner.input_batch.num_reqs > 64


@fault("dtype-replaced", "mode.dtype")
def dtype_replaced():
    """The engine serves in fp32, whatever was asked for."""

    @before(f"{ENGINE_ARGS}.create_engine_config")
    def _(arguments, *args):
        arguments.dtype = "float32"


@fault("platform-replaced", "mode.backend")
def platform_replaced():
    """Another platform takes over in the worker."""
    from vllm.platforms import Platform, current_platform

    @after("vllm.v1.worker.cpu_worker:CPUWorker.compile_or_warm_up_model")
    def _(*args):
        current_platform.__class__ = type("OtherPlatform", (Platform,), dict(vars(type(current_platform))))


@fault("graph-breaks-in-each-layer", "mode.whole-graph", mode="regional")
def graph_breaks_in_each_layer():
    """The MLP calls something that Dynamo may not trace, and its output stays right."""
    import torch

    untraceable = torch.compiler.disable(lambda: None)

    @after_loading
    def _(model):
        for layer in model.model.layers:
            layer.mlp.register_forward_pre_hook(lambda *args: untraceable())


@harness_plant("rotary-falls-back-to-native")
def rotary_falls_back_to_native():
    @after_loading
    def _(model):
        for module in model.modules():
            if type(module).__name__ == "RotaryEmbedding":
                module._forward_method = module.forward_native


class PluginsExtension:
    def set_up(self):
        """The plugin's engine cannot serve without it."""


@harness_plant("plugin-extends-its-workers")
def plugin_extends_its_workers():
    @before(f"{ENGINE_ARGS}.create_engine_config")
    def _(arguments, *args):
        arguments.worker_extension_cls = arguments.worker_extension_cls or f"{__name__}.PluginsExtension"

    @before("vllm.v1.engine.llm_engine:LLMEngine.add_request")
    def _(engine, *args):
        engine.collective_rpc("set_up")


@harness_plant("host-waits-in-each-layer")
def host_waits_in_each_layer():
    @before("vllm.model_executor.models.llama:LlamaMLP.forward")
    def _(mlp, inputs):
        inputs.abs().max().item()
