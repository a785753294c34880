"""Ops that rename, copy or join elements."""

from typing import Any

from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.aliases import put_slice
from compiler.frontends.torch.converters.common import along, expanded, joined, supported, tensor
from compiler.frontends.torch.registry import Aliasing, aten
from compiler.frontends.torch.sizes import require_fixed
from compiler.ir import TensorType
from compiler.ir.dims import dim_max

_VIEW = Aliasing.ALWAYS
_TO_THE_END = 2**62
"""Export writes an open slice's end as the largest int64."""


@aten("view.default _unsafe_view view_as unsqueeze squeeze unflatten atleast_1d.default atleast_2d.default", _VIEW)
@aten("reshape reshape_as flatten ravel", Aliasing.IF_CONTIGUOUS)
@aten("view_copy.default")
def reshape(x: Handle, *_: Any, meta_outputs: TensorType) -> Handle:
    return x.reshape(meta_outputs.shape)


@aten("alias detach lift_fresh resolve_conj resolve_neg positive requires_grad_", _VIEW)
@aten("contiguous", Aliasing.IF_CONTIGUOUS)
@aten("lift_fresh_copy alias_copy detach_copy")
def same(x: Handle, *_: Any) -> Handle:
    return x


@aten("to type_as", Aliasing.IF_UNCHANGED)
def convert(x: Handle, *arguments: Any, meta_outputs: TensorType, copy: bool = False, **_: Any) -> Handle:
    copy = copy or [flag for flag in arguments if isinstance(flag, bool)][1:] == [True]  # after `non_blocking`
    return to_copy(x, meta_outputs=meta_outputs) if copy else x.to(meta_outputs.dtype)


@aten("_to_copy")
def to_copy(x: Handle, *, meta_outputs: TensorType, **_: Any) -> Handle:
    return apply("TensorMove", x) if x.dtype is meta_outputs.dtype else x.to(meta_outputs.dtype)


aten("clone")(lambda x: apply("Identity", x))
aten("copy")(lambda x, src, non_blocking=False: expanded(tensor(src, x.dtype), x.shape))
aten("permute", _VIEW)(lambda x, dims: x.permute(dims))
aten("transpose swapaxes swapdims", _VIEW)(lambda x, dim0, dim1: x.transpose(dim0, dim1) if x.rank else x)
aten("t numpy_T matrix_H", _VIEW)(lambda x: x.permute(list(reversed(range(x.rank)))))
aten("mT mH", _VIEW)(lambda x: x.transpose())
aten("select", _VIEW)(lambda x, dim, index: along(x, dim, index))
aten("expand expand_as broadcast_to", _VIEW)(lambda x, *_, meta_outputs, **__: expanded(x, meta_outputs.shape))
aten("broadcast_tensors")(lambda xs, *, meta_outputs: [expanded(x, meta_outputs[0].shape) for x in xs])
aten("sym_size size")(lambda x, dim: x.shape[dim])


@aten("movedim moveaxis", _VIEW)
def move_axes(x: Handle, source: Any, destination: Any) -> Handle:
    pairs = zip(source, destination) if isinstance(source, list) else [(source, destination)]
    moved = {to % x.rank: axis % x.rank for axis, to in pairs}
    others = (axis for axis in range(x.rank) if axis not in moved.values())
    return x.permute([moved[place] if place in moved else next(others) for place in range(x.rank)])


