"""The catalogue of systems, and which of them a chip usually sits in."""

import tomllib
from collections.abc import Mapping
from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple

from msgspec.structs import replace

from compiler.files import PathLike
from compiler.target.catalogue import Catalogue
from compiler.target.chip import Chip
from compiler.target.presets import FOLDER
from compiler.target.system import System
from compiler.target.values import Values, flattened, struct_of, values_of

PREFIX = "system."
"""What marks a system's value among a chip's, as in `--set system.server.gb_s=2x`."""
FITTED = FOLDER / "fitted_systems.toml"
_ANY_CHIP = "PCIe"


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


class Systems(Catalogue[System]):
    kind = System
    noun = "system"
    file_kind = "a system file"
    usual = "Atlas800A2"
    version = 1
    aliases = MappingProxyType({"a2": "Atlas800A2", "a3": "Atlas800A3"})

    def presets(self) -> Mapping[str, System]:
        return {name: preset.system for name, preset in system_presets().items()}

    def marked(self, item: System, base: System | None) -> System:
        before = values_of(base) if base else {}
        differing = [key for key, value in values_of(item).items() if key != "name" and value != before.get(key)]
        return replace(item, overridden=tuple(dict.fromkeys([*(base.overridden if base else ()), *differing])))


SYSTEMS = Systems()


def split_overrides(overrides: Mapping[str, Any] | None) -> tuple[Values, Values]:
    """Those of the chip, and those of the system without their prefix."""
    values = flattened(overrides or {})
    own = {key: value for key, value in values.items() if not key.strip().lower().startswith(PREFIX)}
    return own, {key.strip()[len(PREFIX) :]: value for key, value in values.items() if key not in own}


def load_system(system: PathLike | System | None, chip: Chip, overrides: Mapping[str, Any] | None = None) -> System:
    """A preset, a system file or a system, by default the chip's usual one. The keys of `overrides` have no prefix."""
    if system is None:
        usual = {family: name for name, own in system_presets().items() for family in own.families}
        system = usual.get(chip.name.partition("_")[0]) or usual.get(chip.family, _ANY_CHIP)
    return SYSTEMS.load(system, overrides)
