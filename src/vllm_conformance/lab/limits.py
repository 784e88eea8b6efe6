"""What a backend's declaration, or the installed stack, rules out."""

from __future__ import annotations

import importlib.util
import linecache
import re
from collections.abc import Callable, Collection

from vllm_conformance.backends.declaration import Need
from vllm_conformance.core.errors import Refused, Unsupported
from vllm_conformance.core.facts import Stack
from vllm_conformance.lab.spec import EngineSpec
from vllm_conformance.models.checkpoint import Checkpoint

# vLLM's three ways of saying that it has no code for a model.
NO_SUCH_ARCHITECTURE = re.compile(
    r"Model architectures? \[?'?(\w+).{0,200}? (?:are not supported for now|was supported in vLLM until"
    r"|is not supported in-tree anymore)"
)
# It then tries Transformers' own code, which only some models can lend.
NO_FALLBACK = "does not dispatch through the Transformers attention interface"
# And its ways of saying that it has no kernel for a quantised format on this device.
NO_KERNEL = re.compile(
    r"\S+ quantization is currently not supported in \w+|Failed to find a kernel that can implement the [\w ]+"
    r"|(?:The quantization method \S+|Quantization scheme) is not supported for the current GPU"
    r"|No [\w ]+ MoE backend supports|GPTQ group activation ordering \S+ is no longer supported"
    r"|torch\.\w+ is not supported for quantization method \w+"
)
NO_FLOAT16 = re.compile(r"The model type '\w+' does not support float16")
# A model's code turns a setting down with one of these. Any other exception is an accident.
REFUSAL = re.compile(
    r"^(?:ValueError|NotImplementedError|AssertionError|ValidationError)\b.*(?:\n(?:\w+\n)?  .*)*", re.MULTILINE
)
PLAIN_REFUSAL = re.compile(r"\A(?:.*\n)?((?:Value|NotImplemented|Validation)Error\b.*(?:\n(?:\w+\n)?  .*)*)")
# A worker's or a server's refusal shows only in the log.
LOGGED_REFUSAL = re.compile(
    r"\b(?:ValueError|NotImplementedError|AssertionError|RuntimeError|Exception): .*|Value error, .*"
)
# A RuntimeError may only pass another process's accident on.
RAISED = re.compile(r"^((?:Value|Attribute|Type|NotImplemented)Error: .+)\nRaised at (.+):(\d+) in ", re.MULTILINE)
FAILED_VALIDATION = re.compile(r"^(AssertionError: .+)\nRaised at .+ in _?(?:validate|verify)_", re.MULTILINE)
# Of a feature, it must also say that the feature is not to be had. A shape that does not fit is no refusal.
NOT_TO_BE_HAD = re.compile(
    r"(?:not|n't|no longer)(?: \w+){0,2} (?:support|implemented|compatible)|unsupported|incompatible|cannot be used"
    r"|only(?: \w+){0,2} support|support\w* only|Input should be|requires Triton",
    re.IGNORECASE,
)


def _require_met(needs: Collection[Need], stack: Stack, whose: str) -> None:
    if unmet := [need.what for need in needs if need.what in stack.unmet_needs]:
        raise Unsupported(f"{whose} needs {unmet[0]}, which this stack does not have.")


def require_mode_offered(spec: EngineSpec, stack: Stack) -> None:
    _require_met(spec.mode.needs, stack, f"Mode {spec.mode.name}")


def require_capable(spec: EngineSpec, needs: Collection[str], traits: Callable[[], Collection[str]]) -> None:
    """`traits` is called only if it decides, as it may have to write the model."""
    backend = spec.backend
    for capability, reason in backend.limits.lacks.items():
        if capability in needs:
            raise Unsupported(f"Backend {backend.name} lacks {capability}: {reason}")
    for gap in backend.limits.gaps:
        in_question = gap.dtype in ("", spec.dtype) and gap.capability in ("", *needs)
        if in_question and (not gap.trait or gap.trait in traits()):
            raise Unsupported(f"Backend {backend.name} lacks {gap}")


def require_equipped(spec: EngineSpec, stack: Stack) -> None:
    for feature in spec.setup.features:
        if feature.module and not importlib.util.find_spec(feature.module):
            raise Unsupported(f"Feature {feature.name} needs the module {feature.module}, which is not installed.")
    # Ranks on the host share its cores, however few those are.
    on_host = spec.backend.device_type == "cpu" and stack.device_count > 1
    if max(1, stack.device_count) < spec.setup.devices and not (stack.count_error or on_host):
        need, present = (spec.setup.name, *spec.setup.all_needs)[-1], stack.device_count
        raise Unsupported(
            f"Backend {spec.backend.name} lacks {need}: "
            f"this machine has {'one device' if present < 2 else f'{present} devices'}"
        )


