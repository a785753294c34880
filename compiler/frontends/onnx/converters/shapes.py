"""Constants, shapes, and ops that only rename or rearrange elements."""

import math

import numpy as np

from compiler.errors import ShapeError
from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.tensors import constant_of, dtype_of, sparse_constant_of
from compiler.ir import Constant, DType, Tensor, ceil_div
from compiler.ir.dims import bounds, dim_max, dim_min
from compiler.ops.rules import broadcast

_PLAIN_CONSTANTS = {"value_float": DType.FP32, "value_floats": DType.FP32, "value_int": DType.INT64}


@converts("Constant")
def constant(call: Call) -> Tensor:
    (kind,), path = call.attributes, call.importer.file.path
    if kind.startswith("value_string"):
        call.refuse("it holds strings")
    if kind == "value":
        value = constant_of(call.get(kind), path)
    elif kind == "sparse_value":
        value = sparse_constant_of(call.get(kind), path)
    else:
        value = Constant.of(call.get(kind), _PLAIN_CONSTANTS.get(kind, DType.INT64))
    return call.emitter.graph.add_constant(call.frame.prefix + call.proto.output[0], value)


@converts("ConstantOfShape")
def constant_of_shape(call: Call) -> Tensor:
    given = call.get("value", None)
    value = Constant.of(np.float32(0)) if given is None else constant_of(given, call.importer.file.path)
    return call.emit("Fill", call.emitter.graph.add_constant(f"{call.name}:fill", value), shape=call.numbers(0))


@converts("Shape", "Size")
def shape(call: Call) -> Tensor:
    x = call[0]
    if x.producer:
        call.emitter.absorbed.add(x.producer)
    sizes = x.shape[call.get("start", 0) : call.get("end", None)]
    return call.constant(sizes if call.op == "Shape" else math.prod(sizes))


@converts("Range")
def range_(call: Call) -> Tensor:
    (start,), (limit,), (step,) = (call.numbers(position) for position in range(3))
    if all(isinstance(number, int) or float(number).is_integer() for number in (start, limit, step)):
        start, limit, step = (number if isinstance(number, int) else int(number) for number in (start, limit, step))
        count = ceil_div(limit - start, step) if step > 0 else ceil_div(start - limit, -step)
    else:
        count = math.ceil((call.fixed(limit, "limit") - call.fixed(start, "start")) / step)
    return call.emit("Range", call[0], call[2], count=dim_max(count, 0))


@converts("EyeLike")
def eye_like(call: Call) -> Tensor:
    rows, columns = call[0].shape
    diagonal = call.emit("Add", call.arange(rows, trailing_axes=1), call.get("k", 0))
    dtype = dtype_of(call.get("dtype"), str(call)) if "dtype" in call.attributes else call[0].dtype
    return call.cast(call.emit("Equal", diagonal, call.arange(columns)), dtype)


@converts("Reshape")
def reshape(call: Call) -> Tensor:
    x, copy_zeros = call[0], not call.get("allowzero", 0)
    sizes = call.numbers(1, "shape")
    return call.reshape(x, [x.shape[axis] if size == 0 and copy_zeros else size for axis, size in enumerate(sizes)])


@converts("Flatten")
def flatten(call: Call) -> Tensor:
    x, axis = call[0], call.get("axis", 1)
    axis = axis if axis == len(x.shape) else call.axis(axis, len(x.shape))
    return call.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze")
def squeeze(call: Call) -> Tensor:
    x = call[0]
    axes = {call.axis(axis, len(x.shape)) for axis in call.numbers(1, "axes", ())}
    if any(bounds(x.shape[axis])[0] > 1 for axis in axes):
        raise ShapeError(f"{call} cannot remove the axes {sorted(axes)} of {x}.")
    return call.reshape(x, [dim for axis, dim in enumerate(x.shape) if (axis not in axes if axes else dim != 1)])


