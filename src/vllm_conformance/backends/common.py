"""The probes, proofs and settings that the built-in declarations share."""

from __future__ import annotations

from importlib.util import find_spec

from vllm_conformance.backends.declaration import Need, Proof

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

# For a worker that finds its process group through the environment.
RENDEZVOUS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "{port}"}
# vLLM demands this share of the device free at boot, even though the suite fixes the cache's size.
SMALL_MEMORY_SHARE = {"gpu_memory_utilization": 0.1}


def module_needed(name: str, what: str) -> Need:
    return Need(f"{what} (the module {name})", lambda: find_spec(name) is not None)
