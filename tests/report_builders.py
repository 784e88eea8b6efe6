"""Builds reports for tests without running an engine."""

import random

from vllm_conformance.core.cases import CaseId
from vllm_conformance.gate.rule import rule
from vllm_conformance.results.ledger import Ledger

LLAMA = "cpu/llama/eager/bfloat16/parity.logprobs"
LLAMA_BATCH = "cpu/llama/eager/bfloat16/batch.invariance"
LLAMA_COMPILED = "cpu/llama/compile/bfloat16/parity.logprobs"
MISTRAL = "cpu/mistral/eager/bfloat16/parity.logprobs"
HPU_LLAMA = "hpu/llama/eager/bfloat16/parity.logprobs"


def case(case_id, status="pass", **fields):
    parsed = CaseId.parse(case_id)
    return {
        "type": "case",
        "id": case_id,
        "family": parsed.family,
        "backend": parsed.backend,
        "model": parsed.model,
        "mode": parsed.mode,
        "dtype": parsed.dtype,
        "status": status,
        "known": False,
        "message": "" if status == "pass" else "logprobs differ from the reference\nworst 0.9 at position 3",
        "reason": "",
        "link": "",
        "problem": "",
        "reproduce": f"vllm-conformance run --backend {parsed.backend} --model {parsed.model} "
        f"--mode {parsed.mode} --dtype {parsed.dtype} --check {parsed.family}",
        "log": "",
        "seconds": 0.25,
        "notes": [],
        "measurements": {},
        "plot": None,
        **fields,
    }


def cell(name, boot=3.0, median=0.01, worst=0.02, setup="plain"):
    steps = {"plain": {"count": 16, "median": median, "worst": worst}}
    return {"type": "cell", "cell": name, "setup": setup, "boot_seconds": boot, "steps": steps, "seconds": {}}


def environment(backend="cpu", **build):
    return {
        "type": "environment",
        "backend": backend,
        "build": {"vllm": "0.32.0+cpu", "torch": "2.13.0", "suite": "0.1.0", **build},
        "platform": "ExamplePlatform",
        "device": "Example device",
        "python": "3.11.7",
        "host": "runner",
        "variables": {"VLLM_NO_USAGE_STATS": "1"},
    }


def write_report(
    directory,
    cases,
    *,
    plan=None,
    shard=None,
    selection=None,
    build=None,
    revision=None,
    extra=(),
    environments=None,
    of_plan=None,
):
    planned = [each["id"] for each in cases] if plan is None else plan
    ledger = Ledger.create(directory, overwrite=False)
    chosen = {"profile": "standard", "backends": [], "seed": 0, **(selection or {})}
    ledger.write(
        {"type": "plan", "cases": planned, "shard": shard, "selection": chosen, "revision": revision, **(of_plan or {})}
    )
    backends = dict.fromkeys(each["backend"] for each in cases)
    environments = environments or [environment(backend, **(build or {})) for backend in backends]
    for record in (*environments, *cases, *extra):
        ledger.write(record)
    ledger.close(interrupted=False, seconds={})
    return directory


def drop_last_lines(directory, count):
    path = directory / "results.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-count]))
    return directory


def many_cases(count, backend="cpu"):
    """A hundred cases a model; a fifth of them carry a plot, and one in fifty is a known failure."""
    chance = random.Random(0)
    modes = ("eager", "compile", "stock", "regional")
    for index in range(count):
        case_id = f"{backend}/model{index // 100}/{modes[index % 100 // 25]}/bfloat16/parity.rule{index % 25}"
        fields = {"measurements": {"rms": chance.random(), "worst": chance.random()}}
        if index % 5 == 0:
            values = [chance.random() for _ in range(128)]
            fields["plot"] = {"x": "position", "y": "error", "limit": 1.0, "values": values}
        if index % 50 == 49:
            fields |= {"status": "fail", "known": True, "reason": "kernel rounds early"}
        yield case(case_id, **fields)


def ruling_on(report):
    """As at the end of a run."""
    return rule([report], some_shards=True)
