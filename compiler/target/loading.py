"""From what a user names, and their overrides, to a chip."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import msgspec

from compiler.errors import ChipError, suggestion
from compiler.target.chip import Chip
from compiler.target.presets import merged, preset_tables

DEFAULT_CHIP = "Ascend910B2"


def preset_names() -> list[str]:
    return list(preset_tables())


def load_chip(soc: str | PathLike[str] | Chip = DEFAULT_CHIP, overrides: Mapping[str, Any] | None = None) -> Chip:
    """A preset, a chip file or a chip, with values overridden by dotted key."""
    if isinstance(soc, Chip):
        table = msgspec.to_builtins(soc)
    else:
        names = {name.lower().removeprefix("ascend"): name for name in preset_tables()}
        if (name := names.get(str(soc).lower().removeprefix("ascend"))) is None:
            raise ChipError(f"There is no chip '{soc}'.{suggestion(str(soc), preset_tables())}")
        table = preset_tables()[name]
    for key, value in (overrides or {}).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        table = merged(table, {**value, "overridden": (*table.get("overridden", ()), key)})
    try:
        return msgspec.convert(table, Chip, strict=False)
    except msgspec.ValidationError as error:
        raise ChipError(f"The chip is not valid: {error}.") from None
