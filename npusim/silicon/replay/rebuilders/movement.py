"""Kernels that move elements: layout conversions, transposes, slices, joins and copies."""

import math
from functools import partial

from compiler.errors import ShapeError
from compiler.ir import ND, Format, Layout, Shape, TensorType
from compiler.ir.layout import storage_shape
from compiler.ops import Family
from npusim.silicon.profiles import Operand
from npusim.silicon.profiles.reader import MAX_OPERANDS
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.geometry import differing_axis, divisors, folded_axes, permutation
from npusim.silicon.replay.operands import View, channel_first, format_of, padded_view


def _transdata(draft: Draft, op: str) -> None:
    source, target = draft.inputs[0], draft.outputs[0]
    plain, blocked = sorted((source, target), key=lambda operand: format_of(operand) is not Format.ND)
    if format_of(blocked) is Format.ND:
        (_copy if source.shape == target.shape else _transpose)(draft)
        return
    shape, layout = _origin(plain, blocked)
    views = {plain: View(shape, padded_view(plain).layout), blocked: View(shape, layout)}
    if math.prod(storage_shape(*views[plain])) != plain.elements:
        views[plain] = View(shape)
        draft.note("modelled as a conversion between blocks and a plain tensor")
        target = target if target is blocked else Operand(shape, target.dtype, "ND")
        views[target] = views.get(target, View(shape))
    draft.give(draft.apply(op, draft.take(source, views[source])), target, views[target])


def _origin(plain: Operand, blocked: Operand) -> View:
    """The shape of the plain side, and the layout that stores it as the blocked side."""
    padded = padded_view(blocked)
    kind, c0, _ = padded.layout
    shape = padded_view(plain).shape if kind is Format.FRACTAL_NZ else channel_first(plain).shape
    shapes = [shape, (1, *shape), (*shape, 1), (shape[0], math.prod(shape[1:]))] if shape else [(1, 1)]
    layouts = [padded.layout]
    if kind is Format.FRACTAL_Z:
        layouts = [Layout(kind, c0, groups) for groups in divisors(shapes[0][0])] + [Layout(kind, 4)]
    for view in (View(shape, layout) for shape in shapes if len(shape) > 1 for layout in layouts):
        if math.prod(storage_shape(*view)) == blocked.elements:
            return view
    if plain.elements > blocked.elements and format_of(plain) is Format.ND:
        raise ShapeError(f"{list(plain.shape)} does not fit in {list(blocked.shape)}")
    return padded


def _transpose(draft: Draft, op: str = "Transpose") -> None:
    source, target = draft.inputs[0], draft.outputs[0]
    if not (order := tuple(axis % len(source.shape) for axis in draft.integers("perm", "dims"))):
        order = permutation(source.shape, target.shape)
        long = [dim for dim in source.shape if dim > 1]
        if len(set(long)) < len(long):
            draft.note(f"the shapes leave the permutation open: took {list(order)}")
    draft.give(draft.apply(op, draft.take(source, View(source.shape)), perm=order), target, View(target.shape))


def _confusion(draft: Draft) -> None:
    """A reshape and a transpose of whole rows, on the way from one layout to another."""
    x, result = draft.take(draft.inputs[0]), padded_view(draft.outputs[0])
    node = draft.declare("ConfusionTranspose", [x], [TensorType(x.dtype, result.shape)])
    draft.give(node.outputs[0], draft.outputs[0])


def _copy(draft: Draft) -> None:
    source = max(draft.inputs, key=lambda operand: operand.elements)
    draft.give(draft.apply("TensorMove", draft.take(source)), draft.outputs[0], View((), padded_view(source).layout))


def _slice(draft: Draft) -> None:
    x, result = draft.take(draft.inputs[0]), padded_view(draft.outputs[0])
    sizes = result.shape
    if len(sizes) != len(x.shape):
        dropped = folded_axes(x.shape, sizes)
        sizes = tuple(1 if axis in dropped else dim for axis, dim in enumerate(x.shape))
    steps = draft.integers("steps", "strides")
    if sizes != x.shape and not steps:
        draft.note("taken as a dense slice from the start")
    steps = tuple(map(abs, steps)) if len(steps) == len(sizes) else ()
    draft.give(draft.apply("Slice", x, starts=(0,) * len(sizes), sizes=sizes, steps=steps), draft.outputs[0])


