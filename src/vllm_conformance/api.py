"""All that a check may import."""

from vllm_conformance.core.errors import EngineFailure, Unsupported
from vllm_conformance.core.evidence import measure, note, witness
from vllm_conformance.core.pooling import Pooled, PoolingRequest, PoolingRun
from vllm_conformance.core.traffic import REFUSED, Completion, Constraint, Images, Request, Run
from vllm_conformance.core.unsupported import Reason, ruled_out
from vllm_conformance.engine.http.calls import Call
from vllm_conformance.engine.http.routes import completions_of
from vllm_conformance.handles.combination import Combination
from vllm_conformance.models import audio
from vllm_conformance.oracle.agreement import (
    assert_agrees_with_baseline,
    assert_seeds_keep_repeating,
    assert_seeds_repeat,
    witness_first_tokens_differ,
)
from vllm_conformance.oracle.assertions import (
    assert_distributed_right,
    assert_each_distributed_right,
    assert_logprobs_match,
    assert_right_at_each_length,
    assert_served_right,
    pooled_tally,
    require,
    require_none,
    witness_exposes,
)
from vllm_conformance.oracle.beams import search_beams
from vllm_conformance.oracle.consistency import assert_agrees_with_itself
from vllm_conformance.oracle.drafts import assert_drafts_right, has_enough_drafts
from vllm_conformance.oracle.edges import assert_edges_handled
from vllm_conformance.oracle.grammar import breach
from vllm_conformance.oracle.operators import assert_operator_right
from vllm_conformance.oracle.processing import Mistake
from vllm_conformance.oracle.proofs import (
    assert_every_rank_served,
    assert_mode_ran,
    assert_nothing_compiled,
    assert_pooled_in_mode,
    repeated_layers,
)
from vllm_conformance.oracle.replies import assert_stream_joins, audit_replies, choices_of, text_of
from vllm_conformance.oracle.stalls import Timing, assert_no_stall
from vllm_conformance.oracle.text import is_text_of
from vllm_conformance.oracle.vectors import assert_vectors_match
from vllm_conformance.planning import built_in_features as features
from vllm_conformance.planning import combinations, compiler_options, deployments
from vllm_conformance.planning.features import Feature, Setup, ignored_option
from vllm_conformance.planning.requirements import Stage, for_models_that_are, requirement
from vllm_conformance.reference.protocol import RoundKeysAndValues
from vllm_conformance.scan import scan_paths
from vllm_conformance.workloads import edges
from vllm_conformance.workloads.bad_requests import bad_requests, odd_requests
from vllm_conformance.workloads.builder import FORMS
from vllm_conformance.workloads.exploration import explore
from vllm_conformance.workloads.filling import require_together, serve_together
from vllm_conformance.workloads.pictures import SIZES as IMAGE_SIZES
from vllm_conformance.workloads.scenes import scenes
from vllm_conformance.workloads.schedules import read_schedule
from vllm_conformance.workloads.schemas import keyword_groups, tempted

__all__ = [
    "FORMS",
    "IMAGE_SIZES",
    "REFUSED",
    "Call",
    "Combination",
    "Completion",
    "Constraint",
    "EngineFailure",
    "Feature",
    "Images",
    "Mistake",
    "Pooled",
    "PoolingRequest",
    "PoolingRun",
    "Reason",
    "Request",
    "RoundKeysAndValues",
    "Run",
    "Setup",
    "Stage",
    "Timing",
    "Unsupported",
    "assert_agrees_with_baseline",
    "assert_agrees_with_itself",
    "assert_distributed_right",
    "assert_drafts_right",
    "assert_each_distributed_right",
    "assert_edges_handled",
    "assert_every_rank_served",
    "assert_logprobs_match",
    "assert_mode_ran",
    "assert_no_stall",
    "assert_nothing_compiled",
    "assert_operator_right",
    "assert_pooled_in_mode",
    "assert_right_at_each_length",
    "assert_seeds_keep_repeating",
    "assert_seeds_repeat",
    "assert_served_right",
    "assert_stream_joins",
    "assert_vectors_match",
    "audio",
    "audit_replies",
    "bad_requests",
    "breach",
    "choices_of",
    "combinations",
    "compiler_options",
    "completions_of",
    "deployments",
    "edges",
    "explore",
    "features",
    "for_models_that_are",
    "has_enough_drafts",
    "ignored_option",
    "is_text_of",
    "keyword_groups",
    "measure",
    "note",
    "odd_requests",
    "pooled_tally",
    "read_schedule",
    "repeated_layers",
    "require",
    "require_none",
    "require_together",
    "requirement",
    "ruled_out",
    "scan_paths",
    "scenes",
    "search_beams",
    "serve_together",
    "tempted",
    "text_of",
    "witness",
    "witness_exposes",
    "witness_first_tokens_differ",
]
