"""What is known of each fault without planting it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

FAULTS = {}
# For tests of the harness; they are not counted as faults.
HARNESS_PLANTS = {}
# In place of a mode: the fault is planted in the front end of a server that is already running.
ENDPOINT = "endpoint"
CATCHES = ("fail", "crash", "timeout", "blocked")


@dataclass(frozen=True)
class Fault:
    name: str
    # Shared by the variants of one fault.
    mechanism: str
    plant: Callable[[], None]
    # Each of these requirements must catch it.
    caught_by: tuple[str, ...]
    # A thread of vllm-project/vllm, unless a repository is named.
    public_case: str = ""
    model: str = "llama"
    mode: str = "eager"
    statuses: tuple[str, ...] = CATCHES
    # What is planted in the run that must pass.
    control: str = ""


def fault(name, *caught_by, **details):
    """Declare a fault. The function plants it, and its docstring is the mechanism."""

    def register(plant):
        FAULTS[name] = Fault(name, plant.__doc__, plant, caught_by, **details)
        return plant

    return register


def variant(name, parameter, *caught_by, **details):
    """Declare one of several faults that share a mechanism; the function gets `parameter`."""

    def register(plant):
        FAULTS[name] = Fault(name, plant.__doc__, partial(plant, parameter), caught_by, **details)
        return plant

    return register


def harness_plant(name):
    def register(plant):
        HARNESS_PLANTS[name] = plant
        return plant

    return register


def both_forms(requirement):
    return f"{requirement}-logprobs", f"{requirement}-tokens"
