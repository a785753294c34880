"""Reading files as people save them, and writing files whole or not at all.

Within `guarded`, as every command is, nothing replaces a file that has been read, or a file of another kind.
"""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import FileError, LimitError

PathLike = str | os.PathLike[str]
MAX_TEXT_BYTES = 512 * 2**20
MAX_SETTINGS_BYTES = 16 * 2**20

_SIGNATURE_BYTES = 2**14
_inputs: ContextVar[set[tuple[int, ...]] | None] = ContextVar("inputs", default=None)
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


class FileKind(NamedTuple):
    name: str
    """With its article, such as "a plan"."""
    signature: str
    """A regular expression that is found near the start of each such file, read as Latin-1 without NULs."""

    def matches(self, path: PathLike) -> bool:
        with suppress(OSError), open(path, "rb") as file:
            start = file.read(_SIGNATURE_BYTES).replace(b"\0", b"").decode("latin-1")
            return re.search(self.signature, start) is not None
        return False


@contextmanager
def guarded() -> Iterator[None]:
    token = _inputs.set(set())
    try:
        yield
    finally:
        _inputs.reset(token)


def note_input(path: PathLike) -> None:
    """For a file that is read in some other way than through this module."""
    if (inputs := _inputs.get()) is not None:
        with suppress(OSError, ValueError):
            inputs.add(_identity(path))


def check_output(path: PathLike, kind: FileKind | None = None) -> None:
    """Every write makes this check. A command that works for long also makes it beforehand."""
    target = os.path.expanduser(path)
    if os.path.isdir(target):
        raise FileError(f"'{path}' is a folder. Name a file to write.")
    if (inputs := _inputs.get()) is None or not os.path.isfile(target):
        return
    if _identity(target) in inputs:
        raise FileError(f"'{path}' is also this command's input. Choose another output path.")
    if kind and os.path.getsize(target) and not kind.matches(target):
        raise FileError(f"'{path}' is not {kind.name}, so npusim leaves it alone. Choose another output path.")


def read_bytes(path: PathLike, max_bytes: int) -> bytes:
    note_input(path)
    try:
        with open(os.path.expanduser(path), "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            data = bytearray()
            while not too_large and (chunk := file.read(2**22)):  # a pipe reports no size
                data += chunk
                too_large = len(data) > max_bytes
    except FileNotFoundError:
        raise FileError(f"There is no file '{path}'. Check the path.") from None
    except IsADirectoryError:
        raise FileError(f"'{path}' is a folder. Name a file in it.") from None
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot read '{path}': {_reason(error)}.") from None
    if too_large:
        raise LimitError(f"'{path}' is larger than {max_bytes / 2**20:,.0f} MiB, the limit for this kind of file.")
    return bytes(data)


def read_text(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32, GBK or Windows-1252, with no BOM and with `\\n` ending its lines."""
    data = read_bytes(path, max_bytes)
    for encoding in _likely_encodings(data):
        with suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            if "\0" not in text:
                return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    raise FileError(f"'{path}' is not a text file. Save it as plain text in UTF-8.")


def read_toml(path: PathLike) -> dict[str, Any]:
    import tomllib

    text = read_text(path, MAX_SETTINGS_BYTES)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"'{path}' is not valid TOML: {error}.") from None


def read_json(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> Any:
    import json

    text = read_text(path, max_bytes)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"'{path}' is not valid JSON: {error}.") from None


def write_atomically(path: PathLike, data: str | bytes, kind: FileKind | None = None) -> None:
    """Text is written as UTF-8. Missing parent folders are made. Give the `kind` wherever a user names the path."""
    with replacing(path, kind) as scratch:
        scratch.write_bytes(data.encode("utf-8", "replace") if isinstance(data, str) else data)


@contextmanager
def replacing(path: PathLike, kind: FileKind | None = None) -> Iterator[Path]:
    """A scratch path to write, which takes the place of `path` if the block ends without an error."""
    target = Path(os.path.expanduser(path))
    try:
        check_output(path, kind)
        if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            yield target
            return
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = scratch_beside(target)
        try:
            yield scratch
            os.replace(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"Cannot write '{path}': {_reason(error)}. Choose another path.") from None


def scratch_beside(target: Path) -> Path:
    """An unused hidden name on the same file system as `target`."""
    return target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.partial")


def _identity(path: PathLike) -> tuple[int, ...]:
    """The same under any name or link. The time tells it from a later file that got its number."""
    status = os.stat(os.path.expanduser(path))
    return status.st_dev, status.st_ino, status.st_mtime_ns


def _likely_encodings(data: bytes) -> tuple[str, ...]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return (encoding,)
    if b"\0" in data[:2]:
        return ("utf-16-be" if data[0] == 0 else "utf-16-le",)
    return ("utf-8", "gb18030", "cp1252")


def _reason(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error)).lower()
