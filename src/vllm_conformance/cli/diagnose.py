"""`explain` and `export`. Each runs a saved case again, with the options that the report has for it."""

from __future__ import annotations

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

import msgspec

from vllm_conformance.causes.grouping import causes_in
from vllm_conformance.core.errors import COULD_NOT_ASK, Outcome, UsageError
from vllm_conformance.core.secrets import WITHHELD, without_secrets
from vllm_conformance.core.spelling import suggestion
from vllm_conformance.diagnosis.explain import Explainer
from vllm_conformance.diagnosis.export import Exporter
from vllm_conformance.engine.switches import parted
from vllm_conformance.results.explanation import Explanation
from vllm_conformance.results.files import EXPLAINED, refusing_os_errors
from vllm_conformance.results.ledger import add_explanation
from vllm_conformance.results.reader import read_report
from vllm_conformance.results.records import FAILURES, Record
from vllm_conformance.results.text import printable
from vllm_conformance.session.views import write_views

# Takes the words that follow `vllm-conformance`, and pytest plugins.
Run = Callable[[Sequence[str], Sequence[object]], int]


def explain(run: Run, directory: Path, case_id: str, tries_switches: bool = True) -> int:
    case = _saved_case(directory, case_id)
    with _explainer(case, tries_switches) as explainer:
        _run_again(run, directory, case, explainer)
    print(printable(without_secrets("\n".join(explainer.explanation.lines()))))
    return 0


def explain_causes(run: Run, directory: Path) -> int:
    causes, status = causes_in([read_report(directory)]), 0
    for number, cause in enumerate(causes, 1):
        print(printable(f"{number}. {cause.words}\n{cause.cases[0]['id']}"), flush=True)
        try:
            explain(run, directory, cause.cases[0]["id"])
        except UsageError as error:  # The other causes may still be explained.
            print(printable(without_secrets(str(error))))
            status = COULD_NOT_ASK
        print()
    print(
        "".join(f"{printable(str(cause))}\n" for cause in causes_in([read_report(directory)]))
        or "There is no new cause."
    )
    return status


def export(run: Run, directory: Path, case_id: str, folder: Path) -> int:
    case = _saved_case(directory, case_id)
    with refusing_os_errors(folder), tempfile.TemporaryDirectory() as staging, _explainer(case, True) as explainer:
        if folder.exists() and any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty; name a new folder")
        explainer.exporter = Exporter(Path(staging), explainer.explanation)
        _run_again(run, directory, case, explainer)
        if not Path(staging, "reproduce.py").exists():
            raise UsageError(f"{case['id']} has nothing to export. {explainer.explanation.left}")
        if explainer.tensors.exists():
            Path(staging, explainer.explanation.tensors).parent.mkdir()
            shutil.copyfile(explainer.tensors, Path(staging, explainer.explanation.tensors))
        _say("running reproduce.py")
        shown = subprocess.run([sys.executable, Path(staging, "reproduce.py")], capture_output=True).returncode
        if not shown:
            raise UsageError(
                f"the fault of {case['id']} does not show without the suite, so nothing was written. "
                "It may need the suite's statistics, or layers that the suite has wrapped"
            )
        shutil.copytree(staging, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        folder.chmod(folder.stat().st_mode | 0o55)
    seen = "It exits with 1 here." if shown == 1 else f"It needs the checkpoint at {folder / 'model'}."
    print(f"Wrote {folder / 'reproduce.py'}. {seen}")
    return 0


def _say(text: str) -> None:
    print(f"[{text}]", file=sys.stderr, flush=True)


def _saved_case(directory: Path, case_id: str) -> Record:
    cases = {case["id"].casefold(): case for case in read_report(directory).cases}
    if not (case := cases.get(case_id.strip().casefold())):
        failed = [each["id"] for each in cases.values() if each["status"] in FAILURES]
        raise UsageError(f"{directory} has no case {case_id}; {suggestion(case_id, failed[:20] or list(cases)[:20])}")
    return case


@contextlib.contextmanager
def _explainer(case: Record, tries_switches: bool) -> Iterator[Explainer]:
    """It writes nothing into the report, which keeps its earlier diagnosis until there is a new one."""
    form = "pt" if case["family"] == "kernel" else "safetensors"
    tensors = f"{EXPLAINED}/{re.sub(r'[^A-Za-z0-9_.+-]', '_', case['id'])}.{form}"
    with tempfile.TemporaryDirectory() as scratch:
        yield Explainer(Explanation(case["id"], tensors=tensors), Path(scratch, tensors), tries_switches=tries_switches)


def _run_again(run: Run, directory: Path, case: Record, explainer: Explainer) -> None:
    variables, command = parted(case.get("reproduce") or "")
    words = command[1:]
    # A report may come from anywhere, so it cannot make the engine load a file.
    if paths := [name for name, value in variables.items() if "/" in value and os.environ.get(name) != value]:
        _say(f"the case ran with {', '.join(paths)}, which it does not get here")
    variables = {name: value for name, value in variables.items() if name not in paths}
    if words[:1] != ["run"] or "--endpoint" in words:
        raise UsageError(f"{case['id']} was not run on an engine that the suite can start")
    if "--trust-remote-code" in words or any(WITHHELD in word for word in words):
        _say("the case ran with remote code or a withheld argument, which it does not get here")
        words = [word for word in words if word != "--trust-remote-code" and WITHHELD not in word]
    if case["status"] not in FAILURES:
        explainer.explanation.left = f"The status of the case is {case['status']}, so it shows no fault of the engine."
    else:
        _say(f"running {case['id']} again")
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.redirect_stdout(io.StringIO()),
            mock.patch.dict(os.environ, variables),
        ):
            status = run([*words, "--report", scratch, "--jobs=1"], [explainer])
        for error in explainer.raised:
            raise UsageError(f"{case['id']} could not be explained: {error}") if isinstance(error, Outcome) else error
        if status > 1 or not (explainer.explanation.failure or explainer.explanation.left):
            raise UsageError(f"{case['id']} could not be run again; try: {case['reproduce']}")
    explanation = explainer.explanation
    explanation.tensors = explanation.tensors if explainer.tensors.exists() else ""
    earlier = (each for each in read_report(directory).of_type("explanation") if each["case"] == case["id"])
    if any(each.get(part) and not getattr(explanation, part) for each in earlier for part in ("failure", "tensors")):
        _say("the report keeps its earlier diagnosis, which found more")
        return
    add_explanation(directory, {"type": "explanation", **msgspec.to_builtins(explanation)}, explainer.tensors)
    write_views(directory)
