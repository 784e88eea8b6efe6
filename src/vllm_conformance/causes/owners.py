"""Says whose a cause is. A wrong owner is worse than none, so each rule needs evidence that points one way."""

from __future__ import annotations

import re
from collections.abc import Sequence

from vllm_conformance.causes.setting import Setting
from vllm_conformance.core.cases import FAMILIES
from vllm_conformance.results.records import Record
from vllm_conformance.results.ruling import Owner

VLLM, BACKEND, CONFIGURATION, SUITE = "vLLM's", "the backend's", "the configuration's", "the suite's"
# The parts of vLLM's own tree that only one kind of device runs.
OF_ONE_PLATFORM = re.compile(
    r"(^|[/_])(cpu|cuda|rocm|aiter|xpu|tpu|hpu|zen\w*|triton|flash\w*|cutlass|marlin|torch_ops)[/_.]|\.(cpp|cu|hip):"
)
CALLS_A_KERNEL = re.compile(r"torch/_ops\.py|vllm/_\w+_ops\.py")
CHECKS_ARGUMENTS = re.compile(r"vllm/(config/|engine/arg_utils)|pydantic/")
NOT_KNOWN = "not known"


def owner_of(cases: Sequence[Record], setting: Setting) -> Owner:
    first = cases[0]
    if first["status"] == "pass":
        return Owner(CONFIGURATION, "The case passes, and it is the known-failure file or the report that objects.")
    if first.get("kind") == "unproved":
        return Owner(
            NOT_KNOWN, "The workload may be too weak for this engine, or the engine may not do as it was asked."
        )
    if first["status"] == "error" and not any(case["family"] in FAMILIES for case in cases):
        return Owner(
            NOT_KNOWN, "Only checks that you added meet it. Its message shows whether they or the suite erred."
        )
    if first["status"] == "error":
        return Owner(SUITE, "The suite could not ask or judge, which says nothing of the engine.")
    if first["id"].endswith("/mode.libraries"):
        return Owner(BACKEND, "Its declaration names that library.")
    if first.get("kind") in ("other-mode", "ignored"):
        return Owner(NOT_KNOWN, "vLLM, the platform or a plugin did not do as asked. The log often says which.")
    if first["status"] in ("crash", "blocked"):
        return _of_crash(first, setting)
    if kernel := next((case for case in cases if case["family"] == "kernel" and case.get("place")), None):
        return _of_code(
            f"Called by itself, {kernel['place']} is wrong", not kernel["place"].endswith("_native"), setting
        )
    for case in cases:
        if (culprit := setting.culprits.get(case["id"])) and (layer := setting.layer(case, culprit["name"])):
            own = f", with the code or kernels of {' and '.join(layer.libraries)}" if layer.libraries else ""
            return _of_code(f"{culprit['name']} is wrong on its own input{own}", bool(own), setting)
    advice = "" if any(case["id"] in setting.culprits for case in cases) else " `explain` may find it."
    return Owner(NOT_KNOWN, f"The run does not show whose code is wrong.{advice}")


def _of_crash(case: Record, setting: Setting) -> Owner:
    frame, origins = case.get("frame") or "", case.get("origins") or []
    if case["status"] == "blocked" and any(map(CHECKS_ARGUMENTS.search, origins)):
        if setting.has_arguments and case.get("on_purpose") and not setting.has_booted:
            return Owner(CONFIGURATION, "vLLM's own checks refuse the engine arguments, and no engine booted.")
        return Owner(NOT_KNOWN, "vLLM's own checks refuse the engine's configuration.")
    if package := next((name for name in setting.packages if f"/{name}/" in f"/{frame}"), None):
        return Owner(BACKEND, f"It ends in {package}, at {frame}.")
    in_vllm = f"/{frame}".rpartition("/vllm/")[2] if "/vllm/" in f"/{frame}" else ""
    if in_vllm and OF_ONE_PLATFORM.search(in_vllm.partition(" in ")[0]):
        return Owner(BACKEND, f"It ends in code that only this kind of device runs, at {frame}.")
    if frame and any(map(CALLS_A_KERNEL.search, origins)):
        return Owner(BACKEND, f"A kernel raises it, called from {frame}.")
    if in_vllm and origins:
        return _of_code(f"It ends at {frame}", False, setting)
    return Owner(NOT_KNOWN, f"It ends at {frame}." if frame else "No frame of it is on record.")


def _of_code(found: str, is_backends: bool, setting: Setting) -> Owner:
    if is_backends:
        return Owner(BACKEND, f"{found}.")
    if setting.may_be_patched:
        return Owner(
            NOT_KNOWN, f"{found}. All backends share that code, but a plugin may have changed it or its input."
        )
    return Owner(VLLM, f"{found}. All backends share that code, and no plugin was loaded.")
