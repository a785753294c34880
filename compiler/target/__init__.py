"""The chip that a plan is compiled for."""

from compiler.target.chip import Chip
from compiler.target.file import save_chip
from compiler.target.loading import DEFAULT_CHIP, load_chip
from compiler.target.names import preset_names

__all__ = ["DEFAULT_CHIP", "Chip", "load_chip", "preset_names", "save_chip"]
