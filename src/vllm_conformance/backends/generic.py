"""Any vLLM platform that has no declaration of its own."""

from __future__ import annotations

from vllm_conformance.backends.common import ANY_GRAPH, GRAPHS, RENDEZVOUS, TRITON, UNCOMPILED, VLLM_DYNAMO
from vllm_conformance.backends.declaration import Backend, Mode, Proof

# A platform that compiles in a way of its own fails this, rather than passing on no evidence.
COMPILED = Proof(any_of=("compiled-model", "dynamo", *ANY_GRAPH), none_of=("python-layers",))

GENERIC = Backend(
    name="generic",
    platforms=(),
    modes=(
        Mode("eager", UNCOMPILED, UNCOMPILED, {"enforce_eager": True}),
        Mode("compile", COMPILED, COMPILED, probes=(TRITON,)),
    ),
    default_mode="compile",
    baseline="eager",
    dtypes=("bfloat16",),
    probes=(VLLM_DYNAMO, GRAPHS),
    env=RENDEZVOUS,
    setup_hint="Install a vLLM platform plugin; it needs no declaration of its own.",
)
