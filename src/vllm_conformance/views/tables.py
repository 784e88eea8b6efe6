"""The two support tables: each feature on each backend, and each feature beside each other one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from itertools import product

from vllm_conformance.core.meetings import FEATURES
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import Record, Standing
from vllm_conformance.views.matrix import entry_of, standings

# A feature as users know it, and the requirements that test it.
SUPPORT = {
    "Text generation": "parity.* batch.*",
    "Sampling": "sampling.* scheduling.field-*",
    "Modes and dispatch": "mode.* recompile.* dispatch.* scheduling.compile-cache",
    "Chunked prefill": "scheduling.chunked-*",
    "Prefix caching": "scheduling.prefix-cache batch.cached-state-* transfer.reset",
    "Preemption": "scheduling.preemption",
    "FP8 KV cache": "scheduling.fp8-kv-cache",
    "Long context and large batches": "context.*",
    "HTTP server": "server.* latency.*",
    "Structured output": "structured.*",
    "LoRA": "lora.*",
    "Speculation with n-grams": "speculation.*-ngram",
    "Speculation with a draft model": "speculation.*-draft",
    "EAGLE and EAGLE-3": "speculation.*-eagle*",
    "MTP": "speculation.*-mtp",
    "Tensor parallelism": "parallel.parity parallel.sampling parallel.mode parallel.recompile parallel.layout-tp?",
    "Pipeline parallelism": "parallel.layout-*pp2",
    "Data parallelism": "parallel.replicas-*",
    "Expert parallelism": "parallel.*-ep",
    "Context parallelism": "parallel.layout-*cp2",
    "Ray": "parallel.*-ray",
    "KV connector": "transfer.saved transfer.busy transfer.chunked transfer.short",
    "KV offloading": "transfer.offloaded",
    "Disaggregated prefill": "transfer.handed-over",
    "Sleep mode": "transfer.sleep-*",
    "Reloading weights": "transfer.reloaded",
    "Quantised weights": "quantization.*",
    "Images": "multimodal.[!e]* multimodal.encoder-*",
    "Prompt embeddings": "multimodal.embeddings*",
    "Pooling models": "pooling.*",
    "Long service": "endurance.*",
    "Operators at real shapes": "kernel.*",
}
_MARKS = {"wrong": "❌", "right": "✅", "refused": "⚪"}


@dataclass(frozen=True)
class Table:
    title: str
    # The first is the header.
    rows: list[list[str]]
    legend: str


def tables(reports: Sequence[Report]) -> list[Table]:
    return [table for table in (_support(reports), *_combinations(reports)) if len(table.rows) > 1]


@cache
def _features_tested_by(requirement: str) -> list[str]:
    return [name for name, globs in SUPPORT.items() if any(fnmatchcase(requirement, each) for each in globs.split())]


def _support(reports: Sequence[Report]) -> Table:
    tallies: defaultdict[tuple[str, str], Counter[Standing]] = defaultdict(Counter)
    for case_id, how in standings(reports):
        for feature in _features_tested_by(case_id.rpartition("/")[2]):
            tallies[feature, case_id.partition("/")[0]][how] += 1
    backends, tested = sorted({backend for _, backend in tallies}), {feature for feature, _ in tallies}
    rows = [
        [name, *(entry_of(tallies.get((name, each)), marked=True) for each in backends)]
        for name in SUPPORT
        if name in tested
    ]
    return Table("Features by backend", [["feature", *backends], *rows], "The entries are as in the table of models.")


def _combinations(reports: Sequence[Report]) -> Iterator[Table]:
    outcomes: defaultdict[str, defaultdict[tuple[str, str], set[str]]] = defaultdict(lambda: defaultdict(set))
    for case in (case for report in reports for case in report.cases):
        for meeting in (each for each in case.get("meetings") or () if each["outcome"] in _MARKS):
            for pair in _pairs_in(case, meeting):
                outcomes[case["id"].partition("/")[0]][pair].add(meeting["outcome"])
    for backend, found in sorted(outcomes.items()):
        others = sorted({row for row, _ in found} - {*FEATURES})
        rows = [
            [
                row,
                *(
                    next((_MARKS[each] for each in _MARKS if each in found.get((row, column), ())), "")
                    for column in FEATURES
                ),
            ]
            for row in (*FEATURES, *others)
        ]
        legend = "✅ served right together, ❌ failed together somewhere, ⚪ refused by vLLM. An empty pair never met."
        yield Table(f"Features together on {backend}", [["with", *FEATURES], *rows], legend)


def _pairs_in(case: Record, meeting: Record) -> list[tuple[str, str]]:
    """A lone feature that fails may do so in this model or mode only, so it marks the model's row."""
    _, model, mode, *_ = case["id"].split("/")
    features = [name for name in meeting["of"] if name in FEATURES]
    if meeting["outcome"] == "right":
        return list(product([*features, f"model {model}", f"mode {mode}"], features))
    if len(features) == 1:
        return [(f"model {model}", features[0])]
    return [(one, other) for one, other in product(features, features) if one != other]
