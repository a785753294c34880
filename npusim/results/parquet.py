"""Rows to and from Parquet, without importing pandas, which takes longer than most simulations."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow
import pyarrow.json
import pyarrow.parquet

from compiler.errors import FileError
from npusim.results.encoding import json_lines
from npusim.results.schema import ONE_CHIP, Columns, Row

if TYPE_CHECKING:
    import pandas

_TYPES = {bool: pyarrow.bool_(), int: pyarrow.int64(), float: pyarrow.float64(), str: pyarrow.string()}


def parquet_bytes(rows: Sequence[Row], columns: Columns) -> bytes:
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(_arrow_table(rows, columns), sink)
    return bytes(sink.getvalue())


def data_frame(rows: Sequence[Row], columns: Columns) -> pandas.DataFrame:
    """List columns hold plain lists."""
    frame = _arrow_table(rows, columns).to_pandas(use_threads=False)
    for name, kind in columns.items():
        if isinstance(kind, list):
            frame[name] = frame[name].index.to_series().map(lambda at, name=name: rows[at].get(name)).astype(object)
    return frame


def read_rows(data: bytes, columns: Columns, path: Path) -> list[Row]:
    """A column that the release which wrote the file did not have is None, or what it is for one chip."""
    try:
        with pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)) as file:
            table = file.read(use_threads=False)
    except (OSError, pyarrow.ArrowException):
        raise FileError(f"'{path}' is damaged. Run the model again.") from None
    missing = {name: ONE_CHIP.get(name) for name in columns if name not in table.column_names}
    if (first := next(iter(columns))) in missing:
        raise FileError(f"'{path}' lacks the column '{first}'. Run the model again.")
    return [row | missing for row in table.to_pylist()]


def _arrow_table(rows: Sequence[Row], columns: Columns) -> pyarrow.Table:
    """Goes through JSON, because pyarrow's constructors import pandas to see whether they were given its objects."""
    schema = pyarrow.schema([(name, _arrow_type(kind)) for name, kind in columns.items()])
    lines = json_lines(rows or [{}])
    table = pyarrow.json.read_json(
        pyarrow.BufferReader(lines),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
    )
    return table.slice(0, len(rows))


def _arrow_type(kind: Any) -> pyarrow.DataType:
    return pyarrow.list_(_arrow_type(kind[0])) if isinstance(kind, list) else _TYPES[kind]
