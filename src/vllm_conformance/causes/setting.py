"""What the reports know of one backend, beside how its cases ended."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from vllm_conformance.core.census import STOCK, LayerCode
from vllm_conformance.results.reader import Report, backend_of
from vllm_conformance.results.records import Record

LAYER = "layer "


class Setting:
    def __init__(self, reports: Sequence[Report], backend: str) -> None:
        environments = [each for report in reports for each in report.environments if each.get("backend") == backend]
        boots = [boot for report in reports for boot in report.of_type("boot") if backend_of(boot["cell"]) == backend]
        self._censuses = {
            engine: census
            for report in reports
            for engine, census in report.censuses.items()
            if backend_of(engine[0]) == backend
        }
        libraries = {name for each in environments for name in (each.get("identity") or {}).get("libraries") or ()}
        # Those of the plugins and of the vendor's libraries.
        self.packages = sorted(libraries.union(*(each.get("plugin_packages") or () for each in environments)) - STOCK)
        self.may_be_patched = bool(self.packages) or not all("plugin_packages" in each for each in environments)
        self.has_arguments = any(report.selection.get("arguments") for report in reports)
        self.has_booted = any(boot.get("resolved") for boot in boots)
        # By case, the first wrong module, or None where `explain` found none.
        self.culprits = {
            each["case"]: each.get("culprit") for report in reports for each in report.of_type("explanation")
        }
        # By model: its designs, and the classes of its layers.
        self.marks: defaultdict[str, set[str]] = defaultdict(set)
        for boot in boots:
            self.marks[boot["cell"].split("/")[1]].update(boot.get("designs") or ())
        for (cell, setup), census in self._censuses.items():
            if setup == "plain":
                self.marks[cell.split("/")[1]].update(LAYER + layer.kind for layer in census.layers.values())

    def layer(self, case: Record, name: str) -> LayerCode | None:
        """As it ran uncompiled in the case's model, where `explain` looks at it."""
        model = case["id"].split("/")[1]
        own = (census.layers.get(name) for (cell, _), census in self._censuses.items() if cell.split("/")[1] == model)
        return next((layer for layer in own if layer and layer.operators is not None), None)
