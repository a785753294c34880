"""The catalogue of chips: presets, chip files and CANN's platform files."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from compiler.files import PathLike
from compiler.target.catalogue import Catalogue
from compiler.target.chip import Chip
from compiler.target.migration import from_version_1
from compiler.target.names import differences, exact_preset, nearest_preset, preset, preset_named, preset_names
from compiler.target.values import Values, changed_chip, struct_of, values_of

DEFAULT_CHIP = "Ascend910B2"


class Chips(Catalogue[Chip]):
    kind = Chip
    noun = "chip"
    file_kind = "a chip file"
    usual = DEFAULT_CHIP
    version = 2

    def presets(self) -> Mapping[str, Chip]:
        return {name: preset(name) for name in preset_names()}

    def preset_name(self, spelling: str) -> str | None:
        return exact_preset(spelling)

    def preset(self, spelling: str) -> Chip:
        return preset(preset_named(spelling))

    def marked(self, item: Chip, base: Chip | None) -> Chip:
        values = values_of(item)
        like = (base and exact_preset(base.name)) or nearest_preset(values)
        return replace(item, overridden=differences(values, like))

    def migrated(self, table: Values, version: int, base: Chip | None) -> Values:
        return from_version_1(table, base) if version == 1 else table

    def changed(self, values: Values, changes: Mapping[str, Any]) -> Values:
        return changed_chip(values, changes)

    def read(self, path: str) -> Chip:
        if not path.lower().endswith(".ini"):
            return super().read(path)
        from compiler.target.platform import read_platform_file

        values, base = read_platform_file(path)
        return self.marked(struct_of(values, Chip), preset(base))

    def start(self, base: Chip | None, stem: str) -> Values:
        """A chip keeps the name of its base."""
        return values_of(base) if base else {"name": stem}


CHIPS = Chips()


def load_chip(soc: PathLike | Chip = DEFAULT_CHIP, overrides: Mapping[str, Any] | None = None) -> Chip:
    """A preset, a chip file, a CANN platform file or a chip, with values overridden by dotted key."""
    return CHIPS.load(soc, overrides)
