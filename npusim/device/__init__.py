"""The SimPy model of the chip. Time passes only here."""

from npusim.device.device import Deadlock, Device

__all__ = ["Deadlock", "Device"]
