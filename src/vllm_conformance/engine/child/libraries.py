"""Finds the package behind an operator or a class, and its version, from what this process has loaded."""

from __future__ import annotations

import contextlib
import mmap
import re
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from vllm_conformance.internals import installed

# Code that every backend has.
COMMON = ("torch", "torchvision", "vllm", "transformers", "vllm_conformance", "functools", "builtins")
# torch's own, and those in which vLLM wraps Python code to keep it out of a graph.
PLAIN_NAMESPACE = re.compile(r"aten|prims?|_?c10d\w*|gloo|inductor|profiler|mkl|mkldnn|onednn|quantized|vllm|vllm_ir")
_OWNERS: dict[str, str] = {}


def package_of_code(code: object) -> str:
    """Empty for code that is no vendor's."""
    package = str(getattr(code, "__module__", None) or "").partition(".")[0]
    return "" if package in COMMON else package


@cache
def package_of_operator(name: str) -> str:
    """Empty for plain torch. An operator whose package cannot be found stands for its namespace."""
    namespace, qualified, _ = name.partition("::")
    if not (qualified and namespace.isidentifier()) or PLAIN_NAMESPACE.fullmatch(namespace):
        return ""
    if namespace not in _OWNERS:
        file = "" if namespace in sys.modules else _python_source(name) or _shared_object(name)
        _OWNERS[namespace] = _package_of_file(file) or namespace
    return "" if _OWNERS[namespace] == "torch" else _OWNERS[namespace]


def registering_packages() -> set[str]:
    """Those that have registered operators under their own name so far."""
    namespaces = {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}
    return {name for name in namespaces & sys.modules.keys() if not PLAIN_NAMESPACE.fullmatch(name)} - {*COMMON}


def versions(packages: Iterable[str]) -> dict[str, str]:
    """By package, as a distribution's own name may differ."""
    return {package: _version(package) for package in sorted(packages)}


@cache
def _version(package: str) -> str:
    if package == "vllm":
        return installed.version()
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    names = metadata.packages_distributions().get(package)
    return metadata.version(names[0]) if names else str(getattr(sys.modules.get(package), "__version__", "unknown"))


def _python_source(name: str) -> str:
    """torch notes where an operator was defined, which for one that `custom_op` made is torch's own file."""
    if made := torch._library.custom_ops.OPDEFS.get(name):
        return str(made._init_fn.__code__.co_filename)
    files = re.findall(r"registered at (\S+\.py):", torch._C._dispatch_dump(name))
    return next((file for file in files if _package_of_file(file) != "torch"), "")


def _shared_object(name: str) -> str:
    namespace, _, operator = name.partition("::")
    loaded = dict.fromkeys(re.findall(r"/.*\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE))
    # The likeliest is one that is named after the namespace.
    for file in sorted(loaded, key=lambda file: not Path(file).name.removeprefix("lib").startswith(namespace)):
        if _package_of_file(file) in ("", "torch", "nvidia"):
            continue
        with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.find(f"{operator}(".encode()) >= 0 or content.find(f"{operator}\0".encode()) >= 0:
                return str(file)
    return ""


def _package_of_file(file: str) -> str:
    folders, path = _folders_of_packages(), Path(file).resolve()
    return next((folders[each] for each in (path, *path.parents) if file and each in folders), "")


@cache
def _folders_of_packages() -> dict[Path, str]:
    files = {name: getattr(each, "__dict__", {}).get("__file__") for name, each in list(sys.modules.items())}
    own = {Path(file).resolve(): name for name, file in files.items() if isinstance(file, str) and "." not in name}
    return {file.parent if file.stem == "__init__" else file: name for file, name in own.items()}
