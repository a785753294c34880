"""A suite's results as one small CSV file, which can be committed and which `diff` reads in place of the folder."""

import base64
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from compiler.errors import FileError, OptionError
from compiler.files import PathLike, read_text, replacing
from npusim.results.folders import kind_of
from npusim.silicon.profiles.table import Table, column_key, csv_text, has_column, is_blank, number, read_table
from npusim.studies.folder import read_batch
from npusim.studies.gates import LATENCY, NUMBERS, gates_of
from npusim.studies.outlines import Outline, opened, outline_of

FORMAT_VERSION = 1
_VERSION = "npusim_baseline"
_FIGURES = {column_key(name): name for name in NUMBERS}
_MOST_CELL = 30_000
"""Spreadsheets cut longer ones."""
_MOST_DETAIL_BYTES = 2**25
_REMEDY = "Make one with `npusim export SUITE --format csv`."


class Kept(NamedTuple):
    """What a suite has of one workload."""

    outline: Outline | None
    error: str | None
    fail_above: list[str]
    run: Path | None = None


def is_suite(path: Path) -> bool:
    """A folder of one, or else a file that can only be meant as its baseline."""
    return kind_of(path) == "suite" or (path.is_file() and path.name != "run.json") or path.suffix.lower() == ".csv"


def read_suite(path: PathLike) -> dict[str, Kept]:
    """From a suite's folder or a baseline, by the workloads' names."""
    if not Path(path).is_dir():
        return _read_baseline(path)
    kept = {}
    for row in read_batch(path, "suite")[1]:
        run = Path(path, row["run"]) if row["error"] is None else None
        outline = outline_of(opened(run)) if run else None
        kept[row["name"]] = Kept(outline, row["error"], row.get("fail_above") or [], run)
    return kept


def export(run: Path, output: Path) -> list[str]:
    if kind_of(run := run.expanduser()) != "suite":
        raise OptionError(f"'{run}' is no suite folder, and only a suite has a baseline. Run `npusim suite` first.")
    kept, warnings = read_suite(run), []
    outlines = [own.outline for own in kept.values() if own.outline]
    figures = [LATENCY, *(key for key in NUMBERS if any(own.figures.get(key) is not None for own in outlines))]
    figures = list(dict.fromkeys(figures))
    records = [[_VERSION, "name", *figures, "fail_above", "error", "detail"]]
    for name, (outline, error, fail_above, _) in kept.items():
        detail = _packed(outline) if outline else ""
        if outline and len(detail) > _MOST_CELL:
            detail = _packed(replace(outline, layers=[], fusions=[], decisions=[]))
            warnings.append(f"{name} has too many layers for a baseline, so `diff` will name only the causes.")
        if error is not None:
            warnings.append(f"{name} failed, so the baseline has no figures for it.")
        values = [outline.figures.get(key) if outline else None for key in figures]
        cells = ["" if value is None else repr(value + 0) for value in values]
        records.append(
            [str(FORMAT_VERSION), name, *cells, " ".join(fail_above), " ".join((error or "").split()), detail]
        )
    lines = csv_text(records).split("\n")[:-1]
    text = "".join(f"{line},{_checksum(line) if at else 'checksum'}\n" for at, line in enumerate(lines))
    with replacing(output, "a baseline", _is_unchanged) as scratch:
        scratch.write_bytes(text.encode("utf-8", "replace"))
    return warnings


def _checksum(line: str) -> str:
    return f"c{zlib.crc32(line.encode('utf-8', 'replace')):08x}"


def _is_unchanged(path: Path) -> bool:
    """It is told by its own content, since a committed file is replaced in checkouts that did not write it."""
    header, *lines = path.read_text("utf-8", "replace").removesuffix("\n").split("\n")
    rows = (line.rpartition(",") for line in lines)
    return header.startswith(f"{_VERSION},") and all(_checksum(line) == checksum for line, _, checksum in rows)


def _packed(outline: Outline) -> str:
    """The figures stand in columns of their own."""
    others = {"system": outline.figures.get("system")}
    return base64.b64encode(zlib.compress(msgspec.json.encode(replace(outline.rounded(), figures=others)), 9)).decode()


def _unpacked(cell: str) -> Outline:
    unpacking = zlib.decompressobj()
    text = unpacking.decompress(base64.b64decode(cell, validate=True), _MOST_DETAIL_BYTES)
    if not unpacking.eof:
        raise ValueError
    return msgspec.json.decode(text, type=Outline)


def _read_baseline(path: PathLike) -> dict[str, Kept]:
    text, anchors = read_text(path), [column_key(_VERSION)]
    if not has_column(path, anchors):
        raise FileError(f"'{path}', line 1: it is no baseline, which starts with the column {_VERSION}. {_REMEDY}")
    table = read_table(path, anchors, _FIGURES.__contains__, _REMEDY, text)
    _check_every_line_was_read(table, text.split("\n"))
    kept: dict[str, Kept] = {}
    for line, record in zip(table.lines, table.records):
        cells = dict(zip(map(column_key, table.header), record))
        name = cells.get("name", "")
        name = name[1:] if name[:2] in ("'=", "'+", "'-", "'@") else name
        try:
            if not name or name in kept:
                raise OptionError(f"'{name}' is listed twice." if name else "it has no name.")
            kept[name] = _of_record(cells)
        except OptionError as error:
            raise FileError(f"'{path}', line {line}: {error} Restore the file, or export it again.") from None
    return kept


def _check_every_line_was_read(table: Table, lines: list[str]) -> None:
    """A table's reader skips lines of text, but here each would be a workload that is no longer checked."""
    header = next(at for at, line in enumerate(lines, 1) if column_key(_VERSION) in column_key(line))
    read = {*table.lines}
    for at, line in enumerate(lines[header:], header + 1):
        if at not in read and line.strip(',;|"\t\r '):
            raise FileError(f"'{table.path}', line {at}: '{line:.40}' is no workload. Remove it, or export it again.")
    if not table.records:
        raise FileError(f"'{table.path}', line {header + 1}: it ends before its first workload. {_REMEDY}")


def _of_record(cells: dict[str, str]) -> Kept:
    if (version := number(cells[column_key(_VERSION)])) != FORMAT_VERSION:
        remedy = "Upgrade npusim." if version and version > FORMAT_VERSION else ""
        raise OptionError(f"its format version is not {FORMAT_VERSION}. {remedy}".strip())
    fail_above = cells.get("failabove", "").split()
    gates_of(fail_above)
    if cells.get("error") and not cells.get("detail"):
        return Kept(None, cells["error"], fail_above)
    figures: dict[str, Any] = {}
    for key, name in _FIGURES.items():
        if name == LATENCY or not is_blank(cells.get(key, "")):
            if (value := number(cells.get(key, ""))) is None or (name == LATENCY and value < 0):
                raise OptionError(f"'{cells.get(key, ''):.40}' is no value for {name}.")
            figures[name] = int(value) if value.is_integer() and not name.endswith(("_us", "_ms")) else value
    try:
        outline = _unpacked(cells.get("detail", ""))
    except (ValueError, zlib.error, msgspec.DecodeError):
        raise OptionError("its cell 'detail' is damaged or cut short.") from None
    return Kept(replace(outline, figures=outline.figures | figures), None, fail_above)
