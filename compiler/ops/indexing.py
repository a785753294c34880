"""Reading and writing by index, and the ops whose size depends on the data.

Such an op takes its size as the attribute `count`: a symbol whose name starts with "#". It is timed and allocated at
the symbol's bound, and its value has the true size.
"""

from typing import Any

import numpy as np

from compiler.errors import LimitError
from compiler.ir import Attributes, DType, TensorType
from compiler.ops.registry import Array, Family, Mix, Op, Trait, register
from compiler.ops.rules import check_axes, require, with_dim

_COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}


def _along(indices: Array, axis: int) -> tuple[Array, ...]:
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)


def _infer_elements(attributes: Attributes, data: TensorType, indices: TensorType) -> TensorType:
    check_axes((attributes["axis"],), len(data.shape))
    require(len(indices.shape) == len(data.shape), "its indices need the rank of its data.")
    require(not indices.dtype.is_float, "its indices must be integers.")
    return TensorType(data.dtype, indices.shape)


def _infer_nd(attributes: Attributes, data: TensorType, indices: TensorType) -> TensorType:
    require(indices.shape and not indices.dtype.is_float, "its indices must be integers of rank 1 or more.")
    depth = attributes.get("batch_dims", 0) + indices.shape[-1]
    require(depth <= len(data.shape), "its indices address more axes than its data has.")
    return TensorType(data.dtype, (*indices.shape[:-1], *data.shape[depth:]))


def _gather_nd(attributes: Attributes, data: Array, indices: Array) -> Array:
    batch = np.indices(indices.shape[:-1], sparse=True)[: attributes["batch_dims"]]
    return data[(*batch, *np.moveaxis(indices, -1, 0))]


def _scatter(name: str, infer_read: Any, places: Any, **defaults: Any) -> None:
    def infer(attributes: Attributes, data: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        require(attributes["reduction"] in ("none", *_COMBINE), f"it has no reduction '{attributes['reduction']}'.")
        shape = infer_read(attributes, data, indices).shape
        require([*map(int, shape)] == [*map(int, updates.shape)], f"its updates need the shape {list(shape)}.")
        return data

    def value(attributes: Attributes, data: Array, indices: Array, updates: Array) -> Array:
        averages = attributes["reduction"] == "mean"
        result = data.astype(object if data.dtype.kind != "f" else np.float64) if averages else data.copy()
        if attributes["reduction"] == "none":
            result[places(attributes, indices)] = updates
        else:
            _COMBINE[attributes["reduction"]].at(result, places(attributes, indices), updates)
        if averages:
            counts = np.ones(data.shape, np.int64)
            np.add.at(counts, places(attributes, indices), 1)
            return result / counts if data.dtype.kind == "f" else result // counts
        return result

    register(Op(name, Family.SCATTER, infer, value, defaults={"reduction": "none", **defaults}))


def _infer_unique(attributes: Attributes, x: TensorType) -> list[TensorType]:
    (axis,), count = check_axes((attributes["axis"],), len(x.shape)), attributes["count"]
    lists = [TensorType(DType.INT64, (size,)) for size in (count, x.shape[axis], count)]
    return [TensorType(x.dtype, with_dim(x.shape, axis, count)), *lists]


def _unique(attributes: Attributes, x: Array) -> tuple[Array, ...]:
    """The distinct slices, where each first occurs, which of them each slice is, and how often each occurs."""
    _, first, inverse, counts = np.unique(x, True, True, True, attributes["axis"])
    order = np.arange(len(first)) if attributes["sorted"] else np.argsort(first)
    return np.take(x, first[order], attributes["axis"]), first[order], np.argsort(order)[inverse.ravel()], counts[order]


def _bounded_size(attributes: Attributes, size: Array) -> Array:
    if not 0 <= size.item() <= attributes["limit"]:
        message = f"The model computed the size {size.item()}, outside its stated bound of {attributes['limit']}."
        raise LimitError(f"{message} Raise the bound in --input-shape.")
    return np.zeros(size.item(), bool)


register(
    Op(
        "GatherElements",
        Family.GATHER,
        _infer_elements,
        lambda attributes, data, indices: data[_along(indices, attributes["axis"])],
        defaults={"axis": 0},
    )
)
register(Op("GatherND", Family.GATHER, _infer_nd, _gather_nd, "GatherNd", defaults={"batch_dims": 0}))
# These two return an updated copy of their data. `reduction` is none, add, mul, max, min or mean.
_scatter("ScatterElements", _infer_elements, lambda attributes, indices: _along(indices, attributes["axis"]), axis=0)
_scatter("ScatterND", _infer_nd, lambda _, indices: tuple(np.moveaxis(indices, -1, 0)))

register(
    Op(
        "NonZero",
        Family.ELEMENTWISE,
        lambda attributes, x: TensorType(DType.INT64, (len(x.shape), attributes["count"])),
        lambda _, x: np.argwhere(x).T,
        mix=Mix(unary=2, binary=1, scalar=2),
        traits=Trait.DATA_SIZED,
    )
)
register(
    Op(
        "Unique",
        Family.AICPU,
        _infer_unique,
        _unique,
        "UniqueWithCountsExt2",
        Mix(scalar=40),
        Trait.DATA_SIZED,
        {"axis": 0, "sorted": True},
    )
)
# Turns the one integer that it reads into a data-dependent size: its result is that long.
register(
    Op(
        "BoundedSize",
        Family.AICPU,
        lambda attributes, size: TensorType(DType.BOOL, (attributes["count"],)),
        _bounded_size,
        mix=Mix(scalar=1),
        traits=Trait.DATA_SIZED,
    )
)
# Writes out data-dependent sizes, or arithmetic on them, for ops that read them as data.
register(
    Op(
        "Sizes",
        Family.AICPU,
        lambda attributes: TensorType(attributes["to"], attributes["shape"]),
        lambda attributes: np.reshape(attributes["values"], attributes["shape"]),
        "Shape",
        Mix(scalar=1),
    )
)