def require_options(names: Collection[str], stack: Stack) -> None:
    if absent := sorted(set(names) - stack.engine_arguments):
        raise Unsupported(f"The installed vLLM has no engine argument {', '.join(absent)}.")


def require_servable(spec: EngineSpec, checkpoint: Checkpoint, stack: Stack) -> None:
    backend, variant, head_size = spec.backend, spec.mode.variant, checkpoint.head_size
    for provision in backend.provisions_for(checkpoint.traits):
        _require_met(provision.needs, stack, f"A {provision.trait} model")
    if variant and (traits := checkpoint.traits.intersection(variant.not_for)):
        raise Unsupported(f"Backend {backend.name} declares that variant {variant.name} serves no {min(traits)} model.")
    if (types := backend.limits.model_types) and checkpoint.model_type not in types:
        raise Unsupported(f"Backend {backend.name} has no {checkpoint.model_type} model; it has {', '.join(types)}.")
    if spec.setup.served and not checkpoint.task.startswith("generation"):
        raise Unsupported(f"The suite asks a server only to generate, and the model's task is {checkpoint.task}.")
    if "encoder-decoder" in checkpoint.traits and "prompt-embeddings" in spec.setup.all_needs:
        raise Unsupported("vLLM takes no prompt of embeddings for an encoder-decoder model.")
    if reason := backend.limits.quantizations_lacked.get(checkpoint.quantization):
        raise Unsupported(f"Backend {backend.name} lacks {checkpoint.quantization} quantisation: {reason}")
    ranks = spec.given.engine.get("tensor_parallel_size", 1)
    if spec.model.recipe and checkpoint.heads % ranks:
        raise Unsupported(f"The tiny model's {checkpoint.heads} heads do not split over {ranks} ranks; ask for fewer.")
    sizes = backend.limits.head_sizes
    if head_size and sizes and head_size not in sizes:
        raise Unsupported(f"Backend {backend.name} declares head sizes {sizes}; the model has {head_size}.")


def missing_architecture(boot_failure: str) -> Unsupported | None:
    if NO_FALLBACK in boot_failure:
        return Unsupported("The installed vLLM cannot serve the model through Transformers' code for it.")
    found = NO_SUCH_ARCHITECTURE.search(boot_failure)
    return Unsupported(f"The installed vLLM has no architecture {found[1]}.") if found else None


def missing_kernel(failure: str) -> Unsupported | None:
    found = NO_KERNEL.search(failure)
    return Unsupported(f"The installed vLLM refuses the model's quantisation.\n{found[0]}") if found else None


def _raised_on_purpose(boot_failure: str) -> str | None:
    if found := FAILED_VALIDATION.search(boot_failure):
        return found[1]
    found = RAISED.search(boot_failure)
    return found[1] if found and linecache.getline(found[2], int(found[3])).lstrip().startswith("raise ") else None


def refusal_in(boot_failure: str, spec: EngineSpec) -> Unsupported | None:
    if "quantized" in spec.model.kinds and (refusal := missing_kernel(boot_failure)):
        return refusal
    if spec.dtype == "float16" and (found := NO_FLOAT16.search(boot_failure)):
        return Unsupported(f"The installed vLLM refuses the dtype.\n{found[0]}.")
    if spec.model.moves_settings and (found := REFUSAL.search(boot_failure)):
        return Unsupported(f"The installed vLLM refuses a setting of the model.\n{found[0]}")
    # Where the declaration expects the feature, only the exception that ended the boot counts, and no assertion.
    forms = (REFUSAL, LOGGED_REFUSAL) if spec.setup.may_be_refused else (PLAIN_REFUSAL,)
    refusals = (each for form in forms for each in form.findall(boot_failure) if NOT_TO_BE_HAD.search(each))
    deliberate = _raised_on_purpose(boot_failure) if spec.setup.combined else None
    may_be_lacked = spec.setup.may_be_refused or any(feature.needs for feature in spec.setup.features)
    if may_be_lacked and (words := next(refusals, deliberate)):
        return Refused(
            f"The installed vLLM refuses {' with '.join(each.name for each in spec.setup.features)}.\n{words}"
        )
    return missing_architecture(boot_failure)
