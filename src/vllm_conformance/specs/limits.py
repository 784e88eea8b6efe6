"""What a backend's declaration, or the installed stack, rules out."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Collection

from vllm_conformance.backends.declaration import Need
from vllm_conformance.core.facts import Stack
from vllm_conformance.core.unsupported import Reason, ruled_out
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.specs.spec import EngineSpec


def _require_met(needs: Collection[Need], stack: Stack, whose: str) -> None:
    if unmet := [need.what for need in needs if need.what in stack.unmet_needs]:
        raise ruled_out(Reason.INSTALLATION, f"{unmet[0]} for {whose}")


def require_mode_offered(spec: EngineSpec, stack: Stack) -> None:
    _require_met(spec.mode.needs, stack, f"mode {spec.mode.name}")


def require_capable(spec: EngineSpec, needs: Collection[str], traits: Callable[[], Collection[str]]) -> None:
    """`traits` is called only if it decides, as it may have to write the model."""
    backend = spec.backend
    for capability, reason in backend.limits.lacks.items():
        if capability in needs:
            raise ruled_out(Reason.DECLARED, f"{capability}: {reason}")
    for gap in backend.limits.gaps:
        in_question = gap.dtype in ("", spec.dtype) and gap.capability in ("", *needs)
        if in_question and (not gap.trait or gap.trait in traits()):
            raise ruled_out(Reason.DECLARED, str(gap))


def require_equipped(spec: EngineSpec, stack: Stack) -> None:
    for feature in spec.setup.features:
        if feature.module and not importlib.util.find_spec(feature.module):
            raise ruled_out(Reason.INSTALLATION, f"the module {feature.module} for {feature.name}")
    # Ranks on the host share its cores, however few those are.
    on_host = spec.backend.device_type == "cpu" and stack.device_count > 1
    if max(1, stack.device_count) < spec.setup.devices and not (stack.count_error or on_host):
        need = (spec.setup.name, *spec.setup.all_needs)[-1]
        raise ruled_out(Reason.MACHINE, f"{spec.setup.devices} devices for {need}")


def require_options(names: Collection[str], stack: Stack) -> None:
    if absent := sorted(set(names) - stack.engine_arguments):
        raise ruled_out(Reason.RELEASE, f"engine argument {', '.join(absent)}")


def require_servable(spec: EngineSpec, checkpoint: Checkpoint, stack: Stack) -> None:
    backend, variant, head_size = spec.backend, spec.mode.variant, checkpoint.head_size
    for provision in backend.provisions_for(checkpoint.traits):
        _require_met(provision.needs, stack, f"a {provision.trait} model")
    if variant and (traits := checkpoint.traits.intersection(variant.not_for)):
        raise ruled_out(Reason.DECLARED, f"{min(traits)} models in variant {variant.name}")
    if (types := backend.limits.model_types) and checkpoint.model_type not in types:
        raise ruled_out(Reason.DECLARED, f"a {checkpoint.model_type} model; it has {', '.join(types)}")
    # Such a server has no route that takes text alone.
    if spec.setup.served and spec.setup.reads_text and not checkpoint.task.startswith("generation"):
        raise ruled_out(Reason.MODEL, f"the task of generating, and not {checkpoint.task}")
    if "encoder-decoder" in checkpoint.traits and "prompt-embeddings" in spec.setup.all_needs:
        raise ruled_out(Reason.RELEASE, "prompt of embeddings for an encoder-decoder model")
    if reason := backend.limits.quantizations_lacked.get(checkpoint.quantization):
        raise ruled_out(Reason.DECLARED, f"{checkpoint.quantization} quantisation: {reason}")
    ranks = spec.given.engine.get("tensor_parallel_size", 1)
    if spec.model.recipe and checkpoint.heads % ranks:
        raise ruled_out(Reason.ARGUMENTS, f"the tiny model, whose {checkpoint.heads} heads do not fill {ranks} ranks")
    sizes = backend.limits.head_sizes
    if head_size and sizes and head_size not in sizes:
        raise ruled_out(Reason.DECLARED, f"head size {head_size}; it has {sizes}")
