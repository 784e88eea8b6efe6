"""Says what is installed, which backend is active, and what to do about the rest."""

from __future__ import annotations

import platform
import shutil
import sys

from vllm_conformance.backends import backend_for, known_backends
from vllm_conformance.backends.declaration import Backend
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.paths import cache_root
from vllm_conformance.drift.uses import installed_vllm, missing_from
from vllm_conformance.planning.registry import architectures
from vllm_conformance.pool.host import absence
from vllm_conformance.pool.pool import EnginePool, Settings

# Each quietly changes what a mode does, so `mode` would fail.
DOWNGRADES = {
    "VLLM_CPU_CI_ENV": "replaces Inductor with Dynamo's eager backend and skips warmup",
    "TORCH_COMPILE_DISABLE": "turns compilation off",
    "TORCHDYNAMO_DISABLE": "turns compilation off",
    "VLLM_SKIP_WARMUP": "skips warmup",
}


def examine() -> int:
    """Exit status 0 if some backend can run here, its plugins load, and vLLM has every name that the suite uses."""
    # First, because asking the stack may be what a missing name breaks.
    lost = missing_from(vllm) if (vllm := installed_vllm()) else []
    if lost:
        print("The installed vLLM lacks names that the suite uses. Cases that need them will end as `error`:")
        print(*(f"  {use}" for use in lost), "", sep="\n", flush=True)
    pool = EnginePool(Settings(), lambda text: print(f"[{text}]", file=sys.stderr))
    try:
        stack = pool.stack()
    finally:
        pool.close()
    active = backend_for(stack.platform_classes)
    for need in stack.unmet_needs:
        needing = _needing(need, active) if active else []
        print(f"This stack does not have {need}, so these will be unsupported: {', '.join(needing)}.\n")
    try:
        own = [each for each in architectures() if each.is_from_plugin] if active and stack.plugin_packages else []
    except UsageError as error:
        print(f"No run can hold here: {error}")
        return 1
    if stack.rehearsal:
        print(f"A run here is a rehearsal with {stack.rehearsal}, and is never conformant.\n")
    print("Installed")
    installed = {"python": platform.python_version(), **stack.build, "cache": cache_root()}
    for name, version in installed.items():
        print(f"  {name:{max(map(len, installed))}}  {version or 'none found'}")
    if active:
        print(f"\nActive backend: {active.name} ({stack.platform_classes[0]}), {stack.device_count} x {stack.device}")
        print(f"  modes: {', '.join(mode.name for mode in active.modes)}; dtypes: {', '.join(active.dtypes)}")
        for capability, reason in active.limits.lacks.items():
            print(f"  lacks {capability}: {reason}")
        for gap in active.limits.gaps:
            print(f"  lacks {gap}")
        for each in own:
            print(f"  a plugin's {each.name}: {each.coverage}")
        print(f"  next: vllm-conformance run --backend {active.name} --profile smoke")
    else:
        others = list(known_backends().values())
        print(f"\nNo backend can run here: {absence(others[0], stack)}")
        for backend in others:
            print(f"  {backend.name:{max(len(each.name) for each in others)}}  {backend.setup_hint}")

    warnings = [
        f"{name} is set: it {effect}."
        for name, effect in DOWNGRADES.items()
        if pool.environment.get(name, "0").lower() not in ("", "0", "false")
    ]
    if stack.count_error:
        warnings.append(
            f"The platform cannot count its devices, so `parallel` needs two or will not boot: {stack.count_error}"
        )
    if not shutil.which(pool.environment.get("CXX", "g++")):
        warnings.append("No C++ compiler was found, and Inductor needs one on a CPU: install g++, or set CXX.")
    for warning in warnings:
        print(f"\nWarning: {warning}")
    return 0 if active and not lost else 1


def _needing(need: str, backend: Backend) -> list[str]:
    needs = {f"mode {mode.name}": mode.needs for mode in backend.all_modes}
    needs |= {f"{provision.trait} models": provision.needs for provision in backend.provisions}
    return [name for name, own in needs.items() if need in (each.what for each in own)]
