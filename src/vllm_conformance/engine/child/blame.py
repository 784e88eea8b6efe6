"""Tells the engine's exceptions from the suite's own. A known failure may cover the first kind only."""

from __future__ import annotations

import traceback
from pathlib import Path

from vllm_conformance.core.errors import Crash, Outcome
from vllm_conformance.core.passing import pass_on
from vllm_conformance.core.paths import PACKAGE
from vllm_conformance.core.places import Thrown
from vllm_conformance.process.service import own_fault

CALLERS_OF_VLLM = {PACKAGE / "internals" / f"{name}.py" for name in ("installed", "layers", "offline", "ranks")}


def crash_or_own_fault(error: Exception) -> Outcome:
    """The suite's innermost frame decides: the fault is the engine's only if that frame had called the engine."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    files = [Path(code.co_filename).resolve() for code in codes]
    # Python names code without a file in angle brackets, which would resolve into the current folder.
    ours = [at for at, file in enumerate(files) if file.is_relative_to(PACKAGE) and file.suffix == ".py"]
    last = ours[-1]
    # Native code has no frame, so what it raises seems to come from its caller.
    called = codes[last] is pass_on.__code__ or (files[last] in CALLERS_OF_VLLM and last < len(files) - 1)
    # A device reports a kernel's failure later, to whoever uses it next.
    if called or type(error).__name__ == "AcceleratorError":
        thrown = Thrown.of(error)
        return Crash(f"The engine raised {thrown.kind}.", str(thrown), thrown=(thrown,))
    return own_fault("The suite failed to drive the engine", error)
