"""The architectures that are installed, and the models that `--model` can name with them."""

from __future__ import annotations

import contextlib
import os
import tempfile
from functools import cache
from pathlib import Path

import filelock
import msgspec

from vllm_conformance.core.digests import json_digest, source_files, suite_digest
from vllm_conformance.core.errors import EngineFailure, SuiteError, UsageError
from vllm_conformance.core.paths import cache_root
from vllm_conformance.engine.environment import base_environment, switches_in
from vllm_conformance.engine.plugins import plugin_packages
from vllm_conformance.engine.protocol import IMPORT_SECONDS, IMPORTER, Survey
from vllm_conformance.models import catalogue
from vllm_conformance.models.architectures import Architecture
from vllm_conformance.models.recipes import Model
from vllm_conformance.process.supervision import Launcher, log_tail

EVERY = "all"


@cache
def architectures() -> list[Architecture]:
    """Asking takes an import of vLLM, so the answer is kept until a file of the stack or a variable changes."""
    files = source_files({"vllm", "transformers", *plugin_packages()})
    stamps = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files.values()]
    key, kept = json_digest([stamps, switches_in(os.environ), suite_digest()]), cache_root() / "architectures.json"
    kept.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(kept.with_suffix(".lock")):
        with contextlib.suppress(FileNotFoundError, KeyError, msgspec.DecodeError):
            return msgspec.json.decode(kept.read_bytes(), type=dict[str, list[Architecture]])[key]
        kept.write_bytes(msgspec.json.encode({key: (found := _ask())}))
        return found


def _ask() -> list[Architecture]:
    with tempfile.TemporaryDirectory(prefix="vc-") as scratch:
        importer = Launcher(base_environment(1), Path(scratch, "import.log"), IMPORTER)
        try:
            return importer.ask(Survey(), IMPORT_SECONDS)
        except (EngineFailure, SuiteError) as failure:
            raise UsageError(f"vLLM cannot list its architectures: {failure}\n{log_tail(importer.log)}") from None
        finally:
            importer.close()


def backends_own(profile: str) -> list[Model]:
    """Those that a plugin has replaced or added, and in `release` those for which vLLM has code for each vendor."""
    return [each.model for each in _own_architectures(profile)[0] if each.model_type]


def unlisted(profile: str) -> list[str]:
    """A plan can be listed without a vLLM that imports, so these are only warnings."""
    found, cause = _own_architectures(profile)
    if cause:
        return [f"Warning: the backend's own architectures are not tested, as {cause}"]
    own = (each for each in found if each.is_from_plugin and each.why_not)
    return [f"Warning: the plugin's {each.name} is not tested, as {each.why_not}." for each in own]


@cache
def _own_architectures(profile: str) -> tuple[list[Architecture], str]:
    is_release = profile == "release"
    try:
        found = architectures() if is_release or (profile == "standard" and plugin_packages()) else []
    except UsageError as error:
        return [], str(error).partition("\n")[0]
    return [each for each in found if each.is_from_plugin or (is_release and each.has_code_per_vendor)], ""


def every_model() -> list[Model]:
    """One for each architecture that has one."""
    built_in = catalogue.built_in_models()
    shared = (built_in[each.served_by] for each in architectures() if each.served_by in built_in)
    return [*dict.fromkeys(shared), *(each.model for each in architectures() if each.model_type)]


def find_model(selector: str) -> Model:
    try:
        return catalogue.find_model(selector)
    except UsageError:
        is_class_name = selector.isidentifier() and not selector.islower()
        named = {each.name.lower(): each for each in architectures()} if is_class_name else {}
        if not (found := named.get(selector.lower())):
            raise
    # Two names may differ only in their case.
    found = next((each for each in architectures() if each.name == selector), found)
    if found.why_not:
        raise UsageError(f"there is no tiny {found.name}: {found.why_not}")
    return find_model(found.served_by) if found.served_by else found.model
