"""The chip that a plan is compiled for."""

from compiler.target.chip import Chip
from compiler.target.chips import CHIPS, DEFAULT_CHIP, load_chip
from compiler.target.names import preset_names

__all__ = ["CHIPS", "DEFAULT_CHIP", "Chip", "load_chip", "preset_names"]
