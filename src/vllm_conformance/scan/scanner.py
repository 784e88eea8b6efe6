"""Run the stages of a scan: parse, resolve, trace, silence."""

import gc
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .construction import Construction
from .index import Index
from .result import Finding, ScanResult, Unreadable
from .sources import Module, read_modules
from .tracer import PastLimit, Site, Tracer

NESTED = "nested too deeply to follow"
SILENCER = re.compile(r"#\s*vllm-conformance:\s*ignore\b")


def scan_paths(paths: Iterable[Path]) -> ScanResult:
    """Scan files and folders as one program. Nothing is imported, and a bad file does not stop the scan."""
    with _garbage_collector_paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A stray escape sequence in their source is not our business.
        modules, unreadable = read_modules(paths)
        result = _scan(modules, unreadable)
        for module in modules:
            module.drop_tree()
    return result


def _scan(modules: list[Module], unreadable: list[Unreadable]) -> ScanResult:
    index = Index(modules)
    construction = Construction(index)
    tracer = Tracer(index, construction)
    too_deep = dict.fromkeys(construction.too_deep, NESTED)
    for module in index.model_modules:
        try:
            tracer.trace_entry_points(module)
        except RecursionError:
            too_deep[module] = NESTED
        except PastLimit as limit:
            too_deep[module] = str(limit)
    unreadable = unreadable + [Unreadable(module.path, cause) for module, cause in too_deep.items()]
    findings = {
        (site.module, site.node.lineno): Finding(site.module.path, site.node.lineno, site.message)
        for site in reversed(tracer.sites)
        if not _is_silenced(site)
    }
    return ScanResult(sorted(findings.values()), sorted(unreadable), len(modules) - len(too_deep))


def _is_silenced(site: Site) -> bool:
    lines = site.module.text.split("\n")[site.node.lineno - 1 : site.node.end_lineno]
    return any(SILENCER.search(line) for line in lines)


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    # Syntax trees are millions of objects without cycles; collections would only re-walk them.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
