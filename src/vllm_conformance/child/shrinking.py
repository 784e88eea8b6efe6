from typing import Any


def shrunk(config: Any, defaults: Any) -> Any:
    raise NotImplementedError


EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
