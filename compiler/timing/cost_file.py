"""Cost files: coefficients, and the chip that they were fitted for. Each architecture ships with one."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from compiler.errors import FileError
from compiler.files import PathLike, write_file
from compiler.files.toml import read_versioned, toml_text
from compiler.target import Chip
from compiler.target.values import flattened, nested, values_of
from compiler.timing.formula import Coefficients, Factor

FORMAT_VERSION = 2
COST_FILE = "a cost file"
PRESETS = Path(__file__).with_name("presets")
_REMEDY = "Make one with `npusim calibrate partition -o COST.toml`."
_NOT_COMPARED = ("name", "family", "timing.", "measurement.", "host.", "dma.", "dram.size_bytes", "dram.usable_bytes")
_SHOWN = 3
_PRICES_OF_VERSION_1 = """
    launch_us cube_launch_us core_launch_us setup_us core_setup_us aicpu_launch_us gap_us event_us barrier_us
    cube cube_issue_cycles feed im2col feed_issue_cycles drain unary binary exp divide reduce shuffle gather window sort
    vector_issue_cycles scalar_cycles aicpu_operation_ns l1_port ub_port store_port burst_cycles unaligned_burst_cycles
    transfer_issue_cycles cores_to_fill_dram load_latency_cycles miss_latency_cycles store_latency_cycles l2 dram
    dram_burst_bytes turnaround write_back flag_cycles
"""


class CostFile(NamedTuple):
    coefficients: Coefficients
    chip: dict[str, Any]
    """By dotted key; empty if the file does not say."""


def coefficients_for(chip: Chip, path: PathLike | None = None) -> tuple[Coefficients, str | None]:
    """Those of the file, or else the chip's shipped ones; and a warning if the file was fitted for another chip."""
    if path is None:
        return _shipped(chip.architecture), None
    coefficients, fitted = read_cost_file(path)
    values = chip_values(chip)
    keys = [key for key in values if key in fitted and not key.startswith(_NOT_COMPARED)]
    name = fitted.get("name", chip.name)
    if changed := [key for key in keys if fitted[key] != values[key]]:
        which = f"{name}, not {chip.name}" if name != chip.name else f"{name} with another {_listed(changed)}"
        return coefficients, f"The cost model '{path}' was fitted for {which}. Calibrate it again for this chip."
    return coefficients, None


def chip_values(chip: Chip) -> dict[str, Any]:
    return {key: value for key, value in values_of(chip).items() if key != "overridden"}


def read_cost_file(path: PathLike) -> CostFile:
    version, document = read_versioned(path, FORMAT_VERSION)
    table, chip = document.get("coefficients"), document.get("chip", {})
    if not table or not isinstance(table, dict) or not isinstance(chip, dict):
        raise FileError(f"'{path}' is not a cost file, which has a format_version and [coefficients]. {_REMEDY}")
    table, chip = {key.strip().lower(): value for key, value in table.items()}, flattened(chip)
    try:
        coefficients = _from_version_1(table, chip) if version == 1 else msgspec.convert(table, Coefficients)
    except msgspec.ValidationError as error:
        raise FileError(f"'{path}' has a bad coefficient: {error}. Correct it, or calibrate again.") from None
    if version == 1:
        chip.pop("l2.bandwidth_gb_s", None)  # it counted reads alone
    return CostFile(coefficients, chip)


def write_cost_file(path: PathLike, coefficients: Coefficients, chip: Mapping[str, Any]) -> None:
    write_file(path, cost_text(coefficients, chip), COST_FILE)


def cost_text(coefficients: Coefficients, chip: Mapping[str, Any]) -> str:
    table = {name: float(f"{value:.5g}") for name, value in msgspec.structs.asdict(coefficients).items()}
    document = {"format_version": FORMAT_VERSION, "coefficients": table, "chip": nested(dict(chip))}
    return toml_text(document, "A partition cost model, fitted to npusim's simulator.")


def _from_version_1(table: dict[str, Any], chip: Mapping[str, Any]) -> Coefficients:
    """It also restated the chip's prices, which now come from the chip, and it scaled L2's nominal time."""
    prices = [(name, Factor, 0.0) for name in _PRICES_OF_VERSION_1.split()]
    old = msgspec.convert(table, msgspec.defstruct("Version1", prices, bases=(Coefficients,)))
    kept = {name: getattr(old, name) for name in Coefficients.__struct_fields__}
    if isinstance(efficiency := chip.get("timing.l2_efficiency"), int | float):
        kept |= {name: kept[name] * efficiency for name in ("l2_loads", "l2_stores")}
    return msgspec.convert(kept, Coefficients)


@cache
def _shipped(architecture: int) -> Coefficients:
    path = PRESETS / f"{architecture}.toml"
    table = tomllib.loads(path.read_text(encoding="utf-8"))["coefficients"] if path.is_file() else {}
    return msgspec.convert(table, Coefficients)


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:_SHOWN]) + (f" and {len(keys) - _SHOWN} more" if keys[_SHOWN:] else "")
