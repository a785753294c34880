"""Chip files: TOML with every value, or with `base` naming a preset and the values that differ."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compiler.errors import ChipError
from compiler.files import PathLike, read_toml, write_file
from compiler.target.chip import Chip
from compiler.target.names import preset, preset_named
from compiler.target.system import System
from compiler.target.values import Values, changed, chip_of, values_of

FORMAT_VERSION = 1
CHIP_FILE = "a chip file"
SYSTEM_FILE = "a system file"


def read_versioned(path: PathLike) -> dict[str, Any]:
    """The table of a chip or system file whose format this release knows."""
    table = {key.lower(): value for key, value in read_toml(path).items()}
    version = table.pop("format_version", FORMAT_VERSION)
    table.pop("overridden", None)
    if not str(version).isdecimal() or int(version) < 1:
        raise ChipError(f"format_version must be a whole number such as {FORMAT_VERSION}, not '{version}'.")
    if int(version) > FORMAT_VERSION:
        raise ChipError(f"Its format version is {version}, and this npusim reads up to {FORMAT_VERSION}. Upgrade it.")
    return table


def read_chip_file(path: PathLike) -> tuple[Values, str | None]:
    """The chip's values, and the preset that they are based on."""
    table = read_versioned(path)
    base = table.pop("base", None)
    if base is not None:
        base = preset_named(str(base))
        return changed(values_of(preset(base)), table), base
    values = changed({"name": Path(path).stem}, table)
    try:
        return values_of(chip_of(values)), None
    except ChipError as error:
        remedy = ' Give every value, or start the file with base = "Ascend910B2".' if "missing" in str(error) else ""
        raise ChipError(f"{error}{remedy}") from None


def save_chip(chip: Chip | System, path: PathLike, comments: Mapping[str, str] | None = None) -> None:
    """Write every value. `comments` go beside the values with those dotted keys; that of "" heads the file."""
    import tomli_w

    comments = comments or {}
    heading = [f"# {_one_line(line)}".rstrip() for line in comments.get("", "").splitlines()]
    sections = {"": [*heading, f"format_version = {FORMAT_VERSION}"]}
    for key, value in values_of(chip).items():
        section, _, name = key.rpartition(".")
        line = tomli_w.dumps({name: value}).rstrip() + (f" # {_one_line(comments[key])}" if key in comments else "")
        sections.setdefault(section, [f"[{section}]"]).append(line)
    text = "\n\n".join("\n".join(lines) for lines in sections.values()) + "\n"
    write_file(path, text, CHIP_FILE if isinstance(chip, Chip) else SYSTEM_FILE)


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
