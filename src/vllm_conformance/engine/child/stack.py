"""Identifies the installed stack: the active platform, the device and the build."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from vllm_conformance.backends import Backend, backend_for
from vllm_conformance.core.digests import source_digest, source_files
from vllm_conformance.core.facts import Stack
from vllm_conformance.core.places import Thrown
from vllm_conformance.core.version import version as suite_version
from vllm_conformance.engine.plugins import plugin_packages, plugin_points
from vllm_conformance.engine.switches import callers_switches

# Files in which kernel drivers state their version.
DRIVER_VERSIONS = ("nvidia", "amdgpu", "habanalabs", "tenstorrent", "xe", "i915")


def inspect_stack() -> Stack:
    try:
        import torch
        import transformers

        from vllm_conformance.engine.child import libraries
        from vllm_conformance.internals import installed

        classes = installed.platform_classes()
    except Exception as error:
        traceback.print_exc()
        return Stack((), {"suite": suite_version()}, import_error=f"{type(error).__name__}: {error}")

    backend = backend_for(classes)
    if backend and backend.forkable:
        installed.preload()
    plugins = plugin_points()
    build = {point.dist.name: point.dist.version for point in plugins if point.dist}
    for package in backend.packages if backend else ():
        with contextlib.suppress(metadata.PackageNotFoundError):
            build[package] = metadata.version(package)
    packages = {"vllm", *plugin_packages()}
    build |= {
        "vllm": installed.version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "suite": suite_version(),
        "plugins": _loaded(plugins),
        "driver": _drivers(),
        "source": source_digest(packages),
    }
    registering = libraries.registering_packages()
    ids = tuple(backend.device_ids()) if backend and backend.device_ids else ()
    try:
        count, count_error = len(ids) or installed.device_count(), ""
    except Exception as error:
        count, count_error = 1, str(Thrown.of(error))
    return Stack(
        classes,
        build,
        installed.device_name(),
        count,
        count_error,
        model_sources=installed.model_sources(),
        server_command=installed.server_command(),
        device_ids=ids,
        device_memory=installed.device_memory(),
        engine_arguments=frozenset(installed.argument_fields()) | installed.server_arguments(),
        warmed_logprobs=installed.warmed_logprobs(),
        compiler_choices=installed.compiler_choices(),
        unmet_needs=_unmet_needs(backend) if backend else (),
        rehearsal=_stand_in(backend),
        libraries=libraries.versions(registering),
        plugin_packages=tuple(sorted(plugin_packages())),
        switches=callers_switches(source_files(packages | registering)),
    )


def _loaded(plugins: Iterable[metadata.EntryPoint]) -> str:
    allowed = os.environ.get("VLLM_PLUGINS")
    return ", ".join(sorted({each.name for each in plugins if allowed is None or each.name in allowed.split(",")}))


def _unmet_needs(backend: Backend) -> tuple[str, ...]:
    needs = [need for mode in backend.all_modes for need in mode.needs]
    needs += [need for provision in backend.provisions for need in provision.needs]
    return tuple(dict.fromkeys(need.what for need in needs if not need.met()))


def _stand_in(backend: Backend | None) -> str:
    interpreter = "Triton's interpreter in place of a GPU" if os.environ.get("TRITON_INTERPRET") == "1" else ""
    declared = backend.stand_in() if backend and backend.stand_in else ""
    return os.environ.get("VC_REHEARSAL") or declared or interpreter


def _drivers() -> str:
    files = {name: Path("/sys/module", name, "version") for name in DRIVER_VERSIONS}
    return ", ".join(f"{name} {file.read_text().strip()}" for name, file in files.items() if file.exists())