@aten("slice", _VIEW)
def take_slice(x: Handle, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Handle:
    return along(x, dim, slice(start, None if end is None or end >= _TO_THE_END else end, step))


@aten("narrow.default", _VIEW)
def narrow(x: Handle, dim: int, start: int, length: int) -> Handle:
    first = start + x.shape[dim] if start < 0 else start
    return along(x, dim, slice(first, first + length))


@aten("slice_scatter")
def slice_scatter(x: Handle, src: Handle, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Handle:
    first = dim_max(start + x.shape[dim], 0) if start and start < 0 else start or 0
    return put_slice(x, src.to(x.dtype), (first,) * x.rank, (step,) * x.rank)  # only `dim` is cut


@aten("select_scatter")
def select_scatter(x: Handle, src: Handle, dim: int, index: int) -> Handle:
    return slice_scatter(x, _with_axis(src, dim % x.rank), dim, index)


def _with_axis(x: Handle, dim: int) -> Handle:
    return x.reshape(*x.shape[:dim], 1, *x.shape[dim:])


@aten("split split_with_sizes chunk unsafe_split unsafe_chunk tensor_split.sections tensor_split.indices", _VIEW)
def split(x: Handle, sections: Any, dim: int = 0, *, meta_outputs: list[TensorType]) -> list[Handle]:
    if len(meta_outputs) == 1:
        return [x]
    return list(apply("Split", x, axis=dim, sizes=[part.shape[dim] for part in meta_outputs]))


@aten("unbind", _VIEW)
def unbind(x: Handle, dim: int = 0, *, meta_outputs: list[TensorType]) -> list[Handle]:
    require_fixed(x.shape[dim])
    return [part.reshape(meta_outputs[0].shape) for part in apply("Split", x, axis=dim, sizes=[1] * x.shape[dim])]


@aten("cat concat concatenate")
def concatenate(tensors: list[Handle], dim: int = 0, *, meta_outputs: TensorType) -> Handle:
    """torch skips an empty vector whatever the rank of the others, which is how a KV cache starts."""
    parts = [x.to(meta_outputs.dtype) for x in tensors if 0 not in x.shape] or [tensors[0].reshape(meta_outputs.shape)]
    return joined(parts, dim)


@aten("stack")
def stack(tensors: list[Handle], dim: int = 0, *, meta_outputs: TensorType) -> Handle:
    dim %= len(meta_outputs.shape)
    return concatenate([_with_axis(x, dim) for x in tensors], dim, meta_outputs=meta_outputs)


@aten("repeat tile")
def repeat(x: Handle, repeats: list[int]) -> Handle:
    rank = max(x.rank, len(repeats))
    x, repeats = x.reshape((1,) * (rank - x.rank) + x.shape), [1] * (rank - len(repeats)) + repeats
    return x if repeats == [1] * rank else apply("Tile", x, repeats=repeats)


@aten("repeat_interleave.self_int")
def repeat_interleave(x: Handle, repeats: int, dim: int | None = None, *, meta_outputs: TensorType, **_: Any) -> Handle:
    x, after = (x.reshape(-1), 1) if dim is None else (x, dim % x.rank + 1)
    return expanded(_with_axis(x, after), (*x.shape[:after], repeats, *x.shape[after:])).reshape(meta_outputs.shape)


@aten("flip")
def flip(x: Handle, dims: list[int]) -> Handle:
    flipped = [axis in [dim % x.rank for dim in dims] for axis in range(x.rank)]
    starts = [dim - 1 if back else 0 for dim, back in zip(x.shape, flipped)]
    return apply("Slice", x, starts=starts, sizes=x.shape, steps=[-1 if back else 1 for back in flipped])


@aten("roll")
def roll(x: Handle, shifts: list[int], dims: Any = ()) -> Handle:
    y = x if dims else x.reshape(-1)
    for shift, dim in zip(shifts, dims or [0]):
        if cut := -shift % y.shape[dim]:
            y = apply("Concat", along(y, dim, slice(cut, None)), along(y, dim, slice(cut)), axis=dim)
    return y.reshape(x.shape)


@aten("diff")
def difference(x: Handle, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Handle:
    supported(x.dtype != "bool", "a boolean input")
    x = joined([part.to(x.dtype) for part in (prepend, x, append) if part is not None], dim)
    for _ in range(n):
        x = along(x, dim, slice(1, None)) - along(x, dim, slice(-1))
    return x


@aten("meshgrid")
def meshgrid(tensors: list[Handle], indexing: str = "ij", *, meta_outputs: list[TensorType]) -> list[Handle]:
    rank = len(tensors)
    axes = [1, 0, *range(2, rank)] if indexing == "xy" and rank > 1 else range(rank)
    columns = (x.reshape(-1, *(1,) * (rank - 1 - axis)) for x, axis in zip(tensors, axes))
    return [expanded(column, meta_outputs[0].shape) for column in columns]
