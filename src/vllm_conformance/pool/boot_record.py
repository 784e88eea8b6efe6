"""A boot's line in the report: what the engine was given, what it made of that, and what the suite changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm_conformance.core.facts import EngineFacts
from vllm_conformance.core.secrets import shown
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.pool.running import Running
from vllm_conformance.specs.purposes import set_by_suite


def boot_record(
    running: Running, checkpoint: Checkpoint, arguments: Mapping[str, Any], facts: EngineFacts | None
) -> dict[str, Any]:
    """`facts` is None for an engine that did not boot."""
    spec, driver = running.spec, running.driver.name
    return {
        **running.line("boot"),
        "features": [feature.name for feature in spec.setup.features],
        "driver": driver,
        "task": checkpoint.task,
        "designs": checkpoint.designs,
        "arguments": shown("", {**arguments, **(spec.server_arguments if driver == "server" else {})}),
        "variables": running.variables,
        "set": set_by_suite(spec, arguments, running.variables),
        "resolved": facts.resolved() if facts else None,
        "changes": facts.changes if facts else None,
    }
