"""Judges, from what ran in each step, whether a mode served the requests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from vllm_conformance.backends.declaration import Backend, Mode, Proof
from vllm_conformance.core import evidence
from vllm_conformance.core.errors import OtherMode, Recompiled
from vllm_conformance.core.facts import Compiled, ServedLayer
from vllm_conformance.core.pooling import PoolingRun
from vllm_conformance.core.traffic import Run
from vllm_conformance.oracle.assertions import require, require_none

# An engine that schedules ahead computes nothing in its last steps.
DRAINING_STEPS = 2


def _shows(proof: Proof, signals: Mapping[str, int]) -> bool:
    return any(map(signals.get, proof.any_of)) and not any(map(signals.get, proof.none_of))


def _lapses(mode: Mode, runs: Sequence[Run], traits: Collection[str]) -> list[str]:
    if "encoder-decoder" in traits:
        mode = replace(mode, prefill=Proof((*mode.prefill.any_of, "python-layers")))
    lapses = []
    for run in runs:
        for index, step in enumerate(run.steps):
            # Such an engine may also be decoding already while a first token is still on its way.
            proofs = [mode.prefill] if step.prefilling else []
            proofs += [mode.decode] if index or not proofs else []
            draining = index > 0 and index >= len(run.steps) - DRAINING_STEPS
            for rank, signals in enumerate(step.signals):
                if not any(_shows(proof, signals) for proof in proofs) and (signals or not draining):
                    without = "".join(f", without {name}" for name in proofs[0].none_of)
                    lapses.append(
                        f"{'Prefill' if step.prefilling else 'Decode'} step {index} "
                        f"of a batch of {len(run.completions)}, rank {rank}: "
                        f"ran {dict(signals) or 'nothing that a probe knows'}; "
                        f"needs {' or '.join(proofs[0].any_of)}{without}."
                    )
    return lapses


def assert_mode_ran(runs: Sequence[Run], backend: Backend, mode: Mode, traits: Collection[str], *advice: str) -> None:
    fallback = backend.fallback(mode, traits)
    if "encoder-decoder" in traits:
        evidence.note("vLLM runs a step with encoder input uncompiled, so only decode steps are judged")
    steps = [step for run in runs for step in run.steps]
    evidence.witness(
        "decode steps were watched",
        sum(bool(step.signals and step.decoding) for step in steps) > DRAINING_STEPS,
    )
    evidence.measure("steps watched", len(steps))
    if fallback:
        asked, mode = mode, backend.served_as(fallback)
        evidence.note(f"declared fallback to {mode.name}: {fallback.reason}")
        # The two proofs may overlap, so the asked mode's shows nothing while the fallback's holds.
        require(
            not _lapses(mode, runs, traits) or _lapses(asked, runs, traits),
            "A declared fallback no longer happens.",
            f"The declaration is wrong: it says {fallback.trait} models run in {mode.name}, yet {asked.name} ran.",
        )
    lapses, watched = _lapses(mode, runs, traits), sum(len(step.signals) for step in steps)
    require(
        not lapses,
        "The requested mode did not serve the requests.",
        f"The engine is wrong: {len(lapses)} of {watched} steps did not run in {mode.name}.",
        *lapses[:2],
        *advice,
        kind=OtherMode,
    )


def assert_pooled_in_mode(runs: Sequence[PoolingRun], mode: Mode) -> None:
    """Each step of a pooling model is a prefill."""
    ranks = [signals for run in runs for step in run.steps for signals in step.signals if signals]
    lapses = [signals for signals in ranks if not _shows(mode.prefill, signals)]
    require(
        ranks and not lapses,
        "The requested mode did not serve the requests.",
        f"The engine is wrong: a step ran {next(iter(lapses), 'nothing that a probe knows')}; "
        f"{mode.name} needs {' or '.join(mode.prefill.any_of)}.",
        kind=OtherMode,
    )
    evidence.witness("steps were watched", ranks)


def _compiled_names(compiled: Sequence[Compiled]) -> set[str]:
    """Functions and kernels by name, the rest by compiler. Inductor goes without saying beside Dynamo."""
    compilers = {each.compiler for each in compiled}
    by_name = {"dynamo", "triton"}
    names = {each.what.function.partition(" (")[0] for each in compiled if each.compiler in by_name}
    return names | compilers - by_name - ({"inductor"} if "dynamo" in compilers else set())


def assert_nothing_compiled(
    compiled: Sequence[Compiled], headline: str, blind_probes: Callable[[], Sequence[str]]
) -> None:
    evidence.measure("compilations", len(compiled))
    lines = list(Counter(map(str, compiled)).items())
    require_none(
        _compiled_names(compiled),
        headline,
        "The engine is wrong; the limit is none.",
        *(f"{line} ({times} times)" if times > 1 else line for line, times in lines[:8]),
        kind=Recompiled,
    )
    blind = blind_probes()
    evidence.witness(f"each probe sees a compilation forced on it; these did not: {', '.join(blind)}", not blind)


def assert_every_rank_served(run: Run) -> None:
    steps = [step.signals for step in run.steps if step.signals]
    evidence.witness("steps were watched", steps)
    evidence.measure("ranks", len(steps[0]))
    idle = [str(rank) for rank in range(len(steps[0])) if not any(signals[rank] for signals in steps)]
    require(not idle, "A rank served nothing.", f"The engine is wrong: no model code ran on rank {', '.join(idle)}.")


def repeated_layers(layers: Sequence[ServedLayer], types: Sequence[str]) -> list[ServedLayer]:
    """Those that follow one of their kind in their own list. `types` are of the language model's list."""
    lists: dict[str, list[ServedLayer]] = {}
    for layer in layers:
        lists.setdefault(layer.name.rpartition(".")[0], []).append(layer)
    repeats = []
    for own in lists.values():
        kinds = [(layer.shape, types[index] if len(types) == len(own) else None) for index, layer in enumerate(own)]
        # The first layer is a kind of its own, as no residual reaches it.
        repeats += [layer for index, layer in enumerate(own) if kinds[index] in kinds[1:index]]
    return repeats
