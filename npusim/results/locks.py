"""Locks on folders, between the threads and processes of one computer."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from compiler.errors import FileError

if TYPE_CHECKING:
    from filelock import BaseFileLock


def locked(folder: Path) -> AbstractContextManager[object]:
    """Keeps other readers and writers of the folder waiting while its files are read or swapped."""
    return _lock(folder, "files")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps the folder for one long command. A second one is refused, since it would replace the first's results."""
    from filelock import Timeout

    try:
        held = _lock(folder, "command").acquire(blocking=False)
    except Timeout:
        raise FileError(f"Another command is writing to '{folder}'. Wait for it, or choose another --out.") from None
    with held:
        yield


def _lock(folder: Path, purpose: str) -> "BaseFileLock":
    """Its file lies among the temporary ones, since the folder may be read-only or not exist yet."""
    from filelock import FileLock

    key = hashlib.sha256(os.fsencode(folder.expanduser().resolve())).hexdigest()[:32]
    owner = hashlib.sha256(os.fsencode(os.path.expanduser("~"))).hexdigest()[:8]
    return FileLock(Path(tempfile.gettempdir(), f"npusim-locks-{owner}", f"{key}.{purpose}"), poll_interval=0.005)
