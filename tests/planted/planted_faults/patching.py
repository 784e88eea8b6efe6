"""Wraps vLLM's functions, which are named as `module:attribute.path`."""

import functools
import importlib.util
import inspect
import pkgutil

ATTENTION = "vllm.v1.attention.backends.cpu_attn:CPUAttentionBackendImpl"
ATTENTION_BUILDER = "vllm.v1.attention.backends.cpu_attn:CPUAttentionMetadataBuilder"
ENGINE_ARGS = "vllm.engine.arg_utils:EngineArgs"
INPUT_BATCH = "vllm.v1.worker.gpu_input_batch:InputBatch"
RUNNER = "vllm.v1.worker.cpu_model_runner:CPUModelRunner"
SAMPLER = "vllm.v1.sample.sampler:Sampler"
_replaced = []


def hooks():
    """The ways into the installed vLLM's model runner. The constants above name the V1 runner's parts."""
    has_v1 = importlib.util.find_spec(RUNNER.partition(":")[0])
    return importlib.import_module(f"planted_faults.runner_v{1 if has_v1 else 2}")


def undo():
    while _replaced:
        setattr(*_replaced.pop())


def around(target):
    """Replace the target with the decorated function, which gets the original as its first argument."""
    module, _, path = target.partition(":")
    parent, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{parent}")
    original = getattr(owner, name)

    def install(replacement):
        @functools.wraps(original)
        def patched(*args, **kwargs):
            return replacement(original, *args, **kwargs)

        static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        _replaced.append((owner, name, inspect.getattr_static(owner, name)))
        setattr(owner, name, staticmethod(patched) if static else patched)
        return replacement

    return install


def before(target):
    """Call the decorated function first, with the target's positional arguments."""

    def install(act):
        @around(target)
        def _(original, *args, **kwargs):
            act(*args)
            return original(*args, **kwargs)

    return install


def after(target):
    """Call the decorated function last, with the target's result and then its positional arguments."""

    def install(act):
        @around(target)
        def _(original, *args, **kwargs):
            result = original(*args, **kwargs)
            act(result, *args)
            return result

    return install


def after_loading(act):
    """Call the decorated function with the loaded model."""
    after(f"{hooks().RUNNER}.load_model")(lambda _, runner, *args: act(runner.model))
