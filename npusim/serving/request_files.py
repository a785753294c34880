"""Files of requests, as JSON lines or CSV, known by their columns."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from compiler.errors import FileError, LimitError
from compiler.files import PathLike, read_text
from compiler.ir import ceil_div
from npusim.serving.dates import times_us
from npusim.serving.options import MAX_REQUESTS
from npusim.silicon.profiles.table import Table, column_key, is_blank, number, read_table

MAX_LENGTH = 2**21
MOONCAKE_BLOCK_TOKENS = 512
_EXPECTED = (
    "A request file is JSON lines or CSV with timestamp, input_length and output_length, or with the fields of an "
    "Azure, Vidur, BurstGPT or LLMServingSim trace."
)
_WHOLE_FILE_BYTES = 2**24
"""Of a larger file only the start is read, if that is all that is wanted."""
_SPARE_LINES = 1000
_BLOCK_SIZES = tuple(2**power for power in range(15))


class Request(NamedTuple):
    arrival_us: float
    input_tokens: int
    output_tokens: int
    """0 for one that failed when its trace was recorded."""
    prefix: tuple[int, ...] = ()
    """A number for each block at the start of the prompt. Prompts share the blocks that start with equal numbers."""
    block_tokens: int = MOONCAKE_BLOCK_TOKENS
    line: int = 0
    """Of its file."""
    images: int = 0
    image_tokens: int = 0
    """Those of each picture. They end the prompt, and count among its `input_tokens`."""


class _Form(NamedTuple):
    time: str
    input: str
    output: str
    unit_us: float | None
    """None for a date and time."""
    marks_failures: bool = False
    """A request with no tokens in it has failed."""


_MOONCAKE = _Form("timestamp", "input_length", "output_length", 1e3)
_FORMS = (
    _MOONCAKE,
    _Form("TIMESTAMP", "ContextTokens", "GeneratedTokens", None),
    _Form("arrived_at", "num_prefill_tokens", "num_decode_tokens", 1e6),
    _Form("Timestamp", "Request tokens", "Response tokens", 1e6, marks_failures=True),
    _Form("arrival_time_ns", "input_toks", "output_toks", 1e-3),
)


def read_requests(path: PathLike, wanted: int | None = None, needs_times: bool = True) -> list[Request]:
    """In the order of their arrival, the first at time 0. It gives at least those `wanted`, if the file has them."""
    is_huge = os.path.isfile(own := os.path.expanduser(path)) and os.path.getsize(own) > _WHOLE_FILE_BYTES
    text = read_text(path, first_lines=wanted + _SPARE_LINES if wanted and is_huge else None)
    if wanted and is_huge and text.lstrip().startswith("["):  # one JSON list has no lines to count
        text = read_text(path)
    if text.count("\n") > 2 * MAX_REQUESTS:
        raise _too_many(path)
    is_json = re.match(r"(\s*(#|//).*\n)*\s*(\[\s*)?\{", text)
    requests = sorted(
        _json_requests(path, text, needs_times) if is_json else _csv_requests(path, text, needs_times),
        key=lambda each: each.arrival_us,
    )
    if not requests:
        raise FileError(f"'{path}' holds no requests. {_EXPECTED}")
    if len(requests) > MAX_REQUESTS:
        raise _too_many(path)
    first_us, block_tokens = requests[0].arrival_us, _block_tokens(path, requests)
    return [
        request._replace(arrival_us=request.arrival_us - first_us, block_tokens=request.block_tokens or block_tokens)
        for request in requests
    ]


def _block_tokens(path: PathLike, requests: Sequence[Request]) -> int:
    """The tokens behind each of the `hash_ids`, for requests that do not say. The ids usually cover a whole prompt."""
    unsized = [request for request in requests if request.prefix and not request.block_tokens]
    counts = {(request.input_tokens, len(request.prefix)) for request in unsized}

    def covers(size: int) -> bool:
        return all(tokens // size <= ids <= ceil_div(tokens, size) for tokens, ids in counts)

    if covers(MOONCAKE_BLOCK_TOKENS):
        return MOONCAKE_BLOCK_TOKENS
    sizes = list(filter(covers, _BLOCK_SIZES))
    if len(sizes) == 1 and (sizes[0] < MOONCAKE_BLOCK_TOKENS or len({ids for _, ids in counts}) > 1):
        return sizes[0]
    too_many = [own for own in unsized if len(own.prefix) > ceil_div(own.input_tokens, MOONCAKE_BLOCK_TOKENS)]
    if len(sizes) != 1 and not too_many:
        return MOONCAKE_BLOCK_TOKENS  # the ids cover only the shared start of each prompt
    request = (too_many or unsized)[0]
    raise FileError(
        f"'{path}', line {request.line}: the size of a block is unclear from {len(request.prefix):,} hash_ids for "
        f"{request.input_tokens:,} tokens. Give each request a block_size, such as {MOONCAKE_BLOCK_TOKENS}."
    )


def _too_many(path: PathLike) -> LimitError:
    return LimitError(f"'{path}' holds more than {MAX_REQUESTS:,} requests, which is the limit. Keep a part of it.")


def _json_requests(path: PathLike, text: str, needs_times: bool) -> Iterator[Request]:
    for line, record in _json_records(path, text):
        where = f"'{path}', {'entry' if text.lstrip().startswith('[') else 'line'} {line}"
        if not isinstance(record, dict):
            raise FileError(f"{where}: this is not a JSON object. {_EXPECTED}")
        record = {column_key(key): value for key, value in record.items()}
        form = next((form for form in _FORMS if form.unit_us and column_key(form.input) in record), _MOONCAKE)
        time, *lengths = (str(record.get(column_key(name), "")).strip() for name in form[:3])
        arrival_us = _time_us(where, form, time) if time or needs_times else 0.0
        request = _request(where, line, form, arrival_us, lengths)
        yield _with_prefix(where, request, record.get("hashids") or [], str(record.get("blocksize") or ""))


def _with_prefix(where: str, request: Request, blocks: Any, block_size: str) -> Request:
    """Its `block_tokens` are 0 until the whole file has shown them, unless it states a `block_size`."""
    if not isinstance(blocks, list) or None in (numbers := list(map(_block_number, blocks))):
        raise FileError(f"{where}: hash_ids must be a list of whole numbers.")
    tokens = _whole(where, "block_size", block_size) if block_size else 0
    if tokens and len(numbers) > ceil_div(request.input_tokens, tokens):
        raise FileError(f"{where}: {len(numbers):,} hash_ids of {tokens:,} tokens each are more than its prompt has.")
    return request._replace(prefix=tuple(numbers), block_tokens=tokens)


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


def _csv_requests(path: PathLike, text: str, needs_times: bool) -> Iterator[Request]:
    anchors = {column_key(form.input): form for form in _FORMS}
    table = read_table(path, anchors, lambda key: key == "arrivedat", _EXPECTED, text)
    form = next(form for key, form in anchors.items() if table.column(key) is not None)
    if table.column(column_key(form.output)) is None:
        raise FileError(f"'{path}' has no column {form.output}. {_EXPECTED}")
    has_times = table.column(column_key(form.time)) is not None
    if needs_times and not has_times:
        raise FileError(f"'{path}' has no column {form.time}. Give --request-rate, which is inf for all at once.")
    _refuse_stray_lines(table, text.split("\n"), column_key(form.input))
    times, inputs, outputs = (table.cells(column_key(name)) for name in form[:3])
    places = [f"'{path}', line {line}" for line in table.lines]
    if not has_times:
        arrivals_us = [0.0] * len(places)
    elif form.unit_us is None:
        arrivals_us = times_us(times, [f"{where}: {form.time}" for where in places])
    else:
        arrivals_us = [_time_us(where, form, time) for where, time in zip(places, times)]
    prefixes = zip(table.cells("hashids"), table.cells("blocksize"))
    for where, line, arrival_us, *lengths, (ids, size) in zip(
        places, table.lines, arrivals_us, inputs, outputs, prefixes
    ):
        blocks = [] if is_blank(ids) else re.findall(r"[^\s,;|\[\]()]+", ids)
        yield _with_prefix(where, _request(where, line, form, float(arrival_us), lengths), blocks, size)


def _refuse_stray_lines(table: Table, lines: list[str], anchor: str) -> None:
    """A table leaves out what looks like a remark. Among requests, only a comment or a repeated header is one."""
    for line in sorted(set(range(table.lines[0], len(lines) + 1)) - set(table.lines)) if table.lines else ():
        text = lines[line - 1].strip(' \t,;|"')
        if text and text[0] != "#" and anchor not in column_key(text) and (line < table.lines[-1] or text[0].isdigit()):
            raise FileError(f"'{table.path}', line {line}: '{text[:40]}' is no request, with a time and two lengths.")


def _request(where: str, line: int, form: _Form, arrival_us: float, lengths: Sequence[Any]) -> Request:
    if form.marks_failures and _count(lengths[1]) == 0:
        return Request(arrival_us, 0, 0, line=line)
    input_tokens, output_tokens = _whole(where, form.input, lengths[0]), _whole(where, form.output, lengths[1])
    if (tokens := input_tokens + output_tokens) > MAX_LENGTH:
        raise LimitError(f"{where}: a request of {tokens:,} tokens is past the limit of {MAX_LENGTH:,}.")
    return Request(arrival_us, input_tokens, output_tokens, line=line)


def _whole(where: str, name: str, cell: str) -> int:
    if (value := _count(cell)) is None or value < 1 or value != int(value):
        found = f"not '{cell[:40]}'" if cell else "and is missing"
        raise FileError(f"{where}: {name} must be a whole number of 1 or more, {found}.")
    return int(value)


def _count(cell: str) -> float | None:
    """A count is whole, so a mark before three digits groups them. Only 1.000 could be either, and is refused."""
    if re.fullmatch(r"\d{1,3}\.000", cell):
        return None
    if re.fullmatch(r"\d{1,3}([,.'\u2019\s]\d{3})+", cell):
        return number(re.sub(r"\D", "", cell))
    return number(cell.replace(",", "."))


def _time_us(where: str, form: _Form, cell: str) -> float:
    value = number(cell)
    if value is None or form.unit_us is None or not 0 <= value * form.unit_us < 2**53:
        found = f"not '{cell[:40]}'" if cell else "and is missing"
        raise FileError(f"{where}: {form.time} must be a number from 0 up, {found}.")
    return value * form.unit_us
