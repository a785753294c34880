"""Lists of whole-model latencies: a row names a model file, how it was compiled, and how long it took."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compiler.errors import FileError
from compiler.files import PathLike
from npusim.silicon.profiles.table import has_column, is_blank, number, read_table

_MICROSECONDS = {"latencyms": 1e3, "latencyus": 1.0}
_SUFFIXES = ("", ".onnx", ".onnx.gz", ".pt2")
_FLAGS = ("aipp", "smallchannel")
_YES, _NO = ("1", "1.0", "true", "yes", "y"), ("0", "0.0", "false", "no", "n")
_EXPECTED = "A list of latencies has the columns model and latency_ms, and maybe soc, input_shape, aipp, small_channel."


@dataclass(frozen=True, slots=True)
class Latency:
    name: str
    model: Any
    """The path of the model's file if there is one beside the list; otherwise a built-in workload, or a graph."""
    soc: str
    input_shape: str
    """In atc's syntax."""
    aipp: bool
    small_channel: bool
    latency_us: float
    high_performance: tuple[str, ...] = ()
    """The ops that were built in that mode."""


def is_latency_list(path: PathLike) -> bool:
    """Whether the file has a latency column, as no profile does."""
    return has_column(path, _MICROSECONDS)


def read_latencies(path: PathLike) -> list[Latency]:
    table = read_table(path, _MICROSECONDS, _MICROSECONDS.__contains__, _EXPECTED)
    if table.column("model") is None or not table.records:
        raise FileError(f"'{path}' names no model. {_EXPECTED}")
    key = next(key for key in _MICROSECONDS if table.column(key) is not None)
    folder = Path(os.path.expanduser(path)).parent
    columns = [table.cells(title) for title in ("model", "soc", "inputshape", key, "highperformance", *_FLAGS)]
    latencies = []
    for line, name, soc, input_shape, latency, quick, *flags in zip(table.lines, *columns):
        where, value = f"'{path}', line {line}", number(latency)
        if not name or value is None or value <= 0:
            raise FileError(f"{where}: it needs a model and a latency above zero, but has '{name}' and '{latency}'.")
        files = (str(folder / f"{name}{suffix}") for suffix in _SUFFIXES)
        model = next(filter(os.path.isfile, files), name)
        aipp, small_channel = (_flag(cell, where) for cell in flags)
        ops = () if is_blank(quick) else tuple(quick.replace(",", " ").split())
        latencies.append(Latency(name, model, soc, input_shape, aipp, small_channel, value * _MICROSECONDS[key], ops))
    return latencies


def _flag(cell: str, where: str) -> bool:
    if not is_blank(cell) and cell.lower() not in _YES + _NO:
        raise FileError(f"{where}: '{cell}' is neither 0 nor 1.")
    return cell.lower() in _YES
