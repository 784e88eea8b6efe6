"""Makes two devices of one backend two columns of the gate, by giving each a name of its own: BACKEND@DEVICE."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from vllm_conformance.results.reader import Report

MARK = "@"
# The field of each type of record that starts with the backend's name.
_NAMING = {
    "case": "id",
    "cell": "cell",
    "boot": "cell",
    "census": "cell",
    "explanation": "case",
    "environment": "backend",
    "scope": "backend",
}


def tell_devices_apart(reports: Sequence[Report], baseline: Sequence[Report] = ()) -> None:
    devices: defaultdict[str, set[str]] = defaultdict(set)
    for report in reports:
        for backend, device in _devices_of(report).items():
            devices[backend].add(device)
    for report in (*reports, *baseline):
        own = _devices_of(report).items()
        if names := {name: f"{name}{MARK}{device.replace('/', ' ')}" for name, device in own if len(devices[name]) > 1}:
            _rename(report, names)


def _devices_of(report: Report) -> dict[str, str]:
    """A report that has two for one backend is refused for that."""
    return {each["backend"]: each.get("device") or "" for each in report.environments if each.get("backend")}


def _rename(report: Report, names: dict[str, str]) -> None:
    def renamed(text: str) -> str:
        backend, slash, rest = text.partition("/")
        return names.get(backend, backend) + slash + rest

    for record in report.records:
        if record["type"] in ("plan", "left_out"):
            record["cases"][:] = map(renamed, record["cases"])
        elif (name := _NAMING.get(record["type"])) and record.get(name):
            record[name] = renamed(record[name])
