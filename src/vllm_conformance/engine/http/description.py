"""What a server says about itself, on the routes that do not generate."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from vllm_conformance.core.errors import UsageError
from vllm_conformance.engine.http.client import Client


@dataclass(frozen=True)
class ServedModel:
    name: str
    # The folder or hub id that the server loaded.
    root: str
    max_length: int | None


def served_models(client: Client) -> list[ServedModel]:
    try:
        cards = json.loads(client.fetch("/v1/models") or "")["data"]
        # An adapter has a parent.
        models = [
            ServedModel(each["id"], each.get("root") or "", each.get("max_model_len"))
            for each in cards
            if not each.get("parent")
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        models = []
    if not models:
        raise UsageError(
            f"the server at {client.url} lists no model at /v1/models; is it vLLM, and has it finished booting?"
        )
    return models


def field_of(client: Client, path: str, name: str, body: dict[str, Any] | None = None) -> Any:
    """One field of what a route says; None if a gateway hides the route."""
    try:
        return json.loads(client.fetch(path, body) or "")[name]
    except (ValueError, LookupError, TypeError):
        return None


def metrics(client: Client) -> dict[str, float]:
    """vLLM's counters and gauges, summed over their labels. NAME@N is data-parallel rank N's part of the tokens."""
    sums: Counter[str] = Counter()
    for sample in _samples(client):
        sums[sample.name.removesuffix("_total")] += sample.value
        if sample.name == "vllm:generation_tokens_total":
            sums[f"vllm:generation_tokens@{sample.labels.get('engine', 0)}"] += sample.value
    return dict(sums)


def parallel_settings(client: Client) -> dict[str, Any]:
    """Only a server in development mode shows them."""
    config = field_of(client, "/server_info?config_format=json", "vllm_config")
    return dict(config.get("parallel_config", {})) if isinstance(config, dict) else {}


def cache_settings(client: Client) -> dict[str, str]:
    return next((sample.labels for sample in _samples(client) if sample.name == "vllm:cache_config_info"), {})


def _samples(client: Client) -> Iterator[Any]:
    lines = (line for line in (client.fetch("/metrics") or "").splitlines() if line.startswith("vllm:"))
    for family in text_string_to_metric_families("\n".join(line for line in lines if "_bucket{" not in line)):
        yield from family.samples
