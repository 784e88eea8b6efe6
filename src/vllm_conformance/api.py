"""All that a check may import."""

from vllm_conformance.core.errors import EngineFailure, Unsupported
from vllm_conformance.core.evidence import measure, note, witness
from vllm_conformance.core.traffic import Request
from vllm_conformance.oracle.agreement import assert_agrees_with_baseline, assert_seeds_repeat
from vllm_conformance.oracle.assertions import (
    assert_distributed_right,
    assert_each_distributed_right,
    assert_logprobs_match,
    assert_served_right,
    pooled_tally,
    require,
    witness_exposes,
)
from vllm_conformance.oracle.processing import Mistake
from vllm_conformance.oracle.proofs import assert_mode_ran
from vllm_conformance.planning import built_in_features as features
from vllm_conformance.planning.features import Feature, Setup
from vllm_conformance.planning.requirements import Stage, requirement
from vllm_conformance.reference.protocol import RoundKeysAndValues
from vllm_conformance.scan import scan_paths
from vllm_conformance.workloads.builder import FORMS
from vllm_conformance.workloads.exploration import explore
from vllm_conformance.workloads.schedules import read_schedule

__all__ = [
    "FORMS",
    "EngineFailure",
    "Feature",
    "Mistake",
    "Request",
    "RoundKeysAndValues",
    "Setup",
    "Stage",
    "Unsupported",
    "assert_agrees_with_baseline",
    "assert_distributed_right",
    "assert_each_distributed_right",
    "assert_logprobs_match",
    "assert_mode_ran",
    "assert_seeds_repeat",
    "assert_served_right",
    "explore",
    "features",
    "measure",
    "note",
    "pooled_tally",
    "read_schedule",
    "require",
    "requirement",
    "scan_paths",
    "witness",
    "witness_exposes",
]
