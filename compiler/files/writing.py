"""Writing a file whole or not at all. It replaces only one of its own kind that npusim wrote and nobody changed.

Few formats have room for a checksum, so each folder that gets such files has a ledger of them.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from compiler.errors import FileError, reason_of
from compiler.files.inputs import PathLike, is_input

LEDGER = ".npusim-written"
_LEDGER_HEADING = b"# Files that npusim wrote here. It replaces one only while its checksum is listed.\n"


def write_file(path: PathLike, data: str | bytes, kind: str) -> None:
    """Write bytes, or text as UTF-8, making any missing folders. `kind` has its article, as in "a report"."""
    content = data.encode("utf-8", "replace") if isinstance(data, str) else data
    digest = hashlib.sha256(content).hexdigest()

    def is_ours(target: Path) -> bool:
        return _is_listed(target, kind) or digest_of_file(target) == digest

    with replacing(path, kind, is_ours) as scratch:
        scratch.write_bytes(content)
        if scratch.is_file():
            _add_to_ledger(Path(os.path.expanduser(path)).resolve(), kind, digest)


def check_output(path: PathLike, kind: str, is_ours: Callable[[Path], bool] | None = None) -> None:
    """Refuse a path that may not be written. A command that works for long checks this before it starts.

    `is_ours` takes the place of the ledger, for a format with a checksum of its own.
    """
    target = Path(os.path.expanduser(path))
    if os.path.isdir(target):
        raise FileError(f"'{path}' is a folder. Name a file to write.")
    if not os.path.isfile(target):
        return
    if is_input(target):
        raise FileError(f"'{path}' is also this command's input. Choose another output path.")
    if os.path.getsize(target) and not (is_ours(target) if is_ours else _is_listed(target, kind)):
        raise FileError(
            f"'{path}' is not {kind} as npusim wrote it, so it is left alone. Choose another output path, or delete it."
        )


@contextmanager
def replacing(path: PathLike, kind: str, is_ours: Callable[[Path], bool]) -> Iterator[Path]:
    """A scratch path to write, which takes the place of `path` if the block ends without an error."""
    target = Path(os.path.expanduser(path))
    try:
        check_output(path, kind, is_ours)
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
        raise FileError(f"Cannot write '{path}': {reason_of(error)}. Choose another path.") from None


def scratch_beside(target: Path) -> Path:
    """An unused hidden name on the same file system as `target`."""
    return target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.partial")


def digest_of_file(path: PathLike) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_listed(target: Path, kind: str) -> bool:
    target = target.resolve()
    try:
        ledger = target.with_name(LEDGER).read_bytes()
        return _entry(target, kind, digest_of_file(target)) in ledger
    except OSError:
        return False


def _add_to_ledger(target: Path, kind: str, digest: str) -> None:
    """Lines are only ever appended, so writers need no lock. Without its line a file is merely never replaced."""
    ledger, entry = target.with_name(LEDGER), _entry(target, kind, digest)
    if ledger.is_symlink():
        return
    with suppress(OSError), open(ledger, "a+b") as file:
        file.seek(0)
        entries = file.read()
        if entry not in entries:
            file.write(entry if entries else _LEDGER_HEADING + entry)


def _entry(target: Path, kind: str, digest: str) -> bytes:
    return os.fsencode(f"{digest}  {target.name}: {kind}\n")