@converts("Unsqueeze")
def unsqueeze(call: Call) -> Tensor:
    sizes, axes = list(call[0].shape), call.numbers(1, "axes")
    for axis in sorted(call.axis(axis, len(sizes) + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return call.reshape(call[0], sizes)


@converts("Transpose")
def transpose(call: Call) -> Tensor:
    return call.transpose(call[0], call.get("perm", range(len(call[0].shape))[::-1]))


@converts("Concat")
def concat(call: Call) -> Tensor:
    parts = [x for x in call.inputs if x.shape != (0,)] or call.inputs[:1]
    axis = call.axis(call.get("axis"), len(parts[0].shape))
    return call.concat([x for x in parts if x.shape[axis] != 0] or parts[:1], axis)


@converts("Split")
def split(call: Call) -> tuple[Tensor, ...]:
    x, count = call[0], len(call.proto.output)
    axis = call.axis(call.get("axis", 0), len(x.shape))
    each = ceil_div(x.shape[axis], count)
    even = tuple(dim_max(dim_min(each, x.shape[axis] - each * part), 0) for part in range(count))
    if len(sizes := call.numbers(1, "split", ()) or even) != count:
        raise ShapeError(f"{call} has {count} output(s), but the sizes {list(sizes)}. Give one size for each.")
    return tuple(call.emit_all("Split", x, axis=axis, sizes=sizes))


@converts("Slice")
def slice_(call: Call) -> Tensor:
    x, rank = call[0], len(call[0].shape)
    firsts, ends = call.numbers(1, "starts"), call.numbers(2, "ends")
    axes, strides = call.numbers(3, "axes", range(len(firsts))), call.numbers(4, default=(1,) * len(firsts))
    starts, sizes, steps = [0] * rank, list(x.shape), [1] * rank
    for axis, first, end, step in zip(axes, firsts, ends, strides, strict=True):
        axis = call.axis(axis, rank)
        dim, back = x.shape[axis], int(step < 0)
        first, end = (index + dim if index < 0 else index for index in (first, end))
        first, end = dim_min(dim_max(first, 0), dim - back), dim_min(dim_max(end, -back), dim - back)
        size = dim_max(ceil_div(first - end, -step) if back else ceil_div(end - first, step), 0)
        starts[axis], sizes[axis], steps[axis] = dim_max(first, 0), size, 1 if size in (0, 1) else step
    if tuple(sizes) == x.shape and set(steps) <= {1}:
        return x
    return call.emit("Slice", x, starts=tuple(starts), sizes=tuple(sizes), steps=tuple(steps))


@converts("Expand")
def expand(call: Call) -> Tensor:
    x = call[0]
    try:
        sizes = broadcast(x.shape, call.numbers(1))
    except ShapeError as error:
        raise ShapeError(f"{call}: {error}") from None
    return call.reshape(x, sizes) if math.prod(sizes) == math.prod(x.shape) else call.emit("Expand", x, shape=sizes)


@converts("Tile")
def tile(call: Call) -> Tensor:
    repeats = call.numbers(1)
    return call[0] if repeats == (1,) * len(call[0].shape) else call.emit("Tile", call[0], repeats=repeats)


@converts("Pad")
def pad(call: Call) -> Tensor:
    x, rank = call[0], len(call[0].shape)
    amounts, axes = call.numbers(1, "pads"), call.numbers(3, default=range(rank))
    pads = [0] * 2 * rank
    for axis, leading, trailing in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        pads[call.axis(axis, rank)], pads[rank + call.axis(axis, rank)] = leading, trailing
    if (mode := call.get("mode", "constant")) not in ("constant", "reflect", "edge", "wrap"):
        call.refuse(f"its mode is '{mode}'")
    value = call.optional(2) or call.get("value", 0) or None
    if isinstance(value, Tensor) and (not value.elements or ((known := call.known(value)) is not None and known == 0)):
        value = None
    return call.emit("Pad", x, value, pads=tuple(pads), mode=mode) if set(pads) - {0} else x


@converts("DepthToSpace")
def depth_to_space(call: Call) -> Tensor:
    (n, c, h, w), block = call[0].shape, call.get("blocksize")
    if call.get("mode", "DCR") == "DCR":
        y = call.transpose(call.reshape(call[0], (n, block, block, c // block**2, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        y = call.transpose(call.reshape(call[0], (n, c // block**2, block, block, h, w)), (0, 1, 4, 2, 5, 3))
    return call.reshape(y, (n, c // block**2, h * block, w * block))


@converts("SpaceToDepth")
def space_to_depth(call: Call) -> Tensor:
    (n, c, h, w), block = call[0].shape, call.get("blocksize")
    perm = (0, 3, 5, 1, 2, 4) if call.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    y = call.transpose(call.reshape(call[0], (n, c, h // block, block, w // block, block)), perm)
    return call.reshape(y, (n, c * block**2, h // block, w // block))
