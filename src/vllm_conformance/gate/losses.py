"""What each engine has lost since a baseline, though its output may be right: its kernels, or its whole graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_conformance.core.census import Census, grown, lost
from vllm_conformance.core.outcome_record import OutcomeRecord
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import Record
from vllm_conformance.results.ruling import Cause, Owner
from vllm_conformance.results.text import counted, some_of


@dataclass(frozen=True)
class Loss:
    """It stands for a case that failed, so that a known-failure entry can accept it."""

    cell: str
    kind: str
    clause: str
    culprits: tuple[str, ...] = ()
    # What differs from one engine to the next.
    detail: str = ""
    count: int | None = None

    @property
    def id(self) -> str:
        return f"{self.cell}/census.{self.kind}"

    @property
    def case(self) -> Record:
        ended = OutcomeRecord("fail", f"{self.clause}\n{self.detail}", self.clause, self.culprits, self.count)
        return {"id": self.id, "known": False, **ended.fields()}


def losses(baseline: Sequence[Report], reports: Sequence[Report]) -> list[Loss]:
    earlier, now = (
        {key: each for report in side for key, each in report.censuses.items()} for side in (baseline, reports)
    )
    # Other weights choose other experts and drafts, and some backends wait once for each.
    is_same_work = len({report.selection.get("seed") for report in (*baseline, *reports)}) == 1
    return [
        loss
        for (cell, setup), census in now.items()
        if (old := earlier.get((cell, setup))) and not old.failure
        for loss in _of_engine(cell, old, census)
        if is_same_work or loss.kind != "host-waits"
    ]


def as_causes(found: Sequence[Loss]) -> list[Cause]:
    alike: defaultdict[str, dict[str, Loss]] = defaultdict(dict)
    for loss in found:
        alike[loss.clause].setdefault(loss.id, loss)
    owner = Owner("not known", "")
    return [Cause(clause, owner, [loss.case for loss in own.values()]) for clause, own in alike.items()]


def described_losses(found: Sequence[Loss]) -> list[str]:
    lines = []
    for first, *others in (cause.cases for cause in as_causes(found)):
        more = f" The same holds in {counted(len(others), 'more cell')}." if others else ""
        lines.append(f"{first['id']}: {' '.join(first['message'].splitlines())}{more}")
    return lines


def _of_engine(cell: str, old: Census, new: Census) -> Iterator[Loss]:
    if new.failure:
        yield Loss(cell, "taken", "The census could not be taken.", detail=new.failure)
        return
    for name in lost(old.libraries, new.libraries):
        yield Loss(cell, "library", f"Nothing of {name} serves any more.", (name,), f"It was {old.libraries[name]}.")
    fallen: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name, before in old.layers.items():
        if (after := new.layers.get(name)) and lost(before.libraries, after.libraries):
            fallen[before.implementation, after.implementation][name] = after.kind
    for (was, now), kinds in fallen.items():
        which = f"See {some_of([f'{name} ({kind})' for name, kind in kinds.items()], 2)}."
        yield Loss(cell, "layer", f"A layer fell from {was} to {now}.", tuple(sorted({*kinds.values()})), which)
    for phase in sorted(old.steps.keys() & new.steps.keys()):
        for kind in ("graph-breaks", "host-waits"):
            few, many = (getattr(each.steps[phase], kind.replace("-", "_")) for each in (old, new))
            if places := grown(few, many):
                sizes = f"A {phase} step has {sum(many.values())}, and had {sum(few.values())}."
                clause = f"There are more {kind.replace('-', ' ')}, at {some_of(places, 3)}."
                yield Loss(cell, kind, clause, tuple(places), sizes, sum(many.values()))
