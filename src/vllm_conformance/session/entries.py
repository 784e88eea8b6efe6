"""What the end of a run says of its known failures as a whole: which are faulty, and how each scope fared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

from vllm_conformance.planning.plan import nameable
from vllm_conformance.results.reader import read_report
from vllm_conformance.results.records import Record
from vllm_conformance.session.context import Context


def entry_records(context: Context, environments: Sequence[Record], directory: Path) -> Iterator[Record]:
    """The user cannot mend a shipped entry, so only their own are looked at."""
    models, written = context.selection.models, context.known.own
    present = [(each["backend"], each["build"]["vllm"], each["device"]) for each in environments if each["backend"]]

    if any(entry.is_scope for entry in written.entries):
        recorded = read_report(directory).cases
        for backend, version, device in {each[0]: each for each in present}.values():
            yield from written.scopes(backend, recorded, nameable(backend, models, usual_only=True), version, device)
    problems = (
        problem
        for backend, version, device in dict.fromkeys(present)
        for problem in written.problems([backend], lambda name: nameable(name, models), version, device, date.today())
    )
    yield from ({"type": "problem", "message": problem} for problem in dict.fromkeys(problems))
