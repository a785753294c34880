"""A result as a folder. Its marker, KIND.json, holds the result's record and the checksums of the other files.

No folder without such a marker is written into, and no file that npusim did not write, or that was changed, is lost.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from compiler.errors import Error, FileError, reason_of
from compiler.files import PathLike, guarded, is_input, read_bytes, read_json
from compiler.files.writing import scratch_beside
from npusim import __version__
from npusim.results.encoding import json_bytes
from npusim.results.locks import locked

Kind = Literal["run", "suite", "sweep", "export", "calibration", "serve", "capacity", "train"]
FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**35

_SEAL = b'"seal": "'
"""A marker's last key: the checksum of all that comes before it."""
_EDITED_BY_HAND = (".cfg", ".csv")


@dataclass(frozen=True)
class Folder:
    """What a folder holds, whether it is yet to be saved or has been opened."""

    kind: Kind
    record: Mapping[str, Any]
    """The content of its marker."""
    files: Mapping[str, bytes] = field(default_factory=dict)

    @staticmethod
    def open(folder: PathLike, kind: Kind, names: Collection[str] = (), optional: Collection[str] = ()) -> Folder:
        """Its marker, the files `names`, and those of `optional` that npusim wrote: all from the same save."""
        path = Path(os.path.expanduser(folder))
        if not os.path.isdir(path):
            raise FileError(f"There is no folder '{folder}'. Name one that `npusim {kind}` wrote.")
        with locked(path):
            record = _whole_marker(path, kind)
            if missing := [name for name in names if not (path / name).exists()]:
                raise FileError(f"'{path / missing[0]}' is missing. Run `npusim {kind}` again.")
            present = [name for name in optional if name in record.get("files", optional) and (path / name).exists()]
            return Folder(kind, record, {name: read_bytes(path / name, MAX_FILE_BYTES) for name in (*names, *present)})

    def save(
        self, folder: PathLike, *, later: Collection[str] = (), spared: Collection[str] = (), nested: bool = False
    ) -> Path:
        """A new folder appears whole. In an earlier one, npusim's files are swapped, and the user's stay.

        `later` names files that the command will add, and `spared` earlier ones that must not go. A folder that is
        `nested` in another of npusim's is written even if its marker is lost.
        """
        if not nested:
            check_writable(folder, self.kind)
        path = Path(os.path.expanduser(folder))
        is_new = not path.is_dir()
        scratch = scratch_beside(path if is_new else path / self.kind)
        digests = {name: _digest(data) for name, data in self.files.items()}
        try:
            scratch.mkdir(parents=True)
            for name, data in self.files.items():
                (scratch / name).write_bytes(data)
            if is_new:
                (scratch / f"{self.kind}.json").write_bytes(_marker(self.kind, self.record, digests))
                with suppress(OSError):  # another process has made it meanwhile
                    scratch.rename(path)
                    return path
            with locked(path):
                self._swap(scratch, path, digests, later, spared)
        except OSError as error:
            raise FileError(f"Cannot write '{folder}': {reason_of(error)}. Choose another --out.") from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return path

    def _swap(
        self, scratch: Path, path: Path, digests: dict[str, str], later: Collection[str], spared: Collection[str]
    ) -> None:
        """Until the last step the marker says that the folder is unfinished, so no one reads what a crash leaves."""
        marker_name = f"{self.kind}.json"
        wanted = {*self.files, *later}
        ours = _unchanged_files(path, self.kind, wanted)
        for name in sorted(wanted - ours.keys()):
            if os.path.lexists(path / name) and not _loses_nothing(path / name, self.files.get(name, b"")):
                raise FileError(
                    f"npusim did not write '{path / name}' as it is now, so it stays. Move it, or choose another --out."
                )
        kept = {name: ours.pop(name) for name in spared if name in ours and name not in self.files}
        for name in ours:
            if is_input(path / name):
                raise FileError(f"'{path / name}' is also this command's input. Choose another output path.")
        (scratch / marker_name).write_bytes(_marker(self.kind, self.record, digests | kept))
        unfinished = {"unfinished": True, "earlier_digests": ours}
        (scratch / ".marker").write_bytes(_marker(self.kind, unfinished, ours | digests | kept))
        os.replace(scratch / ".marker", path / marker_name)
        for name in ours.keys() - self.files.keys():
            (path / name).unlink()
        for name in (*self.files, marker_name):
            os.replace(scratch / name, path / name)


def kind_of(folder: PathLike) -> Kind | None:
    return next((kind for kind in get_args(Kind) if marker_in(folder, kind)), None)


def marker_in(folder: PathLike, kind: Kind) -> dict[str, Any] | None:
    """The content of the folder's marker, if it has one of this kind."""
    try:
        content = read_json(Path(folder, f"{kind}.json"))
    except Error:
        return None
    return content if isinstance(content, dict) and content.get("format") == f"npusim-{kind}" else None


