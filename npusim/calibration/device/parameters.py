"""What calibration fits: a chip's timing, and what measuring adds to it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from compiler.target import Chip
from compiler.target.chip import Measurement, Timing

BOUNDS = {
    "kernel_start_us": (0.1, 20),
    "cube_start_us": (0.05, 30),
    "setup_us": (0.02, 20),
    "setup_core_us": (0.001, 0.5),
    "mixed_setup_us": (0.05, 10),
    "core_start_us": (0.002, 0.5),
    "kernel_gap_us": (0.05, 5),
    "graph_start_us": (5, 300),
    "dram_efficiency": (0.3, 1),
    "dram_turnaround_share": (0.01, 2),
    "dram_burst_bytes": (1, 512),
    "l2_efficiency": (0.2, 1),
    "load_latency_cycles": (40, 2000),
    "cube_port_efficiency": (0.1, 1),
    "vector_port_efficiency": (0.1, 1),
    "store_port_efficiency": (0.1, 1),
    "core_dram_gb_s": (4, 400),
    "burst_cycles": (0.1, 40),
    "unaligned_burst_cycles": (0.2, 60),
    "cube_cycles_per_step": (1, 1.12),
    "mte1_efficiency": (0.25, 1),
    "im2col_efficiency": (0.1, 1),
    "pixel_cycles": (0.1, 8),
    "vector_issue_cycles": (5, 200),
    "unary_cycles": (0.5, 2),
    "binary_cycles": (0.5, 4),
    "exp_cycles": (1, 8),
    "reduce_cycles": (1, 64),
    "shuffle_cycles": (0.5, 30),
    "blocking_share": (0.03, 2),
    "window_cycles": (0.5, 100),
    "gather_cycles": (4, 300),
    "sort_cycles": (4, 300),
    "scalar_cycles": (2, 40),
    "mask_cycles": (100, 30000),
    "page_cycles": (20, 3000),
    "aicpu_operation_ns": (0.05, 20),
    "profiler_us": (0.02, 5),
    "profiler_cube_us": (0.02, 10),
    "repeated_start_share": (0.1, 1),
    "in_model_hit_share": (0.02, 1),
    "in_model_partial_share": (0.02, 1),
}
"""The parameters that are fitted, each within its physical limits."""
BARRIER = "barrier_us"
BARRIER_BOUNDS = (0.1, 30)
"""Only launches of several stages tell it from a kernel's start, so it is fitted only where they were measured."""
ASCENDING = ("unary_cycles", "binary_cycles", "exp_cycles")
"""No Vector unit takes longer over one of these than over the next."""


class Parameters(NamedTuple):
    timing: Timing = Timing()
    measurement: Measurement = Measurement()

    @staticmethod
    def of(chip: Chip) -> Parameters:
        return Parameters(chip.timing, chip.measurement)

    def on(self, chip: Chip) -> Chip:
        return replace(chip, timing=self.timing, measurement=self.measurement, stale_fit=False)

    def value(self, name: str) -> float:
        return float(getattr(getattr(self, section_of(name)), name))

    def changed(self, values: Mapping[str, float]) -> Parameters:
        own = {section: {n: v for n, v in values.items() if section_of(n) == section} for section in self._fields}
        return Parameters(replace(self.timing, **own["timing"]), replace(self.measurement, **own["measurement"]))


def section_of(name: str) -> str:
    return "measurement" if name in Measurement.__struct_fields__ else "timing"
