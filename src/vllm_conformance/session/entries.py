"""What the end of a run says of its known failures as a whole: which are faulty, and how each scope fared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.planning.plan import named_only, whole_profile
from vllm_conformance.results.reader import read_report
from vllm_conformance.results.records import Record
from vllm_conformance.session.context import Context


def entry_records(context: Context, environments: Sequence[Record], directory: Path) -> Iterator[Record]:
    """The user cannot mend a shipped entry, so only their own are looked at."""
    models, written = context.selection.models, context.known.own
    own = tuple(model for model in models if model.name not in built_in_models())
    present = [(each["backend"], each["build"]["vllm"], each["device"]) for each in environments if each["backend"]]

    def cases_of(backend: str, profile: str) -> list[str]:
        return [case_id for some in {(), own} for case_id in whole_profile(backend, profile, some)]

    def nameable(backend: str) -> list[str]:
        return [*cases_of(backend, "release"), *named_only(backend, models)]

    if any(entry.is_scope for entry in written.entries):
        recorded = read_report(directory).cases
        for backend, version, device in {each[0]: each for each in present}.values():
            yield from written.scopes(backend, recorded, cases_of(backend, "standard"), version, device)
    problems = (
        problem
        for backend, version, device in dict.fromkeys(present)
        for problem in written.problems([backend], nameable, version, device, date.today())
    )
    yield from ({"type": "problem", "message": problem} for problem in dict.fromkeys(problems))
