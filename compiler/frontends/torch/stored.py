"""The weights in a `.pt2` file, as recipes that point into it. A timing run reads none of them."""

import math
import struct
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from compiler.frontends.builder.spelling import to_dtype
from compiler.frontends.torch.program import Size, Value
from compiler.ir import Constant
from compiler.ir.constant import Absent, FileSlice
from compiler.ops.constants import derive

DTYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1)),
    **dict(enumerate(("complex32", "complex64", "complex128", "bool", "bfloat16"), 9)),
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    34: "uint32",
    35: "uint64",
}
_MAX_STRIDED_ELEMENTS = 2**24


def size_of(size: Mapping[str, Any]) -> Size:
    return int(size["as_int"]) if "as_int" in size else str(size["as_expr"]["expr_str"])


class StoredWeights:
    def __init__(
        self, archive: zipfile.ZipFile, file: Path, graph_entry: str, read_json: Callable[[zipfile.ZipFile, str], Any]
    ) -> None:
        self._archive, self._file = archive, file
        self._places: dict[str, tuple[str, Mapping[str, Any]]] = {}
        self._shared: dict[Any, Constant] = {}
        root, _, model = graph_entry.removesuffix(".json").rpartition("models/")
        for kind in ("weights", "constants"):
            folder = f"{root}data/{kind}/"
            if (index := f"{folder}{model}_{kind}_config.json") in archive.NameToInfo:
                for name, place in read_json(archive, index)["config"].items():
                    if not place["use_pickle"]:
                        self._places[name] = folder + place["path_name"], place["tensor_meta"]

    def constant(self, name: str, value: Value) -> Constant:
        dtype, shape = to_dtype(value.dtype), tuple(map(int, value.sizes))
        if name not in self._places:
            return Constant(dtype, shape, Absent(f"'{name}' is stored as a pickle, which could run code if loaded"))
        entry, meta = self._places[name]
        strides, first = tuple(int(size_of(size)) for size in meta["strides"]), int(size_of(meta["storage_offset"]))
        if value.is_complex:
            strides, first = (*(2 * stride for stride in strides), 1), 2 * first
        span = 1 + sum((dim - 1) * stride for dim, stride in zip(shape, strides)) if all(shape) else 0
        info = self._archive.NameToInfo.get(entry)
        if info is None or info.file_size < dtype.nbytes(first + span) or min(first, *strides, 0) < 0:
            return Constant(dtype, shape, Absent(f"the file holds no values for '{name}'"))
        if info.compress_type != zipfile.ZIP_STORED:
            return Constant(dtype, shape, Absent("the file was compressed after torch.export.save wrote it"))
        key = entry, dtype, shape, strides, first
        if key not in self._shared:
            place = FileSlice(str(self._file.resolve()), self._start(info) + dtype.nbytes(first), dtype.nbytes(span))
            self._shared[key] = _strided(Constant(dtype, (span,), place), shape, strides)
        return self._shared[key]

    def _start(self, info: zipfile.ZipInfo) -> int:
        """An entry's bytes follow its local header, whose last two fields are the lengths of its variable parts."""
        with self._file.open("rb") as stream:
            stream.seek(info.header_offset + 26)
            return info.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4).ljust(4, b"\0")))


def _strided(flat: Constant, shape: tuple[int, ...], strides: tuple[int, ...]) -> Constant:
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    stored = tuple(shape[axis] for axis in order)
    if all(shape[axis] == 1 or strides[axis] == math.prod(stored[i + 1 :]) for i, axis in enumerate(order)):
        moved = [axis for axis in order if shape[axis] != 1]
        if moved == sorted(moved):
            return Constant(flat.dtype, shape, flat.recipe)
        perm = tuple(map(order.index, range(len(shape))))
        return derive("Transpose", [Constant(flat.dtype, stored, flat.recipe)], {"perm": perm})[0]
    if math.prod(shape) > _MAX_STRIDED_ELEMENTS:
        return Constant(flat.dtype, shape, Absent("one is a large strided view; make it contiguous before exporting"))
    places = sum(index * stride for index, stride in zip(np.indices(shape, sparse=True), strides))
    return derive("Gather", [flat, Constant.of(places)])[0]
