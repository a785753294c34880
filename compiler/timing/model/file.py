"""Cost files: coefficients, and the chip that they were fitted for. Each architecture ships with one."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from compiler.errors import FileError
from compiler.files import FileKind, PathLike, read_toml, write_atomically
from compiler.target import Chip
from compiler.target.values import flattened, values_of
from compiler.timing.model.coefficients import Coefficients

FORMAT_VERSION = 1
COST_FILE = FileKind("a cost file", r"(?i)\[\s*coefficients\s*\]")
PRESETS = Path(__file__).with_name("presets")
_REMEDY = "Make one with `npusim calibrate partition -o COST.toml`."
_NOT_MODELLED = ("name", "family", "overridden", "host.", "dma.", "dram.size_bytes", "dram.usable_bytes")
_SHOWN = 3


class CostFile(NamedTuple):
    coefficients: Coefficients
    chip: dict[str, Any]
    """By dotted key; empty if the file does not say."""


def coefficients_for(chip: Chip, path: PathLike | None = None) -> tuple[Coefficients, str | None]:
    """Those of the file, or else the chip's shipped ones; and a warning if they were fitted for another chip."""
    if path is None:
        shipped = _shipped(chip.architecture)
        if shipped is None:
            return Coefficients(), f"No cost model ships for the architecture {chip.architecture}. {_REMEDY}"
        if changed := [key for key in chip.overridden if not key.startswith(_NOT_MODELLED)]:
            return shipped, f"The shipped cost model was fitted before {_listed(changed)} changed. {_REMEDY}"
        return shipped, None
    coefficients, fitted = read_cost_file(path)
    values = chip_values(chip)
    keys = [key for key in values if key in fitted and not key.startswith(_NOT_MODELLED)]
    name = fitted.get("name", chip.name)
    if changed := [key for key in keys if fitted[key] != values[key]]:
        which = f"{name}, not {chip.name}" if name != chip.name else f"an {name} with another {_listed(changed)}"
        return coefficients, f"The cost model '{path}' was fitted for {which}. Calibrate it again for this chip."
    return coefficients, None


def chip_values(chip: Chip) -> dict[str, Any]:
    return {key: value for key, value in values_of(chip).items() if key != "overridden"}


def read_cost_file(path: PathLike) -> CostFile:
    document = {key.strip().lower(): value for key, value in read_toml(path).items()}
    version, table, chip = document.get("format_version"), document.get("coefficients"), document.get("chip", {})
    if type(version) is int and version > FORMAT_VERSION:
        raise FileError(f"'{path}' has format version {version}, and this npusim reads {FORMAT_VERSION}. Upgrade it.")
    if version != FORMAT_VERSION or not isinstance(table, dict) or not isinstance(chip, dict):
        raise FileError(f"'{path}' is not a cost file, which has a format_version and [coefficients]. {_REMEDY}")
    try:
        coefficients = msgspec.convert({key.strip().lower(): value for key, value in table.items()}, Coefficients)
    except msgspec.ValidationError as error:
        raise FileError(f"'{path}' has a bad coefficient: {error}. Correct it, or calibrate again.") from None
    return CostFile(coefficients, flattened(chip))


def write_cost_file(path: PathLike, coefficients: Coefficients, chip: Mapping[str, Any]) -> None:
    import tomli_w

    table = {name: float(f"{value:.5g}") for name, value in msgspec.structs.asdict(coefficients).items()}
    document = {"format_version": FORMAT_VERSION, "coefficients": table, "chip": dict(chip)}
    heading = "# A partition cost model, fitted to npusim's simulator.\n"
    write_atomically(path, heading + tomli_w.dumps(document), COST_FILE)


@cache
def _shipped(architecture: int) -> Coefficients | None:
    path = PRESETS / f"{architecture}.toml"
    return read_cost_file(path).coefficients if path.is_file() else None


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:_SHOWN]) + (f" and {len(keys) - _SHOWN} more" if keys[_SHOWN:] else "")
