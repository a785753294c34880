"""Collectives as steps of transfers over a system's links, by the algorithm that HCCL would pick."""

from compiler.timing.collectives.choice import lower
from compiler.timing.collectives.estimate import estimate_us
from compiler.timing.collectives.program import KINDS, Collective, CollectiveProgram

__all__ = ["KINDS", "Collective", "CollectiveProgram", "estimate_us", "lower"]
