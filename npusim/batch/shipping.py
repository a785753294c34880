"""The files that points read, carried to workers that share no disk with the command."""

import hashlib
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from compiler.errors import FileError
from compiler.files import read_bytes

MAX_FILE_BYTES = 2**31
MAX_WEIGHTS_BYTES = 2**28
_UNPACKING = threading.Lock()


class Parcel:
    """The contents of files, by absolute path."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.contents = {path: _contents(Path(path)) for path in sorted(set(paths))}
        self.identity = os.urandom(8).hex()

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parcel) and self.identity == other.identity

    def path(self, original: str) -> str:
        """Where this process finds the file. Its own name and its folder's are kept, since they name the model."""
        if original not in self.contents:
            return original
        with _UNPACKING:
            return _unpacked(self)[1][original]


@lru_cache(maxsize=8)
def _unpacked(parcel: Parcel) -> tuple[TemporaryDirectory[str], dict[str, str]]:
    """The folder is deleted when it leaves the cache, or with the process."""
    scratch, paths = TemporaryDirectory(prefix="npusim-"), {}
    for number, (original, files) in enumerate(parcel.contents.items()):
        folder = Path(scratch.name, str(number), Path(original).parent.name)
        folder.mkdir(parents=True)
        for name, data in files.items():
            (folder / name).write_bytes(data)
        paths[original] = str(folder / next(iter(files)))
    return scratch, paths


def file_digest(path: str) -> str:
    try:
        files = {own: os.stat(own) for own in (path, *map(str, _companions(Path(path))))}
        return "".join(_digest(own, status.st_size, status.st_mtime_ns) for own, status in files.items())
    except OSError as error:
        raise FileError(f"Cannot read '{path}': {(error.strerror or '').lower()}. Check the path.") from None


@lru_cache(maxsize=256)
def _digest(path: str, _size: int, _modified_ns: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _companions(path: Path) -> list[Path]:
    """The files beside a model's config that may state its quantisation."""
    return sorted(set(path.parent.glob("*quant*.json")) - {path}) if path.suffix.lower() == ".json" else []


def _contents(path: Path) -> dict[str, bytes]:
    """The file and its companions; for an ONNX model, its external data too, unless large. Timing needs no weights."""
    files = {path.name: (data := read_bytes(path, MAX_FILE_BYTES))}
    files |= {other.name: read_bytes(other, MAX_FILE_BYTES) for other in _companions(path)}
    if path.suffix.lower() == ".onnx" and b"location" in data:
        with suppress(OSError):
            named = [other for other in path.parent.iterdir() if other.is_file() and os.fsencode(other.name) in data]
            if sum(other.stat().st_size for other in named) <= MAX_WEIGHTS_BYTES:
                files |= {other.name: other.read_bytes() for other in named}
    return files
