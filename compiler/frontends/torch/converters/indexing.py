"""Reading and writing by index. A write along one axis becomes ScatterUpdate, which can work in place."""

from typing import Any

from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters.common import arange, data_size, expanded, joined, supported, tensor
from compiler.frontends.torch.registry import aten
from compiler.ir import DType, Shape
from compiler.ops.rules import broadcast, with_dim

aten("embedding")(lambda weight, indices, *_, **__: apply("Gather", weight, indices))
aten("index_select")(lambda x, dim, index: apply("Gather", x, index.reshape(-1), axis=dim))
aten("gather")(lambda x, dim, index, sparse_grad=False: apply("GatherElements", x, index, axis=dim))
aten("index_copy")(lambda x, dim, index, source: apply("ScatterUpdate", x.alias(), index, source, axis=dim))


class _Selection:
    """Advanced indexing. The indices' broadcast shape stays in place if their axes are adjacent, else it goes first."""

    def __init__(self, x: Handle, indices: list[Handle | None]) -> None:
        self.axes = [axis for axis, index in enumerate(indices) if index is not None]
        self.indices = [index for index in indices if index is not None]
        supported(all(index.dtype is not DType.BOOL for index in self.indices), "a mask among other indices")
        self.block = broadcast(*(index.shape for index in self.indices))
        others = [axis for axis in range(x.rank) if axis not in self.axes]
        self.order = [*self.axes, *others]
        self.rest = tuple(x.shape[axis] for axis in others)
        self.position = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0

    @property
    def shape(self) -> Shape:
        return (*self.rest[: self.position], *self.block, *self.rest[self.position :])

    @property
    def coordinates(self) -> Handle:
        columns = [expanded(index.to(DType.INT64), self.block)[..., None] for index in self.indices]
        return joined(columns, -1)

    @property
    def block_first(self) -> list[int]:
        """The order of the result's axes that puts the indices' shape first."""
        end = self.position + len(self.block)
        return [*range(self.position, end), *range(self.position), *range(end, len(self.shape))]


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _places(x: Handle) -> Handle:
    """Of the elements that are not zero: [axes, count]."""
    return apply("NonZero", x, count=data_size("nonzero", x.tensor.elements))


aten("nonzero")(lambda x: _places(x).transpose())


def _as_integers(index: Handle | None) -> list[Handle | None]:
    if index is None or index.dtype is not DType.BOOL:
        return [index]
    places = _places(index)
    return [places[axis] for axis in range(index.rank)]


@aten("index _unsafe_index")
def index(x: Handle, indices: list[Handle | None]) -> Handle:
    supported(sum(index is not None and index.dtype is DType.BOOL for index in indices) < 2, "a second mask")
    chosen = _Selection(x, [integers for index in indices for integers in _as_integers(index)])
    if len(chosen.axes) == 1:
        return apply("Gather", x, chosen.indices[0], axis=chosen.axes[0])
    y: Handle = apply("GatherND", x.permute(chosen.order), chosen.coordinates)
    return y.permute(_inverse(chosen.block_first))


@aten("index_put _unsafe_index_put")
def index_put(x: Handle, indices: list[Handle | None], values: Handle, accumulate: bool = False) -> Handle:
    values, last = values.to(x.dtype), indices[-1]
    if last is not None and last.dtype is DType.BOOL and all(index is None for index in indices[:-1]):
        supported(all(dim == 1 for dim in values.shape), "writing several values through a mask")
        mask = last.reshape(*last.shape, *(1,) * (x.rank - len(indices) + 1 - last.rank))
        return apply("Where", mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    chosen = _Selection(x, indices)
    values = expanded(values.reshape(values.shape[max(values.rank - len(chosen.shape), 0) :]), chosen.shape)
    if len(chosen.axes) == 1 and not accumulate:
        return apply("ScatterUpdate", x.alias(), chosen.indices[0], values, axis=chosen.axes[0])
    operands = x.permute(chosen.order), chosen.coordinates, values.permute(chosen.block_first)
    y: Handle = apply("ScatterND", *operands, reduction="add" if accumulate else "none")
    return y.permute(_inverse(chosen.order))


@aten("index_add")
def index_add(x: Handle, dim: int, index: Handle, source: Handle, alpha: Any = 1) -> Handle:
    return index_put(x, [*[None] * (dim % x.rank), index], source if alpha == 1 else source * alpha, accumulate=True)


@aten("index_fill")
def index_fill(x: Handle, dim: int, index: Handle, value: Any) -> Handle:
    return index_put(x, [*[None] * (dim % x.rank), index], tensor(value, x.dtype))


@aten("scatter")
def scatter(x: Handle, dim: int, index: Handle, src: Any, reduce: str | None = None) -> Handle:
    values = tensor(src, x.dtype)
    values = values[tuple(map(slice, index.shape))] if values.rank else expanded(values, index.shape)
    reduction = {None: "none", "multiply": "mul"}.get(reduce, reduce)
    return apply("ScatterElements", x, index, values, axis=dim, reduction=reduction)


aten("scatter_add")(lambda x, dim, index, src: scatter(x, dim, index, src, "add"))


@aten("scatter_reduce")
def scatter_reduce(x: Handle, dim: int, index: Handle, src: Handle, reduce: str, include_self: bool = True) -> Handle:
    reductions = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
    supported(include_self and reduce in reductions, f"reduce='{reduce}' with include_self={include_self}")
    return scatter(x, dim, index, src, reductions[reduce])


@aten("take_along_dim")
def take_along_dim(x: Handle, indices: Handle, dim: int | None = None) -> Handle:
    x, indices, axis = (x.reshape(-1), indices.reshape(-1), 0) if dim is None else (x, indices, dim % x.rank)
    shape = broadcast(with_dim(x.shape, axis, 1), with_dim(indices.shape, axis, 1))
    x, indices = (expanded(y, with_dim(shape, axis, y.shape[axis])) for y in (x, indices))
    return apply("GatherElements", x, indices, axis=axis)


@aten("unfold")
def unfold(x: Handle, dimension: int, size: int, step: int) -> Handle:
    axis = dimension % x.rank
    starts = arange((x.shape[axis] - size) // step + 1, step=step)
    windows: Handle = apply("Gather", x, starts[:, None] + arange(size), axis=axis)
    return windows.permute(*range(axis + 1), *range(axis + 2, windows.rank), axis + 1)


@aten("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    weight: Handle,
    indices: Handle,
    offsets: Handle,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Handle | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> list[Handle | None]:
    """Its other results are for the backward pass."""
    reduction, rows = ("sum", "mean", "max")[mode], apply("Gather", weight, indices)
    if not include_last_offset:
        offsets = joined([offsets, tensor(indices.shape[0], offsets.dtype)[None]], 0)

    def of_bags(x: Handle, reduction: str) -> Handle:
        return apply("SegmentReduce", x, offsets[:-1], offsets[1:], axes=0, reduction=reduction)

    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    if padding_idx is None or padding_idx < 0:
        return [of_bags(rows, reduction), None, None, None]
    supported(reduction != "max", "padding_idx with mode='max'")
    counted = (~apply("Equal", indices, padding_idx)).to(weight.dtype)[:, None]
    sums = of_bags(rows * counted, "sum")
    return [sums if reduction == "sum" else sums / apply("Clip", of_bags(counted, "sum"), min=1.0), None, None, None]