def _strided(draft: Draft) -> None:
    """A copy of a view whose strides the profile lacks: runs of the output's last axis, evenly spread."""
    source, target = draft.inputs[0], draft.outputs[0]
    if source.shape != target.shape and sorted(source.shape) == sorted(target.shape):
        _transpose(draft)
        return
    run = target.shape[-1] if target.shape else 1
    rows = target.elements // run
    draft.note(f"taken as a copy of runs of {run} elements")
    x = draft.take(source, View((rows, max(run, source.elements // rows))))
    draft.give(draft.apply("Slice", x, starts=(0, 0), sizes=(rows, run)), target, View(target.shape))


def _into_view(draft: Draft) -> None:
    """It writes only the part of its first input that the source covers."""
    target, *others = draft.inputs
    source = max((x for x in others if x.dtype == target.dtype), key=lambda operand: operand.elements)
    draft.note("modelled as a copy of its source")
    draft.apply("TensorMove", draft.take(source))


def _between_channels_and_pixels(draft: Draft) -> None:
    source, target = draft.inputs[0], draft.outputs[0]
    coarse, fine = sorted((channel_first(source).shape[-1], channel_first(target).shape[-1]))
    block = fine // coarse
    x = draft.take(source, View((source.elements // (block * coarse), block, coarse)))
    draft.note("modelled as a transpose")
    draft.give(draft.apply("Transpose", x, perm=(0, 2, 1)), target, View(target.shape))


def _parts(whole: Operand, operands: list[Operand]) -> tuple[int, list[tuple[Operand, View]]]:
    """The axis along which operands make up `whole`, and their views. An operand that gives the axis is dropped."""
    full = padded_view(whole).shape
    parts = [x for x in operands if x.elements and (x.dtype == whole.dtype or len(x.shape) == len(whole.shape) > 1)]
    if sum(x.elements for x in parts) > whole.elements:
        parts = [x for x in parts if x.shape] if any(not x.shape for x in parts) else parts[:-1]
    missing, rest = divmod(whole.elements - sum(x.elements for x in parts), parts[-1].elements)
    parts += parts[-1:] * missing if 0 < missing < MAX_OPERANDS and not rest else []  # a repeated one is listed once
    views = [padded_view(x) for x in parts]
    if len(views[0].shape) < len(full):  # stacked along a new axis
        (axis,) = folded_axes(full, views[0].shape)
        views = [View((*shape[:axis], 1, *shape[axis:]), layout) for shape, layout in views]
    return differing_axis(full, views[0].shape), list(zip(parts, views))


def _concat(draft: Draft) -> None:
    axis, parts = _parts(draft.outputs[0], draft.inputs)
    inputs = [draft.take(*part) for part in parts]
    result = TensorType(inputs[0].dtype, padded_view(draft.outputs[0]).shape)
    if inputs[0].layout == ND:
        value = draft.apply("Concat", *inputs, axis=axis)
    else:  # each part's padding is counted in its view, but not in the whole
        value = draft.declare("Concat", inputs, [result], axis=axis).outputs[0]
    draft.give(value, draft.outputs[0])


def _split(draft: Draft) -> None:
    source = max(draft.inputs, key=lambda operand: operand.elements)
    axis, parts = _parts(source, draft.outputs)
    x = draft.take(source)
    results = [TensorType(x.dtype, view.shape) for _, view in parts]
    node = draft.declare("Split", [x], results, axis=axis, sizes=tuple(shape[axis] for _, shape in results))
    for result, part in zip(node.outputs, parts):
        draft.give(result, *part)


def _pad(draft: Draft) -> None:
    x, result = draft.take(draft.inputs[0]), padded_view(draft.outputs[0]).shape
    added = [after - before for before, after in zip(x.shape, result, strict=True)]
    pads = (*(total // 2 for total in added), *(total - total // 2 for total in added))
    draft.give(draft.apply("Pad", x, pads=pads), draft.outputs[0])


def _repeat(draft: Draft) -> None:
    source, result = padded_view(draft.inputs[0]), padded_view(draft.outputs[0]).shape
    shape: Shape = (1,) * (len(result) - len(source.shape)) + source.shape
    x = draft.take(draft.inputs[0], View(shape, source.layout))
    if all(before in (1, after) for before, after in zip(shape, result)):
        value = draft.apply("Expand", x, shape=result)
    else:
        value = draft.apply("Tile", x, repeats=tuple(after // before for before, after in zip(shape, result)))
    draft.give(value, draft.outputs[0])


BY_FAMILY = {Family.TRANSDATA: _transdata, Family.TRANSPOSE: _transpose}
BY_TYPE: dict[str, Rebuilder] = {
    **dict.fromkeys(("TransposeD", "Permute"), _transpose),
    **dict.fromkeys(("TensorMove", "Assign", "Identity", "MemcpyAsync"), _copy),
    **dict.fromkeys(("Slice", "StridedSlice", "StridedSliceD"), _slice),
    **dict.fromkeys(("ConfusionTranspose", "ConfusionTransposeD"), _confusion),
    **dict.fromkeys(("AsStrided", "Contiguous", "Reverse", "Flip", "Roll"), _strided),
    **dict.fromkeys(("ViewCopy", "StridedSliceAssign"), _into_view),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth", "PixelShuffle"), _between_channels_and_pixels),
    **dict.fromkeys(("Concat", "ConcatD", "Pack"), _concat),
    **dict.fromkeys(("Split", "SplitV", "SplitVD", "Unpack"), _split),
    **dict.fromkeys(("Pad", "PadV3", "MirrorPad"), _pad),
    **dict.fromkeys(("Expand", "BroadcastTo", "Tile", "TileD", "Repeat"), _repeat),
    "TransDataRNN": partial(_transdata, op="TransData"),
}
