"""Nemotron-H's expert update tests each layer's class, so it skips every layer that torch.compile wraps.

Needs only vLLM. Exits 1 when the fault shows. The layer is left empty, so that any platform can run this.
"""

import sys
from types import SimpleNamespace

import torch
from vllm.model_executor.models.nemotron_h import NemotronHForCausalLM, NemotronHMoEDecoderLayer

experts = {}
for name, wrap in (("plain", lambda layer: layer), ("wrapped", torch.compile)):
    layer = NemotronHMoEDecoderLayer.__new__(NemotronHMoEDecoderLayer)
    torch.nn.Module.__init__(layer)
    layer.mixer = SimpleNamespace(n_physical_experts=4, experts=SimpleNamespace(update_expert_map=lambda: None))
    model = SimpleNamespace(
        num_local_physical_experts=4, num_logical_experts=4, model=SimpleNamespace(layers=[wrap(layer)])
    )
    NemotronHForCausalLM.update_physical_experts_metadata(model, 8, 4)
    experts[name] = layer.mixer.n_physical_experts
print(f"experts after an update from 4 to 8: {experts}")
sys.exit(int(experts["plain"] != experts["wrapped"]))
