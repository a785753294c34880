"""Values by numpy, through the addresses and formats that a plan gives its tensors."""

from npusim.host.values.evaluation import PlanValues
from npusim.host.values.exchange import Exchange
from npusim.host.values.inputs import complete_inputs, read_inputs
from npusim.host.values.memory import Memory, require_room
from npusim.host.values.storage import pack, unpack

__all__ = [
    "Exchange",
    "Memory",
    "PlanValues",
    "complete_inputs",
    "pack",
    "read_inputs",
    "require_room",
    "unpack",
]
