"""Reading what was measured on real chips: the Ascend profiler's CSV files, and lists of whole-model latencies."""

from npusim.silicon.profiles.latencies import Latency, read_latencies
from npusim.silicon.profiles.reader import read_profile
from npusim.silicon.profiles.rows import Measurement, Operand, Profile, Row

__all__ = ["Latency", "Measurement", "Operand", "Profile", "Row", "read_latencies", "read_profile"]
