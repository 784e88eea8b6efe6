"""Writes the one report of a run, whether its cases ran here or in xdist's workers, and sets the exit status."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any

import pytest

from vllm_conformance.core.errors import Outcome, UsageError
from vllm_conformance.core.paths import cache_root
from vllm_conformance.gate.verdict import differences, judge_run
from vllm_conformance.lab.given import NOT_FOR_TINY_MODELS
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.planning.plan import idle_selectors, whole_profile
from vllm_conformance.planning.revisions import current_revision
from vllm_conformance.results.ledger import Ledger, check_vacant
from vllm_conformance.results.reader import Report, finished_cases, read_report
from vllm_conformance.results.records import Record
from vllm_conformance.session import distribution, summary
from vllm_conformance.session.context import Context
from vllm_conformance.session.runner import RECORDS
from vllm_conformance.session.views import write_views

COULD_NOT_ASK = 2


class Recorder:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._warnings = idle_selectors(context.selection)
        options = context.options
        if options["resume"] and (options["overwrite"] or not options["report"]):
            raise UsageError("resuming needs the report's folder, and excludes overwriting it")
        default = cache_root() / "reports" / f"{datetime.now():%Y%m%d-%H%M%S-%f}-{os.getpid()}"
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
        self._seconds: dict[str, float] = defaultdict(float)
        self._began = time.monotonic()
        self._report: Report | None = None

    def pytest_sessionstart(self) -> None:
        """Bad arguments, or an endpoint that cannot be judged, end the run before it touches a report."""
        context = self._context
        try:
            to_server = context.given.server if context.selection.arguments or context.selection.endpoint else {}
        except (UsageError, Outcome) as error:
            raise pytest.UsageError(str(error)) from None
        self._notes = [f"The engine argument {name} was not used: {why}." for name, why in context.set_aside.items()]
        self._notes += [f"The argument {name} went to the server alone." for name in to_server]
        unused = context.selection.arguments.keys() & NOT_FOR_TINY_MODELS
        self._notes += [f"The argument {name} goes to real checkpoints only." for name in sorted(unused)]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["vc_finished"] = sorted(self._context.finished)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        return distribution.scheduler(config, log)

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
        self._plan = plan = {
            "type": "plan",
            "cases": cases,
            "revision": current_revision(),
            "shard": list(selection.shard) if selection.shard else None,
            "selection": selection.record() | {"filter": config.option.keyword},
        } | ({"notes": self._notes} if self._notes else {})
        earlier = self._earlier
        if not (earlier and earlier.of_type("plan")):
            self._open().write(plan)
            return
        same_cases = set(earlier.plan) == self._context.finished.union(cases)
        if not same_cases or earlier.selection != plan["selection"]:
            self._refuse("its plan is not this run's; resume with the selectors that began it")
        if not cases:  # No case will say what is installed now.
            self._require_same_build(self._context.lab.stack().build)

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

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for record in getattr(report, RECORDS, ()) if self._plan else ():
            match record["type"]:
                case "environment":
                    self._introduce(record)
                case "log":
                    self._open().append_log(record["name"], record["text"])
                case "seconds":
                    for account, seconds in record["seconds"].items():
                        self._seconds[account] += seconds
                case "refusal":
                    self._refusals.append(record["message"])
                case _:
                    self._open().write(record)
        if hasattr(report, RECORDS):
            setattr(report, RECORDS, ())  # pytest keeps every report to the end.

    def _require_same_build(self, build: Record) -> None:
        for earlier in self._earlier.environments if self._earlier else ():
            if changes := differences(earlier["build"], build):
                self._refuse(f"it comes from another build: {'; '.join(changes)}")

    def _introduce(self, environment: Record) -> None:
        self._require_same_build(environment["build"])
        if environment not in self._environments:
            self._environments.append(environment)
            self._open().write(environment)

    def _ledger_problems(self) -> list[str]:
        own = [model for model in self._context.selection.models if model.name not in built_in_models()]

        def release_cases(backend: str) -> list[str]:
            return whole_profile(backend, "release") + (whole_profile(backend, "release", own) if own else [])

        problems = (
            problem
            for each in self._environments
            if each["backend"]
            for problem in self._context.known.problems(
                [each["backend"]], release_cases, each["build"]["vllm"], each["device"], date.today()
            )
        )
        return list(dict.fromkeys(problems))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self._plan:
            return
        ledger = self._open()
        for problem in self._ledger_problems():
            ledger.write({"type": "problem", "message": problem})
        ledger.close(
            exitstatus == pytest.ExitCode.INTERRUPTED,
            {**self._seconds, "total": time.monotonic() - self._began},
        )
        write_views(self._directory)
        self._report = read_report(self._directory)
        if self._refusals:
            session.exitstatus = COULD_NOT_ASK
        elif exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = 0 if judge_run(self._report).holds else 1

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
        if self._report:
            summary.write(terminalreporter, self._report)
