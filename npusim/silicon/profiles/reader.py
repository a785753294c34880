"""The Ascend profiler's `kernel_details` and `op_summary` files, in their many layouts."""

import json
import os
import re
import unicodedata
from functools import cache
from itertools import zip_longest
from pathlib import Path

from compiler.errors import FileError
from compiler.files import PathLike
from compiler.ir import Shape
from compiler.ir.program import Pipe
from npusim.silicon.profiles.rows import Measurement, Operand, Profile, Row
from npusim.silicon.profiles.table import Table, column_key, is_blank, number, read_table

MAX_RANK = 16
MAX_OPERANDS = 1024

_TYPE = ("optype", "type")
_OPERANDS = [f"{side}{part}" for side in ("input", "output") for part in ("shapes", "datatypes", "formats")]
_MICROSECONDS = {"us": 1.0, "": 1.0, "ms": 1e3, "ns": 1e-3, "s": 1e6}
_PIPE_COLUMN = re.compile(r"(aic|aiv)?(mac|vec|scalar|mte[123]|fixpipe)(?:exe)?timeus")
_PIPES = {"mac": Pipe.CUBE, "vec": Pipe.VECTOR}
_BESIDE_CUBE = {Pipe.SCALAR: Pipe.VECTOR_SCALAR, Pipe.MTE2: Pipe.VECTOR_MTE2}
_EXPECTED = "Give the profiler's kernel_details.csv or op_summary_*.csv, which have a 'Type' or 'OP Type' column."
HOW_TO_RECORD_SHAPES = (
    "Profile again at level 1 or above: torch_npu.profiler with ProfilerLevel.Level1 and record_shapes=True, "
    "or msprof --task-time=l1."
)


def read_profile(path: PathLike) -> Profile:
    """`path` is the file, or a profiler's output folder with one such file in it.

    A row whose cells make no sense is kept, with its `problem` set.
    """
    table = read_table(_file_in(path), _TYPE, _is_numeric, _EXPECTED)
    if not table.records:
        raise FileError(f"'{table.path}' has a header but no rows. {_EXPECTED}")
    if table.column("inputshapes") is None and table.column("count") is not None:
        raise FileError(
            f"'{table.path}' is the profiler's table of totals by type, which lists no kernels. "
            "Give the kernel_details.csv or op_summary_*.csv beside it."
        )
    if table.column("inputshapes") is None:
        raise FileError(f"'{table.path}' has no 'Input Shapes', so nothing to replay. {HOW_TO_RECORD_SHAPES}")
    for key, title in (("inputdatatypes", "Input Data Types"), ("outputshapes", "Output Shapes")):
        if table.column(key) is None:
            raise FileError(f"'{table.path}' has no '{title}' column. Keep all of the profiler's operand columns.")
    described = [*_OPERANDS, "attributes", "hf32eligible", "cache", "timer", "group"]
    rows = list(map(cache(_row), table.cells(*_TYPE), *(table.cells(key) for key in described)))
    measurements = _measurements(table)
    for index, row in enumerate(rows):
        if row.problem and not table.records[index][-1]:  # a short row: its cells may have slid into other columns
            measurements[index] = Measurement()
    return Profile(rows, measurements, table.cells("opname", "name"), table)


def _file_in(path: PathLike) -> PathLike:
    folder = Path(os.path.expanduser(path))
    if not os.path.isdir(folder):
        return path
    for name in ("kernel_details*.csv", "op_summary*.csv"):
        found = sorted(file for depth in range(4) for file in folder.glob("*/" * depth + name))
        if len(found) > 1:
            raise FileError(f"'{path}' holds {len(found)} profiles. Name one, such as '{found[0]}'.")
        if found:
            return found[0]
    raise FileError(f"The folder '{path}' holds no profile. {_EXPECTED}")


def _is_numeric(key: str) -> bool:
    return "duration" in key or key.endswith(("timeus", "ratio", "rate"))


def _row(*written: str) -> Row:
    type_, *cells = (unicodedata.normalize("NFKC", cell) for cell in written)
    attributes, hf32, cache_state, timer, group = ("" if is_blank(cell) else cell for cell in cells[6:])
    try:
        return Row(
            type_,
            _operands(*cells[:3]),
            _operands(*cells[3:6]),
            _attributes(attributes, hf32.lower() in ("yes", "true", "1")),
            _choice("Cache", cache_state, r"|cold|warm|rotate:[1-9]\d{0,2}", "cold, warm or rotate:N"),
            _choice("Timer", timer or "profiler", "profiler|events", "profiler or events"),
            group.lower(),
        )
    except ValueError as error:
        return Row(type_, group=group.lower(), problem=str(error))


