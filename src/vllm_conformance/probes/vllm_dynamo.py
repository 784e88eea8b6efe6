"""Dynamo, on a backend where vLLM itself compiles the model."""

from __future__ import annotations

from vllm_conformance.probes import Calls
from vllm_conformance.probes.compiled_model import compiled_model_signal
from vllm_conformance.probes.dynamo import Dynamo


class VllmDynamo(Dynamo):
    """Adds the signal "compiled-model", which graph replay hides from Dynamo's and Inductor's own."""

    def signals(self, calls: Calls) -> dict[str, int]:
        return super().signals(calls) | compiled_model_signal(calls)