@guarded()  # a folder that is only checked is no input
def seal_of(folder: Path) -> str | None:
    """What stands for all that a folder holds, if each of its files is still as npusim wrote it."""
    marker = (kind := kind_of(folder)) and marker_in(folder, kind)
    if not (kind and marker and _is_sealed(folder / f"{kind}.json", marker)):
        return None
    return str(marker["seal"]) if sorted(_unchanged_files(folder, kind, ())) == marker.get("files") else None


def remove_if_untouched(folder: Path) -> None:
    """Deletes a result's folder, unless anything in it was changed or added, or is read by this command."""
    with guarded():
        marker = (kind := kind_of(folder)) and marker_in(folder, kind)
        if not (kind and marker) or folder.is_symlink():
            return
        ours = {f"{kind}.json", *_unchanged_files(folder, kind, ())}
    is_whole = "seal" not in marker or _is_sealed(folder / f"{kind}.json", marker)
    if is_whole and ours == set(os.listdir(folder)) and not any(is_input(folder / name) for name in ours):
        shutil.rmtree(folder)


def _is_sealed(file: Path, content: Mapping[str, Any]) -> bool:
    head, sealed, tail = file.read_bytes().replace(b"\r\n", b"\n").rpartition(_SEAL)
    return bool(sealed) and tail.startswith(_digest(head).encode()) and list(content)[-1] == "seal"


def check_writable(folder: PathLike, kind: Kind) -> None:
    """Accepts a folder that is absent, empty, or an earlier one of this kind, even with its marker cut short."""
    path = Path(os.path.expanduser(folder))
    marker = path / f"{kind}.json"
    try:
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
        if not nearest.is_dir():
            raise FileError(f"'{nearest}' is a file, not a folder. Choose another --out.")
        if nearest is not path or all(name.endswith(".partial") for name in os.listdir(path)):
            return
        text = marker.read_bytes() if marker.is_file() else b""
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot write '{folder}': {reason_of(error)}. Choose another --out.") from None
    if content := marker_in(path, kind):
        _check_version(folder, content)
    elif not re.match(rb'{\s*"format": "npusim-%b"' % kind.encode(), text):
        raise FileError(
            f"'{folder}' is not empty and is no {kind} folder, so npusim leaves it alone. Choose another --out."
        )
    if content and _SEAL in text and not _is_sealed(marker, content):
        raise FileError(f"'{marker}' was changed after npusim wrote it, so it stays. Choose another --out.")


def folder_name(*parts: str) -> str:
    """A name that this file system takes, and that stays inside its parent."""
    encoding = sys.getfilesystemencoding()
    name = "-".join(parts).encode(encoding, "replace").decode(encoding)
    return re.sub(r"[^\w.-]", "_", name)[:60].lstrip(".")


def _marker(kind: Kind, record: Mapping[str, Any], digests: Mapping[str, str]) -> bytes:
    header = {"format": f"npusim-{kind}", "format_version": FORMAT_VERSION, "npusim_version": __version__}
    content = {**header, **record, "files": sorted(digests), "digests": dict(sorted(digests.items())), "seal": ""}
    head, _, tail = msgspec.json.format(json_bytes(content), indent=1).rpartition(_SEAL)
    return head + _SEAL + _digest(head).encode() + tail + b"\n"


def _whole_marker(path: Path, kind: Kind) -> dict[str, Any]:
    if (content := marker_in(path, kind)) is None:
        other = kind_of(path)
        cause = f"it holds a {other}" if other else f"its {kind}.json is missing or damaged"
        raise FileError(f"'{path}' is not a {kind} folder: {cause}. Name one that `npusim {kind}` wrote.")
    _check_version(path, content)
    if content.get("unfinished"):
        raise FileError(f"npusim was stopped while it wrote '{path}'. Run the command again.")
    return content


def _check_version(folder: PathLike, content: Mapping[str, Any]) -> None:
    version = content.get("format_version")
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise FileError(
            f"'{folder}' has format version {version}, and this npusim reads up to {FORMAT_VERSION}. Upgrade npusim."
        )


def _unchanged_files(path: Path, kind: Kind, wanted: Collection[str]) -> dict[str, str]:
    """The files that are as npusim wrote them, with their checksums.

    A marker from before checksums, or one that is cut short, vouches for all but those that people edit.
    """
    marker = marker_in(path, kind) or {}
    listed = marker.get("files")
    names = set(os.listdir(path)).intersection(map(str, listed) if isinstance(listed, list) else wanted)
    found = {name: _digest((path / name).read_bytes()) for name in sorted(names) if (path / name).is_file()}
    recorded = [marker[key] for key in ("digests", "earlier_digests") if isinstance(marker.get(key), dict)]
    if not recorded:
        return {name: digest for name, digest in found.items() if not name.endswith(_EDITED_BY_HAND)}
    return {name: digest for name, digest in found.items() if any(own.get(name) == digest for own in recorded)}


def _loses_nothing(file: Path, new: bytes) -> bool:
    """Whether the file holds these bytes already, or is what a crash or a broken copy has left of them."""
    old = file.read_bytes()
    return old == new if file.name.endswith(_EDITED_BY_HAND) else new.startswith(old)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
