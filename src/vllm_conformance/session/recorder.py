"""Writes the one report of a run, whether its cases ran here or in xdist's workers, and sets the exit status."""

from __future__ import annotations

import time
import uuid
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from datetime import datetime
from pathlib import Path

import pytest

from vllm_conformance.backends import known_backends
from vllm_conformance.core.errors import COULD_NOT_ASK, Outcome, UsageError, one_line
from vllm_conformance.core.paths import REPORTS
from vllm_conformance.core.secrets import without_secrets
from vllm_conformance.planning.plan import idle_selectors, whole_profile
from vllm_conformance.results.identity import differences, disagreements
from vllm_conformance.results.ledger import Ledger, check_vacant
from vllm_conformance.results.reader import Report, backend_of, finished_cases, read_report
from vllm_conformance.results.records import FORMAT, Record
from vllm_conformance.results.ruling import Ruling
from vllm_conformance.session import distribution
from vllm_conformance.session.context import Context
from vllm_conformance.session.entries import entry_records
from vllm_conformance.session.notices import LOG
from vllm_conformance.session.runner import RECORDS
from vllm_conformance.session.views import write_views
from vllm_conformance.specs.given import NOT_FOR_TINY_MODELS
from vllm_conformance.views.summary import terminal_summary


class Recorder:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._warnings = idle_selectors(context.selection)
        options = context.options
        if options["resume"] and (options["overwrite"] or not options["report"]):
            raise UsageError("resuming needs the report's folder, and excludes overwriting it")
        if options["resume"] and context.selection.time_budget:
            raise UsageError("a run with a time budget cannot be resumed; give its report as --baseline instead")
        default = Path(REPORTS, f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")
        self._directory = Path(options["report"] or default).absolute()
        self._earlier = read_report(self._directory) if options["resume"] else None
        if self._earlier:
            context.finished = finished_cases(self._earlier)
        elif not options["overwrite"]:
            check_vacant(self._directory)
        self._notes: list[str] = []
        self._plan: Record | None = None
        self._ledger: Ledger | None = None
        self._environments: list[Record] = list(self._earlier.environments) if self._earlier else []
        self._refusals: list[str] = []
        # Under a time budget: the cases that were begun, and those of them that it stopped.
        self._begun: set[str] = set()
        self._stopped: list[str] = []
        self._seconds: dict[str, float] = defaultdict(float)
        self._began = time.monotonic()
        self._judged: tuple[Report, Ruling] | None = None

    def pytest_sessionstart(self) -> None:
        """Bad arguments, or an endpoint that cannot be judged, end the run before it touches a report."""
        context = self._context
        try:
            to_server = context.given.server if context.selection.arguments or context.selection.endpoint else {}
        except (UsageError, Outcome) as error:
            raise pytest.UsageError(without_secrets(str(error))) from None
        self._notes = [f"The engine argument {name} was not used: {why}." for name, why in context.set_aside.items()]
        self._notes += [f"The argument {name} went to the server alone." for name in to_server]
        unused = context.selection.arguments.keys() & NOT_FOR_TINY_MODELS
        self._notes += [f"The argument {name} goes to real checkpoints only." for name in sorted(unused)]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._begin(ids)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._begin(item.nodeid for item in session.items)

    def _begin(self, node_ids: Iterable[str]) -> None:
        if self._plan:
            return
        config, selection = self._context.config, self._context.selection
        config.pluginmanager.get_plugin("terminalreporter").showfspath = False  # type: ignore[union-attr]
        cases = [str(case_id) for case_id in map(distribution.case_id_in, node_ids) if case_id]
        whole = {name: set(whole_profile(name, selection.profile)) for name in dict.fromkeys(map(backend_of, cases))}
        plan: Record = {
            "type": "plan",
            "cases": cases,
            "profile_sizes": {backend: len(ids) for backend, ids in whole.items()},
            "beyond_profile": [case_id for case_id in cases if case_id not in whole[backend_of(case_id)]],
            "shard": list(selection.shard) if selection.shard else None,
            "selection": selection.record() | {"filter": config.option.keyword},
        } | ({"notes": self._notes} if self._notes else {})
        self._plan, earlier = plan, self._earlier
        if not (earlier and earlier.of_type("plan")):
            self._open().write(plan)
            for warning in self._warnings:  # Again at the end, but by then the time is spent.
                self._context.notices.say(warning)
            if not self._context.options["report"]:
                self._context.notices.say(f"the report goes to {self._directory}")
            return
        self._require_same_evidence(earlier)
        if changes := differences(earlier.selection, plan["selection"]):
            self._refuse(f"its plan is not this run's ({'; '.join(changes)}); resume with the selectors that began it")
        if set(earlier.plan) != self._context.finished.union(cases):
            self._refuse("its plan is not this run's; resume with the selectors that began it")

    def _refuse(self, cause: str) -> None:
        self._plan = None
        pytest.exit(f"cannot resume {self._directory}: {cause}", COULD_NOT_ASK)

    def _open(self) -> Ledger:
        """A resumed report is left untouched until this run is known to continue it."""
        if not self._ledger:
            try:
                if self._earlier:
                    self._ledger = Ledger.resume(self._directory)
                else:
                    self._ledger = Ledger.create(self._directory, self._context.options["overwrite"])
            except UsageError as error:
                self._plan = None
                pytest.exit(str(error), COULD_NOT_ASK)
        return self._ledger

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._begun.add(str(distribution.case_id_in(nodeid)))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for record in getattr(report, RECORDS, ()) if self._plan else ():
            match record["type"]:
                case "environment":
                    self._introduce(record)
                case "stopped":
                    self._stopped.append(record["id"])
                case "log":
                    self._open().append_log(record["name"], record["text"])
                case "seconds":
                    for account, seconds in record["seconds"].items():
                        self._seconds[account] += seconds
                case "shortage":
                    pytest.exit(record["message"], COULD_NOT_ASK)
                case "refusal":
                    self._refusals.append(record["message"])
                case _:
                    self._open().write(record)
        if hasattr(report, RECORDS):
            setattr(report, RECORDS, ())  # pytest keeps every report to the end.

    def pytest_runtest_logfinish(self, nodeid: str, location: tuple[str, int | None, str]) -> None:
        if nodeid == LOG and self._plan:
            self._open().append_log(location[0], location[2])

    def _require_same_evidence(self, earlier: Report) -> None:
        """Before any case runs, and before the report is touched."""
        if earlier.format != FORMAT and earlier.cases:
            self._refuse(f"it has format {earlier.format}, which does not say what it ran with; run it again")
        context = self._context
        for theirs in earlier.environments:
            backend = known_backends().get(theirs.get("backend") or "")
            if changes := disagreements(theirs, context.environment_record(backend)):
                self._refuse(f"it comes from another build: {'; '.join(changes)}")

    def _introduce(self, environment: Record) -> None:
        if environment not in self._environments:
            self._environments.append(environment)
            self._open().write(environment)

    def _left_out(self, plan: Record) -> list[Record]:
        cases = [case_id for case_id in plan["cases"] if case_id not in self._begun or case_id in self._stopped]
        return [{"type": "left_out", "cases": cases, "stopped": self._stopped}] if cases else []

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        try:
            if self._plan:
                self._finish(session, exitstatus, self._plan)
        except (OSError, MemoryError, UsageError) as error:
            pytest.exit(one_line(error), COULD_NOT_ASK)

    def _finish(self, session: pytest.Session, exitstatus: int, plan: Record) -> None:
        ledger, context = self._open(), self._context
        out_of_time = exitstatus != pytest.ExitCode.INTERRUPTED and context.selection.time_budget
        for record in (
            *(self._left_out(plan) if out_of_time else ()),
            *entry_records(context, self._environments, self._directory),
        ):
            ledger.write(record)
        ledger.close(
            exitstatus == pytest.ExitCode.INTERRUPTED,
            {**self._seconds, "total": time.monotonic() - self._began},
        )
        self._judged = write_views(self._directory)
        if self._refusals:
            session.exitstatus = COULD_NOT_ASK
        elif exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = 0 if self._judged[1].verdict.yes else 1

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, None, None]:
        # pytest would print a failed boot once for each of its cases.
        failed = terminalreporter.stats.get("failed", [])
        everything = failed[:]
        failed[:] = [report for report in failed if not hasattr(report, RECORDS)]
        yield
        failed[:] = everything
        for warning in (*self._warnings, *self._notes):
            terminalreporter.line(warning, yellow=True)
        if self._judged:
            report, ruling = self._judged
            colours = {"green": ruling.verdict.yes, "red": not ruling.verdict.yes}
            verdict, rest = terminal_summary([report], ruling, with_details=False).split("\n", 1)
            terminalreporter.section("conformance")
            terminalreporter.line(verdict, bold=True, **colours)
            terminalreporter.line(rest)
            terminalreporter.line(f"{ruling.verdict.headline}. Report: {report.directory}", **colours)
