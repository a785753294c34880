"""Chips of format version 1, as chip files and plans hold them, in today's terms.

In version 1, `cores.split` also chose all that `library` does. It has an early form, known by its key
`timing.cores_to_fill_dram`. Its L2 bandwidth counted reads alone, and its timing was fitted to kernels and prices
that have since changed.
"""

from collections.abc import Mapping
from typing import Any

from compiler.errors import ChipError
from compiler.target.chip import Chip, Library
from compiler.target.names import nearest_preset, preset
from compiler.target.values import Values, flattened, given_values, key_spelling, quantity, struct_of, values_of

_CORES_TO_FILL, _CORE_PULL, _DRAM = "timing.cores_to_fill_dram", "timing.core_dram_gb_s", "dram.bandwidth_gb_s"
_L2, _L2_EFFICIENCY = "l2.bandwidth_gb_s", "timing.l2_efficiency"
_MOVED = {
    f"timing.{name}": f"measurement.{name}"
    for name in ("profiler_us", "timer_gap_us", "in_model_hit_share", "in_model_partial_share")
}
_L2_WITH_WRITES = {2002: 2.0, 2201: 7000 / 5200, 3002: 1.5, 3510: 7000 / 5200}
"""By architecture: the bandwidth of reads and writes together, over that of reads."""


def from_version_1(table: Values, base: Chip | None) -> Values:
    values = {_MOVED.get(key_spelling(key), key): value for key, value in table.items()}
    if split := [value for key, value in values.items() if key_spelling(key) == "cores.split"]:
        values = {f"library.{name}": split[0] for name in Library.__struct_fields__} | values
    spelling = next((key for key in values if key_spelling(key) == _CORES_TO_FILL), None)
    if spelling is None:
        return values
    cores = values.pop(spelling)
    start = values_of(base) if base else {}
    given = given_values(start, values, Chip)
    if _CORE_PULL in given:
        raise ChipError(f"{_CORES_TO_FILL} is an older way to give {_CORE_PULL}. Keep one.")
    if _DRAM in start | given:
        usual_cores = start[_DRAM] / start[_CORE_PULL] if base else None
        cores = quantity(_CORES_TO_FILL, str(cores), usual_cores).amount
        given[_CORE_PULL] = min(1e12, (start | given)[_DRAM] / (cores or 1e-12))
    return given if base else _from_the_early_form(given)


def saved_chip(table: Mapping[str, Any]) -> Chip:
    """A chip as a plan or a run of any release holds it."""
    values = flattened(table)
    overridden = tuple(values.pop("overridden", ()))
    values = from_version_1(values, None)
    return struct_of(values | {"overridden": [key for key in overridden if key in values]}, Chip)


def _from_the_early_form(values: Values) -> Values:
    """L2 sustains what it did. Values that did not exist yet are today's for the chip that is most like it."""
    like = values_of(preset(nearest_preset(values)))
    later = {key: value for key, value in like.items() if key.startswith(("timing.", "measurement.", "features."))}
    values = later | values | {"stale_fit": True}
    if _L2 in values:
        factor = _L2_WITH_WRITES.get(values.get("architecture", 0), 1.0)
        values[_L2] *= factor
        values[_L2_EFFICIENCY] /= factor
    return values
