"""Rows to and from Parquet, without importing pandas, which takes longer than most simulations."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args, get_origin, is_typeddict

import pyarrow
import pyarrow.json
import pyarrow.parquet

from compiler.errors import FileError
from npusim.results.encoding import json_lines
from npusim.results.schema import OF_OLDER_RUNS, Columns, Row, columns_of

if TYPE_CHECKING:
    import pandas

_TYPES = {bool: pyarrow.bool_(), int: pyarrow.int64(), float: pyarrow.float64(), str: pyarrow.string()}


def parquet_bytes(rows: Sequence[Mapping[str, Any]], columns: Columns) -> bytes:
    return tables_bytes(iter([_arrow_table(rows, columns)]))


def tables_bytes(tables: Iterator[pyarrow.Table]) -> bytes:
    """One file of at least one table. They have the same columns, and only one is in memory at a time."""
    sink, first = io.BytesIO(), next(tables)
    with pyarrow.parquet.ParquetWriter(sink, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
    return sink.getvalue()


def read_table(data: bytes, path: Path) -> pyarrow.Table:
    try:
        with pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)) as file:
            return file.read(use_threads=False)
    except (OSError, pyarrow.ArrowException):
        raise FileError(f"'{path}' is damaged. Run the model again.") from None


def data_frame(rows: Sequence[Mapping[str, Any]], columns: Columns) -> pandas.DataFrame:
    """List columns hold plain lists."""
    frame = _arrow_table(rows, columns).to_pandas(use_threads=False)
    for name, kind in columns.items():
        if get_origin(kind) is list:
            frame[name] = frame[name].index.to_series().map(lambda at, name=name: rows[at].get(name)).astype(object)
    return frame


def read_rows(data: bytes, columns: Columns, path: Path) -> list[Row]:
    """A column that the release which wrote the file did not have is None, or what it is for one chip."""
    table = read_table(data, path)
    missing = {name: OF_OLDER_RUNS.get(name) for name in columns if name not in table.column_names}
    if (first := next(iter(columns))) in missing:
        raise FileError(f"'{path}' lacks the column '{first}'. Run the model again.")
    return [row | missing for row in table.to_pylist()]


def _arrow_table(rows: Sequence[Mapping[str, Any]], columns: Columns) -> pyarrow.Table:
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
    if is_typeddict(kind):
        return pyarrow.struct([(name, _arrow_type(held)) for name, held in columns_of(kind).items()])
    return pyarrow.list_(_arrow_type(get_args(kind)[0])) if get_origin(kind) is list else _TYPES[kind]
