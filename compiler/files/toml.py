"""Files of settings in TOML: their format version, and writing them with a remark beside any value."""

from collections.abc import Mapping
from typing import Any

from compiler.errors import FileError
from compiler.files.inputs import PathLike
from compiler.files.reading import read_toml


def read_versioned(path: PathLike, newest: int) -> tuple[int, dict[str, Any]]:
    """The file's format version, which is 1 if it states none, and its other entries under lower-case keys."""
    table = {key.strip().lower(): value for key, value in read_toml(path).items()}
    version = table.pop("format_version", 1)
    if not str(version).isdecimal() or int(version) < 1:
        raise FileError(f"In '{path}', format_version must be a whole number such as {newest}, not '{version}'.")
    if int(version) > newest:
        raise FileError(f"'{path}' has format version {version}, and this npusim reads up to {newest}. Upgrade it.")
    return int(version), table


def toml_text(table: Mapping[str, Any], heading: str = "", remarks: Mapping[str, str] | None = None) -> str:
    """A mapping inside `table` becomes a section. `remarks` go beside the values with those dotted keys."""
    import tomlkit

    def fill(section: Any, entries: Mapping[str, Any], prefix: str) -> None:
        for key, value in sorted(entries.items(), key=lambda entry: isinstance(entry[1], Mapping)):
            if isinstance(value, Mapping):
                inner = tomlkit.table()
                fill(inner, value, f"{prefix}{key}.")
                section.add(key, inner)
                continue
            item = tomlkit.item(value)
            if remarks and (remark := remarks.get(prefix + key)):
                item.comment(_one_line(remark))
            section.add(key, item)

    document = tomlkit.document()
    for line in heading.splitlines():
        document.add(tomlkit.comment(_one_line(line)))
    fill(document, table, "")
    return tomlkit.dumps(document)


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
