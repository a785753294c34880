"""The SimPy model of chips and their links. Time passes only here."""

from npusim.device.cluster import Cluster, Deadlock
from npusim.device.device import Device, Process
from npusim.device.timer import KernelTimer

__all__ = ["Cluster", "Deadlock", "Device", "KernelTimer", "Process"]
