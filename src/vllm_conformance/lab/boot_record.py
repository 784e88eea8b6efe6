"""A boot's line in the report: what the engine was given, what it made of that, and what the suite changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm_conformance.engine.environment import is_secret
from vllm_conformance.engine.facts import EngineFacts
from vllm_conformance.lab.spec import EngineSpec

WITHHELD = "(withheld)"


def boot_record(spec: EngineSpec, task: str, arguments: Mapping[str, Any], facts: EngineFacts | None) -> dict[str, Any]:
    """`facts` is None for an engine that did not boot."""
    return {
        "type": "boot",
        "cell": spec.cell,
        "setup": spec.setup.name,
        "features": [feature.name for feature in spec.setup.features],
        "driver": spec.driver.name,
        "task": task,
        "arguments": shown("", arguments),
        "resolved": facts.resolved() if facts else None,
        "changes": facts.changes if facts else None,
    }


def shown(name: str, value: object) -> Any:
    """An argument as JSON, less anything that looks like a secret."""
    if isinstance(value, Mapping) and not is_secret(name, ""):
        return {str(key): shown(str(key), each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [shown(name, each) for each in value]
    if value is None or isinstance(value, int | float):
        return value
    return WITHHELD if is_secret(name, str(value)) else str(value)
