"""Features that spread an engine over devices, or move its cache. Checks know this module as `deployments`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vllm_conformance.backends.declaration import Capability
from vllm_conformance.core.facts import EngineFacts
from vllm_conformance.core.traffic import Run
from vllm_conformance.planning.features import Arguments, Feature, PlainEngine

LOADED_TOKENS = "vllm:external_prefix_cache_hits"


def _spans(facts: EngineFacts, kind: str, size: int) -> bool:
    # A worker that hides its layers may drive all devices itself, and then shows no group.
    seen = [{"tensor": rank.tensor_parallel_size, **rank.groups} for rank in facts.ranks if rank.dtype]
    return facts.parallel.get(kind) == size and all(groups.get(kind, size) == size for groups in seen)


def _split(name: str, kind: str, size: int, capability: Capability, devices: int | None = None) -> Feature:
    return Feature(
        name,
        {f"{kind.replace('-', '_')}_parallel_size": size},
        took_effect=lambda facts: _spans(facts, kind, size),
        needs=(capability,),
        optional=kind != "tensor",
        devices=devices or size,
    )


TWO_RANKS = _split("tp2", "tensor", 2, "tensor-parallel")
FOUR_RANKS = _split("tp4", "tensor", 4, "tensor-parallel")
TWO_STAGES = _split("pp2", "pipeline", 2, "pipeline-parallel")
# Only a server has replicas, and only in development mode does it say how it is split.
TWO_REPLICAS = replace(_split("dp2", "data", 2, "data-parallel"), env={"VLLM_SERVER_DEV_MODE": "1"})
SPLIT_DECODE = _split("dcp2", "decode-context", 2, "context-parallel", devices=1)
SPLIT_PREFILL = _split("pcp2", "prefill-context", 2, "context-parallel")
SPLIT_EXPERTS = Feature(
    "ep",
    {"enable_expert_parallel": True},
    took_effect=lambda facts: _spans(facts, "expert", facts.parallel.get("expert", 0)),
    needs=("expert-parallel",),
    optional=True,
)
RAY = Feature(
    "ray",
    {"distributed_executor_backend": "ray"},
    took_effect=lambda facts: "Ray" in facts.executor,
    optional=True,
    # Ray then joins no cluster that is running, and takes 127.0.0.1 for its address, as it does on a laptop.
    env={"RAY_ADDRESS": "local", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"},
    module="ray",
)


def connector_in(arguments: Mapping[str, object]) -> str:
    config = arguments.get("kv_transfer_config")
    return str(config.get("kv_connector") or "") if isinstance(config, Mapping) else ""


def _connector(plain: PlainEngine) -> Arguments:
    """The user's own, or the one that keeps blocks in files."""
    if connector_in(plain.chosen):
        return {}
    folder = {"shared_storage_path": plain.reference.new_folder()}
    config = {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": folder}
    return {"kv_transfer_config": config | {"kv_load_failure_policy": "recompute"}}


def _loaded(runs: Sequence[Run]) -> bool:
    return any(run.counters.get(LOADED_TOKENS) for run in runs)


CONNECTOR = Feature(
    "connector",
    _connector,
    took_effect=lambda facts: facts.connector not in ("", "NoneType"),
    needs=("kv-connector",),
    shows_in=_loaded,
    optional=True,
)
# The two engines of a hand-over run at once, so each needs a device, and NIXL a port.
HAND_OVER = replace(CONNECTOR, name="hand-over", env={"VLLM_NIXL_SIDE_CHANNEL_PORT": "{port}"}, devices=2)
OFFLOADING = replace(
    CONNECTOR,
    name="offloading",
    engine_args={
        "kv_transfer_config": {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"cpu_bytes_to_use": 2**28},
        }
    },
)
SLEEP = Feature(
    "sleep", {"enable_sleep_mode": True}, took_effect=lambda facts: facts.can_sleep, needs=("sleep",), optional=True
)