def _choice(title: str, cell: str, pattern: str, choices: str) -> str:
    value = cell.lower().replace(" ", "").rstrip(".")
    if not re.fullmatch(pattern, value):
        raise ValueError(f"its {title} is '{cell[:40]}', not {choices}")
    return value


def _attributes(cell: str, hf32: bool) -> str:
    try:
        attributes = json.loads(cell.replace("“", '"').replace("”", '"') or "{}")
    except (ValueError, RecursionError):
        attributes = None
    if not isinstance(attributes, dict):
        raise ValueError('its Attributes are not a JSON object such as {"transpose_b": true}')
    return json.dumps({"hf32": True, **attributes} if hf32 else attributes, sort_keys=True)


def _operands(shapes: str, dtypes: str, formats: str) -> tuple[Operand | None, ...]:
    shapes = shapes.strip("\"'“” \t")
    if shapes and is_blank(shapes):
        return ()
    columns = [[part.strip("\"' ").upper() for part in cell.split(";")] for cell in (shapes, dtypes, formats)]
    if len(columns[1]) > MAX_OPERANDS:
        raise ValueError(f"it has more than {MAX_OPERANDS} operands")
    operands: list[Operand | None] = []
    for text, dtype, format_ in zip_longest(*columns, fillvalue=""):
        shape, dtype, format_ = _shape(text), dtype.removeprefix("DT_"), format_.removeprefix("FORMAT_")
        untyped = is_blank(dtype) or dtype == "UNDEFINED"
        if untyped and shape:
            raise ValueError(f"the operand of shape {list(shape)} has no data type")
        absent = untyped or (format_ == "NULL" and not shape)
        operands.append(None if absent else Operand(shape, dtype, "ND" if is_blank(format_) else format_))
    while operands and operands[-1] is None:
        operands.pop()
    return tuple(operands)


def _shape(text: str) -> Shape:
    dims = [dim.strip() for dim in text.strip("[]() ").split(",") if dim.strip()]
    if any(re.fullmatch(r"-\d+", dim) for dim in dims):
        raise ValueError(f"the shape '{text[:40]}' was not known when it was recorded")
    if len(dims) > MAX_RANK or not all(re.fullmatch(r"\d{1,18}", dim) for dim in dims):
        raise ValueError(f"'{text[:40]}' is not a shape (a cell is missing, or a spreadsheet made a number of it)")
    return tuple(map(int, dims))


def _measurements(table: Table) -> list[Measurement]:
    pipes = [
        (position, match[1] == "aiv", _PIPES.get(match[2]) or Pipe(match[2]))
        for position, title in enumerate(table.header)
        if (match := _PIPE_COLUMN.fullmatch(column_key(title)))
    ]
    columns = table.cells("blockdim", "blocknum"), table.cells("kernels"), table.cells("acceleratorcore", "tasktype")
    return [
        Measurement(duration, int(number(blocks) or 0) or None, _pipe_times(record, pipes), kernels, core.upper())
        for record, duration, blocks, kernels, core in zip(table.records, _durations(table), *columns)
    ]


def _durations(table: Table) -> list[float | None]:
    for unit, scale in _MICROSECONDS.items():
        if (position := table.column(f"taskduration{unit}", f"duration{unit}")) is None:
            continue
        durations = []
        for line, record in zip(table.lines, table.records):
            value = number(record[position])
            if not is_blank(record[position]) and (value is None or not 0 <= value < 1e15):
                raise FileError(
                    f"'{table.path}', line {line}: '{record[position][:40]}' is not a duration. "
                    f"Write a number under '{table.header[position]}', or leave the cell empty."
                )
            durations.append(value * scale if value else None)
        return durations
    return [None] * len(table.records)


def _pipe_times(record: list[str], pipes: list[tuple[int, bool, Pipe]]) -> dict[Pipe, float]:
    busy = [(on_vector, pipe, time) for position, on_vector, pipe in pipes if (time := number(record[position]))]
    mixed = len({on_vector for on_vector, _, _ in busy}) == 2
    return {_BESIDE_CUBE.get(pipe, pipe) if mixed and on_vector else pipe: time for on_vector, pipe, time in busy}
