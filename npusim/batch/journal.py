"""Finished points, a line each, so that a rerun resumes. A line torn by a crash is skipped."""

import hashlib
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from compiler.errors import FileError
from npusim.results.encoding import json_bytes, plain


class _Line(msgspec.Struct):
    key: str
    value: Any


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, Any]:
        values = {}
        with suppress(FileNotFoundError), open(self.path, "rb") as file:
            for text in file:
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    line = msgspec.json.decode(text, type=_Line)
                    values[line.key] = line.value
        return values

    def append(self, key: str, value: Any) -> None:
        """The newline comes first, so that a torn line never swallows the next."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "ab") as file:
                file.write(b"\n" + json_bytes(_Line(key, value)))
        except OSError as error:
            raise FileError(f"Cannot write '{self.path}': {error.strerror}. Rerun to resume.") from None


def digest_of(*parts: Any) -> str:
    """Equal for equal plain data."""
    return hashlib.sha256(msgspec.json.encode(plain(parts), order="sorted")).hexdigest()[:32]


@cache
def source_digest() -> str:
    """Of npusim's code and data, so that no point outlives the simulator that computed it."""
    digest = hashlib.sha256()
    for package in ("compiler", "workloads", "npusim"):
        spec = find_spec(package)
        folder = Path(spec.origin).parent if spec and spec.origin else None
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.toml")] if folder else []):
            digest.update(path.read_bytes())
    return digest.hexdigest()
