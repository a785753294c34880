"""From what a user names, and their overrides, to a system: a preset, or a TOML file like a chip's."""

import os
import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from compiler.errors import ChipError, suggestion
from compiler.files import PathLike
from compiler.target.chip import Chip
from compiler.target.file import read_versioned
from compiler.target.presets import FOLDER
from compiler.target.system import System
from compiler.target.values import Values, flattened, given_values, struct_of, values_of

PREFIX = "system."
"""What marks a system's value among a chip's, as in `--set system.server.gb_s=2x`."""
FITTED = FOLDER / "fitted_systems.toml"
_ANY_CHIP = "PCIe"
_SHORT_NAMES = {"a2": "Atlas800A2", "a3": "Atlas800A3"}


class Preset(NamedTuple):
    system: System
    description: str
    families: tuple[str, ...]
    """The families of chip whose usual system it is."""


@cache
def system_presets(fitted: bool = True) -> dict[str, Preset]:
    found = tomllib.loads(FITTED.read_text(encoding="utf-8")) if fitted else {}
    presets: dict[str, Preset] = {}
    for name, table in tomllib.loads((FOLDER / "systems.toml").read_text(encoding="utf-8")).items():
        description, families, base = table.pop("description"), table.pop("families"), table.pop("base", None)
        values = values_of(presets[base].system) if base else {}
        values |= flattened(table) | flattened(found.get(name, {})) | {"name": name}
        presets[name] = Preset(struct_of(values, System), description, tuple(families))
    return presets


def split_overrides(overrides: Mapping[str, Any] | None) -> tuple[Values, Values]:
    """Those of the chip, and those of the system without their prefix."""
    values = flattened(overrides or {})
    own = {key: value for key, value in values.items() if not key.strip().lower().startswith(PREFIX)}
    return own, {key.strip()[len(PREFIX) :]: value for key, value in values.items() if key not in own}


def load_system(system: PathLike | System | None, chip: Chip, overrides: Mapping[str, Any] | None = None) -> System:
    """A preset, a system file or a system, by default the chip's usual one. The keys of `overrides` have no prefix."""
    if system is None:
        system = next((name for name, own in system_presets().items() if chip.family in own.families), _ANY_CHIP)
    if not isinstance(system, str | os.PathLike | System):
        raise ChipError(f"The system must be a name such as 'Atlas800A2' or a file's path, not {system!r}.")
    found = system if isinstance(system, System) else _named(os.fspath(system))
    return _changed(found, overrides) if overrides else found


def _changed(system: System, changes: Mapping[str, Any]) -> System:
    before = values_of(system)
    after = struct_of(before | given_values(before, changes, System), System)
    differing = [key for key, value in values_of(after).items() if key != "name" and value != before[key]]
    return replace(after, overridden=tuple(dict.fromkeys((*system.overridden, *differing))))


def _named(name: str) -> System:
    if preset := _preset(name):
        return preset
    if not (name.lower().endswith(".toml") or os.path.basename(name) != name or os.path.isfile(name)):
        raise _unknown(name)
    try:
        return _read(name)
    except ChipError as error:
        raise ChipError(f"In the system file '{name}': {error}") from None


def _read(path: str) -> System:
    table = {"name": Path(path).stem} | read_versioned(path)
    if (base := table.pop("base", None)) is not None:
        if not (preset := _preset(str(base))):
            raise _unknown(str(base))
        return _changed(preset, table)
    try:
        system = struct_of(given_values({}, table, System), System)
    except ChipError as error:
        remedy = ' Give it, or start the file with base = "Atlas800A2".' if "missing" in str(error) else ""
        raise ChipError(f"{error}{remedy}") from None
    return replace(system, overridden=tuple(key for key in values_of(system) if key != "name"))


def _preset(spelling: str) -> System | None:
    """Letter case and punctuation do not matter."""
    names = {name.lower(): name for name in system_presets()} | _SHORT_NAMES
    name = names.get(re.sub(r"[\s_-]", "", spelling.lower()))
    return system_presets()[name].system if name else None


def _unknown(name: str) -> ChipError:
    hint = suggestion(name, system_presets())
    return ChipError(f"There is no system '{name}'.{hint} `npusim list systems` lists them; a file's path also works.")
