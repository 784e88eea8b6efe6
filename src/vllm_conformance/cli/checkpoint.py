"""Writes a tiny model where the user can serve it."""

from __future__ import annotations

import shlex
import shutil
import sys
from pathlib import Path

from vllm_conformance.core.errors import SuiteError, UsageError
from vllm_conformance.engine.http.command import option_words
from vllm_conformance.planning.registry import find_model
from vllm_conformance.pool.endpoint import servable
from vllm_conformance.pool.pool import EnginePool, Settings
from vllm_conformance.results.files import refusing_os_errors
from vllm_conformance.specs import sizes
from vllm_conformance.specs.given import state_arguments


def write_checkpoint(selector: str, folder: Path, seed: int) -> int:
    model = find_model(selector)
    if not model.recipe:
        raise UsageError(f"{selector} is a real checkpoint, which can be served as it is")
    if seed < 0:
        raise UsageError("the seed must be 0 or more")
    with refusing_os_errors(folder):
        if folder.exists() and any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty; name a new folder")
        pool = EnginePool(Settings(seed=seed), lambda text: print(f"[{text}]", file=sys.stderr))
        try:
            checkpoint = pool.references.checkpoint(servable(model))
            shutil.copytree(checkpoint.path, folder, dirs_exist_ok=True)
        except SuiteError as error:
            raise UsageError(str(error)) from error
        finally:
            pool.close()
    arguments = {"dtype": "bfloat16", "max_model_len": sizes.length({}, "standard"), **model.recipe.engine}
    arguments |= state_arguments(servable(model), checkpoint)
    words = [word for argument in arguments.items() for word in option_words(*argument)]
    print(f"Wrote {model.name} to {folder}. To serve it and judge it:")
    print(f"  {shlex.join(['vllm', 'serve', str(folder), '--host=127.0.0.1', *words])}")
    print(f"  {shlex.join(['vllm-conformance', 'run', '--endpoint', 'http://127.0.0.1:8000', '--model', str(folder)])}")
    return 0
