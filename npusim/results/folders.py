"""Folders that npusim makes. A JSON file marks each as ours, and no other folder is ever written into."""

import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from compiler.errors import Error, FileError
from compiler.files import FileKind, PathLike, check_output, read_json, scratch_beside
from npusim import __version__
from npusim.encoding import json_bytes

FORMAT_VERSION = 1
KINDS = ("run", "suite", "sweep", "export", "calibration", "serve", "capacity")


def marker(kind: str, content: Mapping[str, Any]) -> bytes:
    """The content of KIND.json."""
    header = {"format": f"npusim-{kind}", "format_version": FORMAT_VERSION, "npusim_version": __version__}
    return msgspec.json.format(json_bytes({**header, **content}), indent=1) + b"\n"


def kind_of(folder: PathLike) -> str | None:
    return next((kind for kind in KINDS if _marker_in(Path(folder), kind)), None)


def read_marker(folder: PathLike, kind: str) -> dict[str, Any]:
    if not os.path.isdir(folder):
        raise FileError(f"There is no folder '{folder}'. Name one that `npusim {kind}` wrote.")
    if (content := _marker_in(Path(folder), kind)) is None:
        other = kind_of(folder)
        cause = f"it holds a {other}" if other else f"its {kind}.json is missing or damaged"
        raise FileError(f"'{folder}' is not a {kind} folder: {cause}. Name one that `npusim {kind}` wrote.")
    _check_version(folder, content)
    if content.get("unfinished"):
        raise FileError(f"npusim was stopped while it wrote '{folder}'. Run the command again.")
    return content


def check_writable(folder: PathLike, kind: str) -> None:
    """Accepts a folder that is absent, empty, or an earlier one of this kind, even with its marker cut short."""
    path = Path(os.path.expanduser(folder))
    try:
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
        if not nearest.is_dir():
            raise FileError(f"'{nearest}' is a file, not a folder. Choose another --out.")
        occupied = nearest is path and any(not name.endswith(".partial") for name in os.listdir(path))
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot write '{folder}': {error}. Choose another --out.") from None
    if content := _marker_in(path, kind):
        _check_version(folder, content)
    elif occupied and not FileKind(kind, rf'\A{{\s*"format": "npusim-{kind}"').matches(path / f"{kind}.json"):
        raise FileError(
            f"'{folder}' is not empty and is no {kind} folder, so npusim leaves it alone. Choose another --out."
        )


def write_folder(
    folder: PathLike, kind: str, files: Mapping[str, bytes], later: Collection[str] = (), *, ours: bool = False
) -> Path:
    """A new folder appears whole. In an earlier one, the files that npusim wrote are swapped, and the user's stay.

    `files` holds KIND.json, which gets the list of them all. `later` names files that the command has yet to write.
    A folder that is `ours`, inside another of npusim's, is written whatever state it is in.
    """
    if not ours:
        check_writable(folder, kind)
    path, marker_name = Path(os.path.expanduser(folder)), f"{kind}.json"
    names = sorted({*files, *later} - {marker_name})
    files = {**files, marker_name: marker(kind, msgspec.json.decode(files[marker_name]) | {"files": names})}
    is_new = not path.is_dir()
    scratch = scratch_beside(path if is_new else path / kind)
    try:
        scratch.mkdir(parents=True)
        for name, data in files.items():
            (scratch / name).write_bytes(data)
        if is_new:
            with suppress(OSError):  # another process has made it meanwhile
                scratch.rename(path)
                return path
        with locked(path):
            _swap(scratch, path, kind, names)
    except OSError as error:
        raise FileError(f"Cannot write '{folder}': {(error.strerror or '').lower()}. Choose another --out.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other readers and writers of the folder waiting, where the system has locks."""
    with ExitStack() as held:
        with suppress(ImportError, OSError):
            import fcntl

            handle = os.open(folder, os.O_RDONLY)
            held.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield


def _swap(scratch: Path, path: Path, kind: str, names: list[str]) -> None:
    """Until the last step the marker says that the folder is unfinished, so a crash leaves no mixture to be read."""
    listed = (_marker_in(path, kind) or {}).get("files")
    present = set(os.listdir(path))
    earlier = present.intersection(map(str, listed) if isinstance(listed, list) else names)  # 0.1.0 kept no list
    if foreign := sorted(present.intersection(names) - earlier):
        raise FileError(f"npusim did not write '{path / foreign[0]}', so it stays. Move it, or choose another --out.")
    claimed = sorted({*earlier, *names})
    for name in claimed:
        check_output(path / name)
    (scratch / ".marker").write_bytes(marker(kind, {"files": claimed, "unfinished": True}))
    os.replace(scratch / ".marker", path / f"{kind}.json")
    for name in claimed:
        if (scratch / name).exists():
            os.replace(scratch / name, path / name)
        else:
            (path / name).unlink(missing_ok=True)
    os.replace(scratch / f"{kind}.json", path / f"{kind}.json")


def _check_version(folder: PathLike, content: Mapping[str, Any]) -> None:
    version = content.get("format_version")
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise FileError(
            f"'{folder}' has format version {version}, and this npusim reads up to {FORMAT_VERSION}. Upgrade npusim."
        )


def folder_name(*parts: str) -> str:
    """A name that this file system takes, and that stays inside its parent."""
    encoding = sys.getfilesystemencoding()
    name = "-".join(parts).encode(encoding, "replace").decode(encoding)
    return re.sub(r"[^\w.-]", "_", name)[:60].lstrip(".")


def _marker_in(folder: Path, kind: str) -> dict[str, Any] | None:
    try:
        content = read_json(folder / f"{kind}.json")
    except Error:
        return None
    return content if isinstance(content, dict) and content.get("format") == f"npusim-{kind}" else None
