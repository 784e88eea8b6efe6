"""Tells vLLM's refusal of something from an accident. A refusal is raised on purpose, and says that it is one."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from vllm_conformance.core.errors import Unsupported
from vllm_conformance.core.places import Thrown
from vllm_conformance.core.unsupported import Reason, ruled_out
from vllm_conformance.specs.spec import EngineSpec

# vLLM's three ways of saying that it has no code for a model.
NO_SUCH_ARCHITECTURE = re.compile(
    r"Model architectures? \[?'?(\w+).{0,200}? (?:are not supported for now|was supported in vLLM until"
    r"|is not supported in-tree anymore)"
)
# It then tries Transformers' own code, which only some models can lend.
NO_FALLBACK = re.compile("does not dispatch through the Transformers attention interface")
# And its ways of saying that it has no kernel for a quantised format on this device.
NO_KERNEL = re.compile(
    r"\S+ quantization is currently not supported in \w+|Failed to find a kernel that can implement the [\w ]+"
    r"|(?:The quantization method \S+|Quantization scheme) is not supported for the current GPU"
    r"|\w+ MoE backend \S+ does not support the deployment configuration"
    r"|No [\w ]+ MoE backend supports|GPTQ group activation ordering \S+ is no longer supported"
    r"|torch\.\w+ is not supported for quantization method \w+"
)
NO_FLOAT16 = re.compile(r"The model type '\w+' does not support float16")
# A shape that does not fit, or a weight that has no place, is no refusal.
NOT_TO_BE_HAD = re.compile(
    r"(?:not|n't|no longer)(?: \w+){0,2} (?:support|implemented|compatible)|unsupported|incompatible|cannot be used"
    r"|only(?: [\w'\"]+){0,3} support|support\w* only|Input should be|Please set `"
    r"|requires (?:Triton|FlashAttention|the V2)|No [\w ]+ backend supports",
    re.IGNORECASE,
)
NOT_AS_PUBLISHED = re.compile(r"Config' object has no attribute|preprocessor_config\.json|shrunk, it still has")
OF_A_MODEL = re.compile(r"/vllm/(model_executor/model|models/|config/|transformers_)|/(transformers|pydantic)/")
VALIDATING = re.compile(r"_?(?:validate|verify)_")


def _said(words: re.Pattern[str], thrown: Sequence[Thrown]) -> re.Match[str] | None:
    return next(filter(None, (words.search(each.words) for each in thrown if each.on_purpose)), None)


def _finds_no_fit(thrown: Thrown) -> bool:
    """vLLM's own code, as it fits features together, and before it builds or loads the model."""
    at = thrown.origin
    is_early = "/vllm/" in at.file and "/model_executor/" not in at.file
    return is_early and (thrown.kind in ("ValueError", "AttributeError") or bool(VALIDATING.match(at.function)))


def _misfit(thrown: Sequence[Thrown], spec: EngineSpec, boots_in_baseline: Callable[[], bool]) -> Thrown | None:
    """vLLM may read keys or files that only the published checkpoint has, and a guessed configuration may be wrong."""
    recipe = spec.model.recipe
    assert recipe

    def may_be_ours(each: Thrown) -> bool:
        file = each.origin.file
        # A guessed configuration can also break what a layer or a plugin's own model demands of it.
        is_guessed_wrong = not recipe.has_reference and (each.kind == "AssertionError" or "/vllm/" not in file)
        is_suspect = recipe.is_rough and (OF_A_MODEL.search(file) or is_guessed_wrong)
        # If it boots in the baseline mode, the configuration is not what keeps it from booting in another.
        return bool(NOT_AS_PUBLISHED.search(each.words) or (is_suspect and not boots_in_baseline()))

    return next(filter(may_be_ours, thrown), None)


def missing_kernel(thrown: Sequence[Thrown]) -> Unsupported | None:
    found = _said(NO_KERNEL, thrown)
    return ruled_out(Reason.REFUSED, "the model's quantisation", found[0]) if found else None


def refusal_in(thrown: Sequence[Thrown], spec: EngineSpec, boots_in_baseline: Callable[[], bool]) -> Unsupported | None:
    """`thrown` are the exceptions that ended a boot."""
    setup = spec.setup
    if found := _said(NO_SUCH_ARCHITECTURE, thrown):
        return ruled_out(Reason.RELEASE, f"architecture {found[1]}")
    if _said(NO_FALLBACK, thrown):
        return ruled_out(Reason.RELEASE, "code for the model, and cannot borrow Transformers'")
    if "quantized" in spec.model.kinds and (refusal := missing_kernel(thrown)):
        return refusal
    if spec.dtype == "float16" and (found := _said(NO_FLOAT16, thrown)):
        return ruled_out(Reason.REFUSED, "the dtype", f"{found[0]}.")

    if spec.model.recipe and spec.model.recipe.architecture and (misfit := _misfit(thrown, spec, boots_in_baseline)):
        return ruled_out(
            Reason.MODEL, "a configuration that the installed vLLM can read", f"{misfit.kind}: {misfit.words:.600}"
        )

    names = [feature.name for feature in setup.features]
    if setup.may_be_refused or any(feature.needs for feature in setup.features):
        what = " with ".join(names)
    elif spec.model.moves_settings:
        what = "a setting of the model"
    elif spec.model.recipe and spec.model.recipe.architecture:
        what = "the architecture"
    else:
        return None
    # Where the declaration expects the feature, an assertion is no refusal.
    takes_assertions = setup.may_be_refused or not names
    for each in (each for each in thrown if each.on_purpose and (takes_assertions or each.kind != "AssertionError")):
        if NOT_TO_BE_HAD.search(each.words) or (setup.combined and _finds_no_fit(each)):
            return ruled_out(Reason.REFUSED, what, f"{each.kind}: {each.words:.600}", culprits=names)
    return None
