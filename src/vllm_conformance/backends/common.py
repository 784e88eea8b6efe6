"""The probes and proofs that the built-in declarations share."""

from __future__ import annotations

from vllm_conformance.backends.declaration import Proof

DYNAMO = "vllm_conformance.probes.dynamo:Dynamo"
VLLM_DYNAMO = "vllm_conformance.probes.vllm_dynamo:VllmDynamo"
INDUCTOR = "vllm_conformance.probes.inductor:Inductor"
TRITON = "vllm_conformance.probes.triton_jit:TritonJit"
GRAPHS = "vllm_conformance.probes.graphs:DeviceGraphs"

ANY_GRAPH = ("whole-graph", "graph-pieces")

UNCOMPILED = Proof(any_of=("python-layers",), none_of=ANY_GRAPH)
RAN_INDUCTOR = Proof(any_of=("inductor",), none_of=("python-layers",))
# vLLM replays whole graphs or pieces, as the attention backend allows.
REPLAYED = Proof(any_of=ANY_GRAPH, none_of=("python-layers",))
REPLAYED_PIECES = Proof(any_of=("graph-pieces",), none_of=("python-layers",))
# One-token prompts look like a decode step to vLLM, which may then replay a whole graph.
COMPILED_PREFILL = Proof(any_of=("compiled-model", "whole-graph"), none_of=("python-layers",))
