"""A request at or past a limit is served right or refused, and its neighbours do not notice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import EngineFailure, Nonconformance
from vllm_conformance.core.traffic import REFUSED, Edge, Request, Run
from vllm_conformance.oracle.assertions import assert_served_right, require, require_none
from vllm_conformance.oracle.reference import Reference


def assert_edges_handled(
    serve: Callable[[list[Request]], Run], reference: Reference, edges: Sequence[Edge], neighbours: Sequence[Request]
) -> None:
    wrong: dict[str, str] = {}
    for edge in edges:
        try:
            run = serve([*neighbours, replace(edge.request, arrives=2)])
        except EngineFailure as failure:
            raise failure.amended(f"The request had {edge.what}.", culprits=(edge.what,)) from None
        own = [done for done in run.completions if done.row == len(neighbours)]
        assert_served_right(reference.audit(replace(run, completions=run.completions[: len(neighbours)])))
        try:
            # That no answer could be right may come out only once the request is under way.
            if all(done.finish_reason in (REFUSED, "" if edge.meant else "error") for done in own):
                require(not edge.must_be_served, "It was refused, though it is within the limits.")
                evidence.note(f"refused: {edge.what}")
            elif edge.meant:
                assert_served_right(reference.audit(Run(tuple(replace(done, request=edge.meant) for done in own), ())))
            else:
                require(False, f"No answer could be right, and it got the tokens {own[0].tokens}.")
        except Nonconformance as failure:
            wrong[edge.what] = " ".join([failure.record.clause, *failure.details])
    require_none(
        wrong, "A request was neither served right nor refused", *(f"{what}: {how}" for what, how in wrong.items())
    )
