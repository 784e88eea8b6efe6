"""Model code that tests the class of a layer, which wrapping changes."""

import pkgutil

from planted_faults.catalogue import fault
from planted_faults.patching import around

DETAILS = {"mode": "regional", "public_case": "15112"}


def serve_with(class_name):
    model_class = pkgutil.resolve_name(f"planted_faults.class_testing_llama:{class_name}")

    @around("vllm.model_executor.models.llama:LlamaForCausalLM._init_model")
    def _(original, model, **kwargs):
        return model_class(**kwargs)


@fault("class-test-skips-layers", "dispatch.layers", "dispatch.source", **DETAILS)
def class_test_skips_layers():
    """A class test in forward silently skips each wrapped layer."""
    serve_with("SkippingLlama")


@fault("class-test-raises", "dispatch.layers", **DETAILS)
def class_test_raises():
    """A class test in forward raises on a wrapped layer."""
    serve_with("RaisingLlama")
