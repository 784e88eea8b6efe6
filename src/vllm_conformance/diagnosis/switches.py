"""Turns things off one at a time, to see which make a fault go away."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from vllm_conformance.core.errors import EngineFailure, Nonconformance, SuiteError, Unsupported
from vllm_conformance.core.facts import EngineFacts
from vllm_conformance.core.subsets import smallest
from vllm_conformance.core.traffic import Request
from vllm_conformance.diagnosis.trials import Attempt, Bench, Failed
from vllm_conformance.planning.combinations import DEPENDS_ON
from vllm_conformance.planning.features import Feature
from vllm_conformance.results.explanation import Effect, Switch


class Switchboard:
    def __init__(self, bench: Bench, attempt: Attempt, failed: Failed) -> None:
        self._bench, self.attempt, self.failed = bench, attempt, failed
        self.tried: list[Switch] = []

    def simplify(self) -> None:
        """Leave the compiled mode and the features behind if the fault stays, as the rest is then quicker."""
        spec, baseline = self.attempt.spec, self.attempt.spec.backend.baseline
        if baseline and spec.mode.name != baseline:
            eager = self.attempt.with_spec(mode=spec.backend.mode(baseline))
            if (facts := self._facts()) and not spec.mode.regional and spec.mode.name != "stock":
                # A compiled model leaves most custom operators off, and so must its uncompiled twin.
                eager = _with_ops(eager, ["none", *(f"+{name}" for name in facts.custom_ops)])
            self._try(f"mode {baseline}", eager, adopt=True)
        for feature in sorted(spec.setup.features, key=lambda feature: feature.name not in DEPENDS_ON):
            self._try(f"without {feature.name}", _without(self.attempt, feature), adopt=True)

    def try_the_rest(self, first_mode: str) -> None:
        attempt, facts = self.attempt, self._facts()
        spec = attempt.spec
        if facts:
            self._bisect("custom op", facts.custom_ops, lambda off: _ops_off(attempt, facts, off))
            if spec.mode.name != spec.backend.baseline:
                self._bisect("compiler pass", facts.compiler_passes, lambda off: _passes_off(attempt, off))
        variables = list(self._bench.pool.stack().switches)
        self._bisect("variable", variables, lambda off: attempt.with_spec(variables=dict.fromkeys(off)))
        for name, changed in _single_switches(attempt, facts):
            self._try(name, changed)
        if first_mode == spec.backend.baseline != spec.backend.default_mode:
            self._try(
                f"mode {spec.backend.default_mode}",
                attempt.with_spec(mode=spec.backend.mode(spec.backend.default_mode)),
            )

    def _facts(self) -> EngineFacts | None:
        try:
            return self._bench.engine(self.attempt).facts
        except (EngineFailure, Nonconformance):
            return None

    def _bisect(self, kind: str, names: Sequence[str], turned_off: Callable[[Sequence[str]], Attempt]) -> None:
        if names and (effect := self._effect(turned_off(names))[0]) == "cures":
            least = smallest(names, lambda some: bool(some) and self._effect(turned_off(some))[0] == "cures")
            self.tried.append(Switch(f"{kind} {' and '.join(least)} off", "cures"))
        elif names:
            self.tried.append(Switch(f"every {kind} off", effect))

    def _try(self, name: str, attempt: Attempt, adopt: bool = False) -> None:
        effect, failed = self._effect(attempt)
        self.tried.append(Switch(name, effect))
        if adopt and failed and effect == "no change":
            self.attempt, self.failed = attempt, failed

    def _effect(self, attempt: Attempt) -> tuple[Effect, Failed | None]:
        try:
            failed = self._bench.failure(attempt, fresh=True)
        except (Unsupported, SuiteError, Nonconformance):
            return "not available", None
        if not failed:
            return "cures", None
        alike = failed.is_like(replace(self.failed, size=0))
        return (
            "no change" if alike else "not available" if failed.failure.status == "blocked" else "fails otherwise",
            failed,
        )


def _single_switches(attempt: Attempt, facts: EngineFacts | None) -> Iterator[tuple[str, Attempt]]:
    spec = attempt.spec
    if not facts or facts.prefix_caching:
        yield "prefix caching off", attempt.with_arguments(enable_prefix_caching=False)
    if not facts or facts.prefill_chunk:
        yield "chunked prefill off", attempt.with_arguments(enable_chunked_prefill=False)
    if facts and facts.async_scheduling:
        yield "async scheduling off", attempt.with_arguments(async_scheduling=False)
    for variant in spec.backend.variants:
        if "attention_backend" in variant.engine_args and not spec.mode.variant:
            yield (
                f"attention backend {variant.engine_args['attention_backend']}",
                attempt.with_spec(mode=variant.of(spec.mode)),
            )
    if spec.mode.variant:
        yield (
            f"without variant {spec.mode.variant.name}",
            attempt.with_spec(mode=spec.backend.mode(spec.mode.base_name)),
        )
    others = [dtype for dtype in spec.mode.dtypes or spec.backend.dtypes if dtype != spec.dtype]
    for dtype in others[:1] if spec.dtype == "float32" else others[-1:]:
        yield f"dtype {dtype}", attempt.with_spec(dtype=dtype)


def _with_ops(attempt: Attempt, ops: list[str]) -> Attempt:
    return attempt.with_arguments(compilation_config={"custom_ops": ops})


def _ops_off(attempt: Attempt, facts: EngineFacts, off: Sequence[str]) -> Attempt:
    return _with_ops(attempt, ["none", *(f"+{name}" for name in facts.custom_ops if name not in off)])


def _passes_off(attempt: Attempt, off: Sequence[str]) -> Attempt:
    return attempt.with_arguments(compilation_config={"pass_config": dict.fromkeys(off, False)})


def _without(attempt: Attempt, feature: Feature) -> Attempt:
    setup = attempt.spec.setup
    attempt = attempt.with_spec(
        setup=replace(setup, features=tuple(each for each in setup.features if each != feature))
    )
    unusable = {"adapter": "lora" in feature.needs, "embeddings": "prompt-embeddings" in feature.needs}
    cleared = {name: None for name in unusable if unusable[name]}
    for index, batch in enumerate(attempt.batches):
        requests = [replace(each, **cleared) if isinstance(each, Request) else each for each in batch.requests]  # type: ignore[arg-type]
        attempt = attempt.with_requests(index, requests)
    return attempt
