"""A loader for models that no checkpoint can be written for, as only vLLM knows their weights' names."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from vllm_conformance.core.errors import Crash
from vllm_conformance.core.places import Thrown
from vllm_conformance.models.child import weights
from vllm_conformance.models.recipes import SEEDED_WEIGHTS


@register_model_loader(SEEDED_WEIGHTS)
class SeededLoader(DummyModelLoader):
    """vLLM's own dummy weights are so small that every token is as likely as any other."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        try:
            weights.require_tiny(model)
        except ValueError as error:
            raise Crash("The model is too large.", str(error), thrown=(Thrown.of(error),)) from error
        super().load_weights(model, model_config)
        for name, weight in model.named_parameters():
            if weight.is_floating_point():
                with torch.no_grad():
                    weight.copy_(weights.by_shape(model_config.seed or 0, name, weight.shape))
