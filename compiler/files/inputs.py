"""The files that a command has read. It replaces none of them, not even one that npusim wrote."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

PathLike = str | os.PathLike[str]

_inputs: ContextVar[set[tuple[int, ...]] | None] = ContextVar("inputs", default=None)


@contextmanager
def guarded() -> Iterator[None]:
    """The span of one command."""
    token = _inputs.set(set())
    try:
        yield
    finally:
        _inputs.reset(token)


def note_input(path: PathLike) -> None:
    """Record a file as read. The readers of this package do so themselves."""
    if (inputs := _inputs.get()) is not None:
        with suppress(OSError, ValueError):
            inputs.add(_identity(path))


def is_input(path: PathLike) -> bool:
    """Whether the running command has read this file, which must exist."""
    return _identity(path) in (_inputs.get() or ())


def _identity(path: PathLike) -> tuple[int, ...]:
    """What tells a file from others, under any name or link. The time tells it from a later one with its number."""
    status = os.stat(os.path.expanduser(path))
    return status.st_dev, status.st_ino, status.st_mtime_ns
