"""The sentence that leads every view: whether this build may ship, and why."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence

from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import standing
from vllm_conformance.results.ruling import Answer, Cause, Section
from vllm_conformance.results.text import counted

REFUSED, BASELINE_REFUSED = "Refused", "Baseline refused"


def headline(
    reports: Sequence[Report],
    causes: Sequence[Cause],
    sections: Sequence[Section],
    limits: Sequence[str],
    profile: str,
    has_baseline: bool,
    only_regressions: bool,
) -> Answer:
    """`limits` say why the evidence is less than a whole profile on real hardware."""
    standings = Counter(standing(case) for report in reports for case in report.cases)
    narrow = f"the evidence {' and '.join(limits)}" if limits else ""
    reasons = [_of_causes(causes)] if causes else []
    reasons += [_of_section(section, not causes) for section in sections if section.fails]
    if reasons:
        is_worse = causes or any(each.fails and each.title not in (REFUSED, BASELINE_REFUSED) for each in sections)
        word = "Worse than the baseline" if only_regressions and is_worse else "May not ship"
        reasons += [narrow] if not any(narrow in reason for reason in reasons) else []
        return Answer(False, word, "; ".join(reasons))
    cases, known = counted(standings.total(), "case"), standings["known"]
    if only_regressions:
        rest = f", though {known:,} of them still fail" if known else ""
        return Answer(True, "No worse than the baseline", f"no case of {cases} has got worse{rest}")
    found = f"nothing is unexpected in {cases}" + ("" if limits else f", which cover the whole {profile} profile")
    found += ", and nothing is lost against the baseline" if has_baseline else ""
    found += f", with {counted(known, 'known failure')} of the vendor's" if known else ""
    return (
        Answer(True, "Holds, but is too little to ship on", f"{found}, but {narrow}")
        if limits
        else Answer(True, "May ship", found)
    )


def _of_causes(causes: Sequence[Cause]) -> str:
    owners = Counter(cause.owner.name for cause in causes).most_common()
    whose = ", ".join(f"{count} {'of unknown owner' if name == 'not known' else name}" for name, count in owners)
    cases = counted(sum(len(cause.cases) for cause in causes), "case")
    return f"{counted(len(causes), 'new cause')} in {cases} ({whose})"


def _of_section(section: Section, in_full: bool) -> str:
    first = textwrap.shorten(section.lines[0].rstrip("."), 200, placeholder=" ...", break_on_hyphens=False)
    return f"{section.title.lower()} ({first})" if in_full else f"see {section.title}"
