"""Draws schedules with Hypothesis, and shrinks one that fails."""

from __future__ import annotations

import random
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import Crash, Nonconformance, Outcome, looking_into
from vllm_conformance.core.traffic import Request
from vllm_conformance.workloads.builder import Workloads
from vllm_conformance.workloads.rush import kinds_in
from vllm_conformance.workloads.schedules import write_schedule

# Each attempt is a run of the engine, and after a crash a boot too.
SHRINK_ATTEMPTS = 150


def explore(
    workloads: Workloads,
    examples: int,
    check: Callable[[list[Request]], None],
    known: Callable[[Outcome, set[str]], object] = lambda failure, kinds: None,
) -> None:
    """`known` says whether a failure, with these kinds of traffic, is one to go on past."""
    import hypothesis

    chunk = workloads.edges().get("prefill chunk", workloads.reach)
    failures: list[tuple[list[Request], Nonconformance | Crash]] = []
    verdicts: dict[tuple[Request, ...], bool] = {}
    budget = SHRINK_ATTEMPTS

    def fails(requests: list[Request]) -> bool:
        nonlocal budget
        if tuple(requests) not in verdicts:
            budget -= bool(failures)
            if budget < 0:
                return False
            try:
                # A crashed engine is booted anew, so that the next schedule is not blamed for this one.
                with looking_into(failures[-1][1]) if failures else nullcontext():
                    check(requests)
            except (Nonconformance, Crash) as failure:
                if known(failure, kinds_in(requests, chunk)):
                    evidence.note(f"went on past a known failure: {failure.record.clause}")
                else:
                    failures.append((requests, failure))
            verdicts[tuple(requests)] = bool(failures) and failures[-1][0] is requests
        return verdicts[tuple(requests)]

    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    try:
        smallest = hypothesis.find(
            _schedules(workloads), fails, settings=settings, random=random.Random(workloads.between(0, 2**30))
        )
    except hypothesis.errors.NoSuchExample:
        evidence.measure("schedules", len(verdicts))
        return
    # The attempts can run out before Hypothesis has dropped the bystanders.
    budget = len(smallest)
    for row in reversed(range(len(smallest))):
        if (fewer := smallest[:row] + smallest[row + 1 :]) and fails(fewer):
            smallest = fewer
    failure = next(failure for requests, failure in failures if requests == smallest)
    saved = write_schedule(smallest)
    raise failure.amended(f"Shrunk to {len(smallest)} requests; run them with --replay {saved}")


def _schedules(workloads: Workloads) -> Any:
    from hypothesis import strategies as st

    # Prompts are cut from a few texts, so that some share a prefix.
    longest = min(300, workloads.reach - 20)
    texts = [workloads.tokens(longest) for _ in range(3)]
    near_edges = [edge + step for edge in workloads.edges().values() for step in (-4, 0, 1) if 4 < edge < longest]
    lengths = st.integers(1, 24) | st.sampled_from(near_edges or [longest])
    token = st.sampled_from(texts[0][:16])
    sampled = {
        "top_k": st.integers(1, 30),
        "top_p": st.sampled_from([0.9, 0.5, 0.1]),
        **({"seed": st.integers(0, 9)} if workloads.allows("seeds") else {}),
    }
    optional = {
        "arrives": st.integers(0, 12),
        "abort_after": st.integers(1, 8),
        "repetition_penalty": st.sampled_from([1.3, 2.0, 0.7]),
        "presence_penalty": st.sampled_from([1.0, -2.0]),
        "frequency_penalty": st.sampled_from([1.0, -1.0]),
        "logit_bias": st.tuples(st.tuples(token, st.sampled_from([5.0, -5.0]))),
        **{name: st.integers(1, most) for name, most in workloads.logprobs(prompt=True).items() if most},
    }
    sampled = {name: values for name, values in sampled.items() if workloads.takes(name)}
    optional = {name: values for name, values in optional.items() if workloads.takes(name)}
    temperature = {"temperature": st.sampled_from([1.0, 0.5, 2.0])}
    request = st.builds(
        lambda text, length, max_tokens, common, sampling: Request(text[:length], max_tokens, **common, **sampling),
        st.sampled_from(texts),
        lengths,
        st.integers(1, 20),
        st.fixed_dictionaries({}, optional=optional),
        st.just({}) | st.fixed_dictionaries(temperature, optional=sampled),
    )
    return st.lists(request, min_size=1, max_size=12)
