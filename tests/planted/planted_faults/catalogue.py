"""What is known of each fault, without planting it."""

from collections.abc import Callable
from dataclasses import dataclass

FAULTS = {}


@dataclass(frozen=True)
class Fault:
    name: str
    mechanism: str
    plant: Callable[[], None]
    caught_by: tuple[str, ...]


def fault(name, *caught_by):
    def register(plant):
        FAULTS[name] = Fault(name, plant.__doc__, plant, caught_by)
        return plant

    return register
