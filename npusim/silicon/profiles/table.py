"""CSV files as profilers and spreadsheets write them: any delimiter, title rows, short rows, decimal commas."""

import csv
import io
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice

from compiler.errors import FileError, LimitError
from compiler.files import PathLike, read_text

MAX_ROWS = 2_000_000
_HEADER_WITHIN_LINES = 100
_DELIMITERS = ",;\t|"
_BLANKS = frozenset({"", "n/a", "na", "#n/a", "nan", "null", "none", "-", "--", "—"})
_TOTALS = frozenset({"total", "totals", "grandtotal", "subtotal", "合计", "总计", "小计"})
_GROUPING = str.maketrans("", "", " '’_")
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WRITTEN_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_GROUPED_BY = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}


def column_key(title: str) -> str:
    """A title without its case, spacing and punctuation: `Task Duration(us)` is `taskdurationus`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", title).lower().replace("μ", "u"))


def is_blank(cell: str) -> bool:
    return cell.lower() in _BLANKS


def number(cell: str) -> float | None:
    """The value of a cell in a column of numbers, if it holds a finite one."""
    value = float(cell) if _PLAIN_NUMBER.fullmatch(cell) else math.inf
    return value if math.isfinite(value) else None


@dataclass(frozen=True, slots=True)
class Table:
    """Cells are stripped, and every record is as long as the header. Numbers are written with a decimal point."""

    path: str
    header: list[str]
    records: list[list[str]]
    lines: list[int]
    """The line of the file on which each record ends."""

    def column(self, *keys: str) -> int | None:
        """The position of the first of these columns that it has."""
        own = [column_key(title) for title in self.header]
        return next((own.index(key) for key in keys if key in own), None)

    def cells(self, *keys: str) -> list[str]:
        position = self.column(*keys)
        return [""] * len(self.records) if position is None else [record[position] for record in self.records]


def read_table(
    path: PathLike,
    anchors: Collection[str],
    is_numeric: Callable[[str], object],
    expected: str,
    text: str | None = None,
) -> Table:
    """The header is the first line with one of the `anchors` among its keys.

    `expected` describes a good file, and `text` is its content if that has been read.
    """
    if str(path).lower().endswith((".xlsx", ".xls", ".ods")):
        raise FileError(f"'{path}' is a workbook. Save its sheet as CSV.")
    text = read_text(path) if text is None else text
    delimiter, skipped = _find_header(text, anchors) or ("", 0)
    if not delimiter:
        raise FileError(f"'{path}' {'has no header that npusim knows' if text.strip() else 'is empty'}. {expected}")
    if text.count("\n") - skipped - text.endswith("\n") > MAX_ROWS:
        raise LimitError(f"'{path}' has more than {MAX_ROWS:,} rows. Keep one step of the profile.")
    records = _records(text, delimiter, skipped, path)
    header = next(records)[1]
    separated = len(header)
    while not header[-1]:
        header.pop()
    table = Table(str(path), header, [], [])
    anchor = table.column(*anchors) or 0
    overfull = []
    has_blank_ends = False
    for line, written in records:
        cells = (written + [""] * len(header))[: len(header)]
        if cells == header or not _is_data(cells, anchor):  # joined files repeat the header
            continue
        if any(written[len(header) :]):
            raise _too_many_cells(table, line)
        if len(written) > separated and cells[-1]:
            overfull.append(line)
        has_blank_ends |= len(written) <= separated and not cells[-1]
        table.records.append(cells)
        table.lines.append(line)
    if overfull and has_blank_ends:  # a cell has slid into a column that other rows leave blank
        raise _too_many_cells(table, overfull[0])
    _use_decimal_points(table, [i for i, title in enumerate(header) if is_numeric(column_key(title))], delimiter)
    return table


def has_column(path: PathLike, keys: Collection[str]) -> bool:
    """Whether it is a file whose header has one of these keys."""
    try:
        return _find_header(read_text(path), keys) is not None
    except FileError:
        return False


def csv_text(records: Iterable[Sequence[str]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(_inert, record) for record in records)
    return output.getvalue()


def _too_many_cells(table: Table, line: int) -> FileError:
    return FileError(
        f"'{table.path}', line {line}: it has more cells than the header's {len(table.header)}. Write numbers without "
        "a mark between thousands, put quotes around a cell that holds the separator, and give every column a title."
    )


def _is_data(cells: list[str], anchor: int) -> bool:
    """False for an empty row, a total, a row of units, and a line of text."""
    filled = [cell for cell in cells if cell]
    label = cells[anchor] if cells[anchor][:1].isalpha() else "".join(filled[:1])
    if column_key(label) in _TOTALS:
        return False
    return cells[anchor].isidentifier() or (len(filled) > 1 and any(map(str.isdigit, "".join(filled))))


def _inert(cell: str) -> str:
    runs = len(cell) > 1 and cell[0] in "=+-@\t\r" and not _PLAIN_NUMBER.fullmatch(cell)
    return f"'{cell}" if runs else cell


def _find_header(text: str, anchors: Collection[str]) -> tuple[str, int] | None:
    for skipped, line in enumerate(text[: 2**20].split("\n")[:_HEADER_WITHIN_LINES]):
        for delimiter in _DELIMITERS:
            titles = [title for title in line.split(delimiter) if title.strip()]
            if len(titles) > 1 and any(column_key(title) in anchors for title in titles):
                return delimiter, skipped
    return None


def _records(text: str, delimiter: str, skipped: int, path: PathLike) -> Iterator[tuple[int, list[str]]]:
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    reader = csv.reader(islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield skipped + reader.line_num, [sys.intern(cell.strip()) for cell in cells]  # most cells repeat
    except csv.Error as error:
        raise FileError(f"'{path}', line {skipped + reader.line_num}: {error}. Look for an unclosed quote.") from None


def _use_decimal_points(table: Table, columns: list[int], delimiter: str) -> None:
    unusual: dict[int, dict[str, str]] = {}
    for i in columns:
        distinct = filterfalse(_PLAIN_NUMBER.fullmatch, {record[i] for record in table.records})
        cells = ((cell, unicodedata.normalize("NFKC", cell).translate(_GROUPING)) for cell in distinct)
        if written := {cell: digits for cell, digits in cells if _WRITTEN_NUMBER.fullmatch(digits)}:
            unusual[i] = written
            for record in table.records:
                record[i] = written.get(record[i], record[i])
    if not unusual:
        return
    shown = {i: _marks_shown(record[i] for record in table.records) for i in columns}
    elsewhere = {mark: example for marks in shown.values() for mark, example in marks.items()}
    with_commas = {i for i, written in unusual.items() if any("," in cell for cell in written.values())}
    for i in sorted(with_commas | set(columns if "," in elsewhere else ())):
        numbers = [record for record in table.records if _WRITTEN_NUMBER.fullmatch(record[i])]
        marks = shown[i] or elsewhere or ({",": ""} if delimiter == ";" else {})
        if not shown[i] and len(marks) > 1:  # each column keeps its own mark
            marks = {"," if any("," in record[i] for record in numbers) else ".": ""}
        if len(marks) != 1 and (doubtful := next((own[i] for own in numbers if not own[i].isdigit()), "")):
            examples = " and ".join(f"'{cell}'" for cell in shown[i].values() or [doubtful])
            raise FileError(
                f"In '{table.path}', the decimal mark of {examples} under '{table.header[i]}' is unclear. "
                "Write every number like 1234.5."
            )
        translation = str.maketrans(",", ".", ".") if "," in marks else str.maketrans("", "", ",")
        for record in numbers:
            record[i] = sys.intern(record[i].translate(translation))


def _marks_shown(cells: Iterable[str]) -> dict[str, str]:
    """The decimal marks that these numbers prove, with an example of each. `1,234` proves nothing."""
    lasts = ((max(".,", key=cell.rfind), cell) for cell in cells if _WRITTEN_NUMBER.fullmatch(cell))
    return {mark: cell for mark, cell in lasts if mark in cell and not _GROUPED_BY[mark].fullmatch(cell)}
