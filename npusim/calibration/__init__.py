"""Fitting: the chip to measured profiles, and the partition cost model to the simulator."""
