"""Folders that npusim makes. A JSON file marks each as ours, and no other folder is ever written into."""

import os
import re
import shutil
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec

from compiler.errors import Error, FileError
from compiler.files import PathLike, read_json, scratch_beside
from npusim import __version__
from npusim.encoding import json_bytes

FORMAT_VERSION = 1
KINDS = ("run", "suite", "sweep", "export", "calibration")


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
    version = content.get("format_version")
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise FileError(
            f"'{folder}' has format version {version}, and this npusim reads up to {FORMAT_VERSION}. Upgrade npusim."
        )
    return content


def check_writable(folder: PathLike, kind: str) -> None:
    """Accepts a folder that is absent, empty, or an earlier one of this kind."""
    path = Path(os.path.expanduser(folder))
    try:
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
        if not nearest.is_dir():
            raise FileError(f"'{nearest}' is a file, not a folder. Choose another --out.")
        occupied = nearest is path and any(not name.endswith(".partial") for name in os.listdir(path))
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot write '{folder}': {error}. Choose another --out.") from None
    if occupied and kind_of(path) != kind:
        raise FileError(
            f"'{folder}' is not empty and is no {kind} folder, so npusim leaves it alone. Choose another --out."
        )
    if occupied:
        read_marker(path, kind)


def write_folder(folder: PathLike, kind: str, files: Mapping[str, bytes], stale: Collection[str] = ()) -> Path:
    """A new folder appears whole. In an earlier one, files are swapped once all are written; the user's stay."""
    check_writable(folder, kind)
    path = Path(os.path.expanduser(folder))
    replacing = path.is_dir()
    scratch = scratch_beside(path / kind if replacing else path)
    try:
        scratch.mkdir(parents=True)
        for name, data in files.items():
            (scratch / name).write_bytes(data)
        if not replacing:
            scratch.rename(path)
            return path
        for name in set(stale) - set(files):
            (path / name).unlink(missing_ok=True)
        for name in files:
            os.replace(scratch / name, path / name)
    except OSError as error:
        raise FileError(f"Cannot write '{folder}': {(error.strerror or '').lower()}. Choose another --out.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return path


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
