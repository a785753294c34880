"""ONNX's element types and stored tensors, as dtypes and lazy constants."""

import math
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from compiler.errors import LimitError, ModelError, UnsupportedError
from compiler.frontends.onnx.folding import SMALL
from compiler.ir import Constant, DType
from compiler.ir.constant import Absent, FileSlice, Inline
from compiler.ops.constants import derive, materialise, unpack_nibbles
from compiler.ops.registry import MAX_ELEMENTS

_RENAMED = {
    "DOUBLE": DType.FP64,
    "FLOAT": DType.FP32,
    "FLOAT16": DType.FP16,
    "BFLOAT16": DType.BF16,
    "FLOAT8E4M3FN": DType.FP8_E4M3,
    "FLOAT8E5M2": DType.FP8_E5M2,
}
_NAMES = {code: name for name, code in TensorProto.DataType.items()}
_DTYPES = {code: dtype for code, name in _NAMES.items() if (dtype := _RENAMED.get(name, DType.__members__.get(name)))}
ONNX_TYPES = {dtype: code for code, dtype in _DTYPES.items()}


def dtype_of(code: int, owner: str = "its result") -> DType:
    if code not in _DTYPES:
        raise UnsupportedError(f"The element type {_NAMES.get(code, code)} of {owner} is not supported.")
    return _DTYPES[code]


def constant_of(proto: TensorProto, model_path: Path | None, place: FileSlice | None = None) -> Constant:
    """`place` is where the values lie, if they were left out of `proto`."""
    dtype, shape = dtype_of(proto.data_type, f"tensor '{proto.name}'"), tuple(proto.dims)
    count = math.prod(shape)
    if min(shape, default=0) < 0:
        raise ModelError(f"Tensor '{proto.name}' has the negative shape {list(shape)}.")
    if count > MAX_ELEMENTS:
        raise LimitError(f"The size of tensor '{proto.name}', {list(shape)}, overflows 64 bits.")

    def check(length: int) -> None:
        if length != dtype.nbytes(count):
            raise ModelError(f"Tensor '{proto.name}' ({dtype}{list(shape)}) holds {length} bytes; the file is damaged.")

    if proto.data_location == TensorProto.EXTERNAL:
        recipe = _external(proto, model_path, dtype.nbytes(count))
        constant = Constant(dtype, shape, recipe)
        if isinstance(recipe, FileSlice):
            check(recipe.length)
            if count <= (8 if dtype.is_float else SMALL):  # no weight: shapes and patterns may need it
                with suppress(ModelError):
                    return Constant.of(materialise(constant))
        return constant
    if place:
        check(place.length)
        return Constant(dtype, shape, place)
    if data := proto.raw_data:
        check(len(data))
        return Constant(dtype, shape, Inline(unpack_nibbles(data, dtype, count).tobytes() if dtype.bits < 8 else data))
    if count and not any((proto.float_data, proto.int32_data, proto.int64_data, proto.double_data, proto.uint64_data)):
        return Constant(dtype, shape, Absent(f"tensor '{proto.name}' holds no values"))
    try:
        return Constant.of(numpy_helper.to_array(proto))
    except ValueError:
        raise ModelError(f"The values of tensor '{proto.name}' do not fill its shape; the file is damaged.") from None


def sparse_constant_of(proto: SparseTensorProto, model_path: Path | None) -> Constant:
    values, indices = (constant_of(part, model_path) for part in (proto.values, proto.indices))
    shape = tuple(proto.dims)
    flat = len(indices.shape) == 1
    if flat:
        (indices,) = derive("Reshape", [indices], {"shape": (*indices.shape, 1)})
    zero = Constant.of(np.zeros((), values.dtype.numpy))
    (zeros,) = derive("Fill", [zero], {"shape": (math.prod(shape),) if flat else shape})
    return derive("Reshape", derive("ScatterND", [zeros, indices, values]), {"shape": shape})[0]


def _external(proto: TensorProto, model_path: Path | None, nbytes: int) -> FileSlice | Absent:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = entries.get("location", "")
    relative = Path(os.path.normpath(location.replace("\\", "/")))
    leaves = relative.is_absolute() or relative.parts[:1] == ("..",) or "\0" in location
    if model_path and not leaves:
        # Download caches link the model and its weights into one store, so a link may also lead to the model's side.
        target = (model_path.parent / relative).resolve()
        leaves = not any(map(target.is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent)))
    if leaves:
        raise ModelError(
            f"The external data of tensor '{proto.name}', {location!r}, lies outside the model's folder. "
            "Move the file beside the model and name it by a relative path."
        )
    offset, length = entries.get("offset") or "0", entries.get("length") or str(nbytes)
    if not (location and all(text.isdecimal() and len(text) < 19 for text in (offset, length))):
        raise ModelError(f"The external data of tensor '{proto.name}' needs a location, an offset and a length.")
    if model_path is None:
        return Absent(f"they are in '{location}' and the model was given in memory; give its path")
    return FileSlice(str(target), int(offset), int(length))
