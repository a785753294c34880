"""Files of requests, known by their columns: Mooncake's JSON lines, and Azure's and Vidur's CSV."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from compiler.errors import FileError, LimitError
from compiler.files import PathLike, read_text
from npusim.serving.options import MAX_REQUESTS
from npusim.silicon.profiles.table import Table, column_key, number, read_table

MAX_LENGTH = 2**21
MOONCAKE_BLOCK_TOKENS = 512
_EXPECTED = (
    "A request file is JSON lines with timestamp, input_length and output_length, or CSV with the columns TIMESTAMP, "
    "ContextTokens and GeneratedTokens, or with arrived_at, num_prefill_tokens and num_decode_tokens."
)
_WRITTEN_DATE = re.compile(r"(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4}),?[ T]+(\d{1,2})(:.*?)\s*([AP]M)?", re.IGNORECASE)


class Request(NamedTuple):
    arrival_us: float
    input_tokens: int
    output_tokens: int
    prefix: tuple[int, ...] = ()
    """A number for each block at the start of the prompt. Prompts share the blocks that start with equal numbers."""
    block_tokens: int = MOONCAKE_BLOCK_TOKENS
    line: int = 0
    """Of its file."""


class _Form(NamedTuple):
    time: str
    input: str
    output: str
    unit_us: float | None
    """None for a date and time."""


_MOONCAKE = _Form("timestamp", "input_length", "output_length", 1e3)
_FORMS = (
    _MOONCAKE,
    _Form("TIMESTAMP", "ContextTokens", "GeneratedTokens", None),
    _Form("arrived_at", "num_prefill_tokens", "num_decode_tokens", 1e6),
)


def read_requests(path: PathLike) -> list[Request]:
    """In the order of their arrival, the first at time 0."""
    text = read_text(path)
    if text.count("\n") > 2 * MAX_REQUESTS:
        raise _too_many(path)
    is_json = re.match(r"(\s*(#|//).*\n)*\s*(\[\s*)?\{", text)
    requests = sorted(
        _json_requests(path, text) if is_json else _csv_requests(path, text), key=lambda each: each.arrival_us
    )
    if not requests:
        raise FileError(f"'{path}' holds no requests. {_EXPECTED}")
    if len(requests) > MAX_REQUESTS:
        raise _too_many(path)
    return [request._replace(arrival_us=request.arrival_us - requests[0].arrival_us) for request in requests]


def _too_many(path: PathLike) -> LimitError:
    return LimitError(f"'{path}' holds more than {MAX_REQUESTS:,} requests, which is the limit. Keep a part of it.")


def _json_requests(path: PathLike, text: str) -> Iterator[Request]:
    for line, record in _json_records(path, text):
        where = f"'{path}', {'entry' if text.lstrip().startswith('[') else 'line'} {line}"
        if not isinstance(record, dict):
            raise FileError(f"{where}: this is not a JSON object. {_EXPECTED}")
        record = {column_key(key): value for key, value in record.items()}
        blocks = record.get("hashids") or []
        if not isinstance(blocks, list) or None in (numbers := list(map(_block_number, blocks))):
            raise FileError(f"{where}: hash_ids must be a list of whole numbers.")
        cells = [str(record.get(column_key(name), "")).strip() for name in _MOONCAKE[:3]]
        yield _request(where, _MOONCAKE, *cells)._replace(prefix=tuple(numbers), line=line)


def _block_number(block: Any) -> Any:
    with suppress(TypeError, ValueError, OverflowError):
        return int(block) if not isinstance(block, float) or block.is_integer() else None
    return None


def _json_records(path: PathLike, text: str) -> Iterator[tuple[int, Any]]:
    """An object a line, or one list of them."""
    whole = text.lstrip().startswith("[")
    for line, part in enumerate([text] if whole else text.split("\n"), 1):
        if part.strip() and not part.lstrip().startswith(("#", "//")):
            try:
                decoded = msgspec.json.decode(part)
            except (msgspec.DecodeError, RecursionError) as error:
                raise FileError(f"'{path}'{'' if whole else f', line {line}'}: {error}.") from None
            yield from enumerate(decoded, 1) if whole else [(line, decoded)]


def _csv_requests(path: PathLike, text: str) -> Iterator[Request]:
    anchors = {column_key(form.input): form for form in _FORMS}
    table = read_table(path, anchors, lambda key: key == "arrivedat", _EXPECTED)
    form = next(form for key, form in anchors.items() if table.column(key) is not None)
    for name in form[:3]:
        if table.column(column_key(name)) is None:
            raise FileError(f"'{path}' has no column {name}. {_EXPECTED}")
    _refuse_stray_lines(table, text.split("\n"), column_key(form.input))
    times, inputs, outputs = (table.cells(column_key(name)) for name in form[:3])
    if form.unit_us is None:
        times = _iso_dates(path, times)
    for line, *cells in zip(table.lines, times, inputs, outputs):
        yield _request(f"'{path}', line {line}", form, *map(str, cells))._replace(line=line)


def _refuse_stray_lines(table: Table, lines: list[str], anchor: str) -> None:
    """A table leaves out what looks like a remark. Among requests, only a comment or a repeated header is one."""
    for line in sorted(set(range(table.lines[0], len(lines) + 1)) - set(table.lines)) if table.lines else ():
        text = lines[line - 1].strip(' \t,;|"')
        if text and text[0] != "#" and anchor not in column_key(text) and (line < table.lines[-1] or text[0].isdigit()):
            raise FileError(f"'{table.path}', line {line}: '{text[:40]}' is no request, with a time and two lengths.")


def _request(where: str, form: _Form, time: str, *lengths: str) -> Request:
    counts = []
    for name, cell in zip(form[1:], lengths):
        if (value := _count(cell)) is None or value < 1 or value != int(value):
            found = f"not '{cell[:40]}'" if cell else "and is missing"
            raise FileError(f"{where}: {name} must be a whole number of 1 or more, {found}.")
        counts.append(int(value))
    if sum(counts) > MAX_LENGTH:
        raise LimitError(f"{where}: a request of {sum(counts):,} tokens is past the limit of {MAX_LENGTH:,}.")
    if (time_us := _time_us(time, form.unit_us)) is None:
        wanted = "a number from 0 up" if form.unit_us else "a date and time such as 2023-11-16 18:15:46.68"
        raise FileError(f"{where}: {form.time} must be {wanted}, not '{time[:40]}'.")
    return Request(time_us, counts[0], counts[1])


def _count(cell: str) -> float | None:
    """A count is whole, so a mark before three digits groups them. Only 1.000 could be either, and is refused."""
    if re.fullmatch(r"\d{1,3}\.000", cell):
        return None
    if re.fullmatch(r"\d{1,3}([,.'\u2019\s]\d{3})+", cell):
        return number(re.sub(r"\D", "", cell))
    return number(cell.replace(",", "."))


def _time_us(cell: str, unit_us: float | None) -> float | None:
    if unit_us:
        return value * unit_us if (value := number(cell)) is not None and 0 <= value * unit_us < 2**53 else None
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        return None
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6)


def _iso_dates(path: PathLike, cells: list[str]) -> list[str]:
    """Dates as a spreadsheet rewrites them. Whether the day or the month comes first must show, if it matters."""
    matches = [_WRITTEN_DATE.fullmatch(cell) for cell in cells]
    days = {(int(match[1]), int(match[2])) for match in matches if match and len(match[1]) < 4}
    day_first = any(first > 12 for first, _ in days)
    if len(days) > 1 and max(map(max, days)) <= 12:
        example = next(match[0] for match in matches if match and len(match[1]) < 4)
        raise FileError(f"In '{path}', '{example}' may start with the day or the month. Write dates as 2023-11-16.")

    def iso(match: re.Match[str]) -> str:
        first, second, third, hour = map(int, match.groups()[:4])
        year, month, day = (third, second, first) if day_first else (third, first, second)
        year, month, day = (first, second, third) if len(match[1]) == 4 else (year, month, day)
        hour = hour % 12 + 12 * (match[6].upper() == "PM") if match[6] else hour
        return f"{year + 2000 * (year < 100)}-{month:02}-{day:02} {hour:02}{match[5]}"

    return [iso(match) if match else cell for match, cell in zip(matches, cells)]
