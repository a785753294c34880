"""Values by numpy, through the addresses and formats that a plan gives its tensors."""

from npusim.values.evaluation import PlanValues
from npusim.values.inputs import complete_inputs, read_inputs
from npusim.values.memory import Memory, require_room
from npusim.values.storage import pack, unpack

__all__ = [
    "Memory",
    "PlanValues",
    "complete_inputs",
    "pack",
    "read_inputs",
    "require_room",
    "unpack",
]
