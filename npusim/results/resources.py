"""The chip's values behind each cause of time."""

from collections.abc import Mapping

from compiler.target import Chip
from compiler.target.names import nearest_preset, preset
from compiler.target.presets import fitted_keys
from compiler.target.values import values_of

RESOURCES = {
    "cube": ("clock_mhz",),
    "vector": ("core.vector_bytes_per_cycle",),
    "l1_feed": ("core.l0a_bytes_per_cycle", "core.l0b_bytes_per_cycle"),
    "port": tuple(f"core.{name}_port_bytes_per_cycle" for name in ("cube", "vector", "store")),
    "l2": ("l2.bandwidth_gb_s",),
    "dram": ("dram.bandwidth_gb_s", "timing.core_dram_gb_s"),
    "scalar": ("clock_mhz",),
}
"""More of these shortens that cause."""
_TIMING = {
    "cube": ("cube_cycles_per_step",),
    "vector": ("vector_issue_cycles", "unary_cycles", "binary_cycles", "exp_cycles", "reduce_cycles", "shuffle_cycles"),
    "l1_feed": ("mte1_efficiency", "im2col_efficiency"),
    "port": ("cube_port_efficiency", "vector_port_efficiency", "store_port_efficiency", "burst_cycles"),
    "l2": ("l2_efficiency",),
    "dram": ("dram_efficiency", "core_dram_gb_s"),
    "scalar": ("scalar_cycles",),
    "launch": ("kernel_start_us", "cube_start_us", "core_start_us", "kernel_gap_us"),
}
_LIMITING_SHARE = 0.2


def inherited(chip: Chip, causes_us: Mapping[str, float]) -> list[str]:
    """The values that were fitted to the chip from which this one was changed, and that price much of a run."""
    values = values_of(chip)
    base = preset(nearest_preset(values))
    fitted = {key: value for key, value in values_of(base).items() if key in fitted_keys(base.architecture)}
    least_us = _LIMITING_SHARE * sum(causes_us.values())
    limiting = sorted((cause for cause, us in causes_us.items() if us > least_us), key=lambda cause: -causes_us[cause])
    keys = (f"timing.{name}" for cause in limiting for name in _TIMING.get(cause, ()))
    return [key for key in keys if fitted.get(key) == values[key]]
