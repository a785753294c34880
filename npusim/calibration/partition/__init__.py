"""Fitting the partition cost model to the simulator, and judging it on workloads that the fit never saw."""
