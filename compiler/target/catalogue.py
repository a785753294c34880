"""Chips, systems and engines are found alike: by a preset's name or in a file, with values overridden by dotted key.

A file gives every value, or names a preset as its `base` and gives the values that differ.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic

from compiler.errors import ChipError, Error, suggestion
from compiler.files import PathLike, write_file
from compiler.files.toml import read_versioned, toml_text
from compiler.target.values import Kind, Values, flattened, given_values, nested, struct_of, values_of


class Catalogue(ABC, Generic[Kind]):
    """The presets and the files of one kind of thing."""

    kind: type[Kind]
    noun: str
    file_kind: str
    """What the guard on files calls its files."""
    usual: str
    """The preset that messages give as an example."""
    version: int
    """Of its files."""
    aliases: Mapping[str, str] = {}
    """Other names of presets, in lower case and without punctuation."""

    @abstractmethod
    def presets(self) -> Mapping[str, Kind]:
        """By name."""

    @abstractmethod
    def marked(self, item: Kind, base: Kind | None) -> Kind:
        """The item, saying how it departs from what was measured. `base` is what it was made from, if anything."""

    def migrated(self, table: Values, version: int, base: Kind | None) -> Values:
        """The entries of an older file, in today's terms."""
        return table

    def changed(self, values: Values, changes: Mapping[str, Any]) -> Values:
        return values | given_values(values, changes, self.kind)

    def preset_name(self, spelling: str) -> str | None:
        """Letter case and punctuation do not matter."""
        names = {bare(name): name for name in self.presets()} | dict(self.aliases)
        return names.get(bare(spelling))

    def preset(self, spelling: str) -> Kind:
        if name := self.preset_name(spelling):
            return self.presets()[name]
        hint = suggestion(spelling, self.presets())
        raise ChipError(f"There is no {self.noun} '{spelling}'.{hint} A file's path also works.")

    def is_file(self, name: str) -> bool:
        """Whether this text stands for a file. A preset's name wins over a file of that name."""
        looks_like_path = name.lower().endswith((".toml", ".ini")) or os.path.basename(name) != name
        return looks_like_path or (not self.preset_name(name) and os.path.isfile(name))

    def load(self, source: PathLike | Kind, overrides: Mapping[str, Any] | None = None) -> Kind:
        if isinstance(source, self.kind):
            item = source
        elif not isinstance(source, str | os.PathLike):
            raise ChipError(f"The {self.noun} must be a name such as '{self.usual}' or a file's path, not {source!r}.")
        elif self.is_file(name := os.fspath(source)):
            try:
                item = self.read(name)
            except ChipError as error:
                raise self.file_error(f"In the {self.noun} file '{name}': {error}") from None
        else:
            item = self.preset(name)
        return self.overridden(item, overrides) if overrides else item

    def overridden(self, item: Kind, overrides: Mapping[str, Any]) -> Kind:
        return self.marked(struct_of(self.changed(values_of(item), overrides), self.kind), item)

    def read(self, path: str) -> Kind:
        version, table = read_versioned(path, self.version)
        table.pop("overridden", None)
        remedy = f'Give every value, or start the file with base = "{self.usual}".'
        if not table:
            raise ChipError(f"It gives no values. {remedy}")
        base = self.preset(str(table.pop("base"))) if "base" in table else None
        start = self.start(base, Path(path).stem)
        values = self.changed(start, self.migrated(flattened(table), version, base))
        try:
            return self.marked(struct_of(values, self.kind), base)
        except ChipError as error:
            raise ChipError(f"{error} {remedy}" if "missing" in str(error) else str(error)) from None

    def start(self, base: Kind | None, stem: str) -> Values:
        """The values that a file of this name changes."""
        return (values_of(base) if base else {}) | {"name": stem}

    def file_error(self, message: str) -> Error:
        return ChipError(message)

    def text(self, item: Kind, heading: str = "", remarks: Mapping[str, str] | None = None) -> str:
        """A file with every value. `remarks` go beside the values with those dotted keys."""
        return toml_text({"format_version": self.version, **nested(values_of(item))}, heading, remarks)

    def save(self, item: Kind, path: PathLike, heading: str = "", remarks: Mapping[str, str] | None = None) -> None:
        write_file(path, self.text(item, heading, remarks), self.file_kind)


def bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
