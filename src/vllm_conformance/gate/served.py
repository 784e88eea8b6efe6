"""Says whose code served, and what the suite itself set."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from vllm_conformance.core.cases import FAMILIES
from vllm_conformance.core.census import LayerCode
from vllm_conformance.results.reader import Report, backend_of
from vllm_conformance.results.records import Record, standing
from vllm_conformance.results.text import counted, some_of

_ADD_A_CHECK = '. To prove that it works, see "Test what a request turns on" in docs/extending.md'


def added_checks(reports: Sequence[Report]) -> Iterator[str]:
    """A vendor's few cases would be lost among the suite's."""
    for backend, cases in _added(reports).items():
        names = some_of(list(dict.fromkeys(case["id"].rpartition("/")[2] for case in cases)))
        passed = sum(standing(case) == "pass" for case in cases)
        yield f"{backend}: {passed:,} of {counted(len(cases), 'case')} passed ({names})"


def _added(reports: Sequence[Report]) -> dict[str, list[Record]]:
    found: dict[str, list[Record]] = {}
    for case in (case for report in reports for case in report.cases if case["family"] not in FAMILIES):
        found.setdefault(backend_of(case["id"]), []).append(case)
    return found


def implementations(reports: Sequence[Report]) -> list[str]:
    """Whose model code served: vLLM's own, or Transformers' with vLLM's layers put into it."""
    owners = {"vllm": "a model class that vLLM or a plugin registers", "transformers": "Transformers' code"}
    models: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for boot in (boot for report in reports for boot in report.of_type("boot")):
        if boot.get("driver") == "stepwise" and (kind := (boot.get("resolved") or {}).get("model_implementation")):
            backend, model, *_ = f"{boot['cell']}/".split("/")
            models[backend, owners.get(str(kind), str(kind))][model] = None
    return [f"{backend}: {owner} served {', '.join(names)}" for (backend, owner), names in sorted(models.items())]


def libraries(reports: Sequence[Report]) -> Iterator[str]:
    versions: defaultdict[str, dict[str, str]] = defaultdict(dict)
    layers: defaultdict[str, list[LayerCode]] = defaultdict(list)
    plugins: defaultdict[str, set[str]] = defaultdict(set)
    failed = []
    for report in reports:
        for environment in (each for each in report.environments if each.get("backend")):
            versions[environment["backend"]] |= (environment.get("identity") or {}).get("libraries") or {}
            plugins[environment["backend"]].update(environment.get("plugin_packages") or ())
        for (cell, _), census in report.censuses.items():
            # Only a layer that was seen to run, and for which a backend can choose, says anything.
            seen = (each for each in census.layers.values() if each.operators is not None)
            layers[backend_of(cell)] += (each for each in seen if each.chosen or each.libraries)
            failed += [f"{cell}: {census.failure}"] if census.failure else []
    for backend in sorted(versions):
        if own := versions[backend]:
            yield f"{backend}: libraries {', '.join(f'{name} {version}' for name, version in sorted(own.items()))}"
        if total := len(layers[backend]):
            if idle := sorted(plugins[backend] - own.keys()):
                advice = "" if backend in _added(reports) else _ADD_A_CHECK
                yield f"{backend}: no layer or operator came from the installed plugin {', '.join(idle)}{advice}"
            by_library = Counter(name for layer in layers[backend] for name in layer.libraries)
            parts = ", ".join(f"{name} {count / total:.0%}" for name, count in by_library.most_common())
            share = sum(bool(layer.libraries) for layer in layers[backend]) / total
            yield (
                f"{backend}: {share:.0%} of the {total:,} layers that ran uncompiled used vendor code or kernels"
                f"{f' ({parts})' if parts else ''}, and the rest plain torch"
            )
    if failed:
        yield f"no census of {some_of(failed, 2)}"


def settings(reports: Sequence[Report]) -> Iterator[str]:
    values: defaultdict[str, defaultdict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for boot in (boot for report in reports for boot in report.of_type("boot")):
        given = {**(boot.get("arguments") or {}), **(boot.get("variables") or {})}
        for purpose, names in (boot.get("set") or {}).items():
            for name in names:
                values[purpose][name][str(given.get(name))] = None
    for purpose, own in values.items():
        spelt = (f"{name}={' or '.join(each)}" if len(each) < 3 else name for name, each in sorted(own.items()))
        yield f"{purpose}: {', '.join(spelt)}"
