"""From what a user names, and their overrides, to a chip."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from compiler.errors import ChipError
from compiler.files import PathLike
from compiler.target.chip import Chip
from compiler.target.file import read_chip_file
from compiler.target.names import differences, exact_preset, nearest_preset, preset, preset_named
from compiler.target.values import Values, changed, chip_of, values_of

DEFAULT_CHIP = "Ascend910B2"


def load_chip(soc: PathLike | Chip = DEFAULT_CHIP, overrides: Mapping[str, Any] | None = None) -> Chip:
    """A preset, a chip file, a CANN platform file or a chip, with values overridden by dotted key."""
    if not isinstance(soc, str | os.PathLike | Chip):
        raise ChipError(f"The chip must be a name such as '{DEFAULT_CHIP}' or a file's path, not {soc!r}.")
    base: str | None
    if isinstance(soc, Chip) or not _is_file(name := os.fspath(soc)):
        chip = soc if isinstance(soc, Chip) else preset(preset_named(name))
        if not overrides:
            return chip
        values, base = values_of(chip), exact_preset(chip.name)
    else:
        values, base = _read(name)
    chip = chip_of(changed(values, overrides or {}))
    return replace(chip, overridden=differences(values_of(chip), base or nearest_preset(values)))


def _is_file(name: str) -> bool:
    looks_like_path = name.lower().endswith((".toml", ".ini")) or os.path.basename(name) != name
    return looks_like_path or (not exact_preset(name) and os.path.isfile(name))


def _read(path: str) -> tuple[Values, str | None]:
    from compiler.target.platform import read_platform_file

    try:
        values, base = (read_platform_file if path.lower().endswith(".ini") else read_chip_file)(path)
        chip_of(values)
    except ChipError as error:
        raise ChipError(f"In the chip file '{path}': {error}") from None
    return values, base
