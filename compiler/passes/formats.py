"""Give every tensor a storage format, and put a TransData on each edge whose ends disagree.

Convolutions and pools need NC1HWC0, and matmuls FRACTAL_NZ on a chip that cannot convert in flight. Those formats
spread forward through the ops that can work in them; everything else, and every graph input and output, is ND.
"""

import dataclasses

from compiler import kernels
from compiler.ir import ND, DType, Format, Layout, Node, Tensor
from compiler.ir.layout import FRACTAL, c0_of
from compiler.ir.printer import layout_text
from compiler.ops import OPS, Family, Trait
from compiler.ops.sharing import is_view, mutates, source_of
from compiler.ops.verifier import is_row_major, same_storage
from compiler.passes.aipp import MOST_IMAGE_CHANNELS
from compiler.passes.context import Context
from compiler.target import Chip

Choice = tuple[dict[int, Layout], Layout]
"""The layouts that a node wants of its inputs, by position (ND where unlisted), and the layout of its results."""

_PLAIN: Choice = ({}, ND)
_PER_CHANNEL = ("BatchNorm", "Quantize", "Dequantize")
_ROW_NORMS = ("Softmax", "LogSoftmax", "LayerNorm", "RmsNorm", "AddLayerNorm", "AddRmsNorm")


def blocked(kind: Format, dtype: DType, chip: Chip, groups: int = 1) -> Layout:
    """C0 is 32 bytes, except that wide dtypes which the Cube does not multiply keep 16 elements."""
    return Layout(kind, c0_of(dtype) if dtype.bits <= 16 or chip.depth(dtype) else FRACTAL, groups)


def assign_formats(context: Context) -> None:
    graph = context.graph
    weights: dict[tuple[Tensor, Layout], Tensor] = {}

    def converted(tensor: Tensor, layout: Layout, reader: Node | None) -> Tensor:
        if (tensor, layout) in weights:
            return weights[tensor, layout]
        if reader and is_row_major(tensor) and is_row_major(dataclasses.replace(tensor, layout=layout)):
            result = context.compute("Identity", [tensor], reader)  # the same bytes under another name
            result.layout = layout
            return result
        result = context.convert("TransData", tensor, reader, layout)
        if result.producer:
            context.applied("transdata", [result.producer], f"{layout_text(tensor.layout)} to {layout_text(layout)}")
        else:
            weights[tensor, layout] = result
        return result

    for node in context.sorted_nodes():
        wanted, layout = _choose(context, node)
        for position, tensor in enumerate(node.inputs):
            if tensor and tensor.layout != wanted.get(position, ND):
                graph.set_input(node, position, converted(tensor, wanted.get(position, ND), node))
        for result in node.outputs if layout != ND else ():
            if mutates(node) or not context.is_overwritten(result):
                result.layout = layout
                context.edited(node)
    for name, tensor in graph.outputs.items():
        if tensor.layout != ND:
            graph.outputs[name] = converted(tensor, ND, None)


def _choose(context: Context, node: Node) -> Choice:
    family = OPS[node.op].family
    if family in (Family.CONV, Family.POOL, Family.MATMUL):
        if kernels.aicpu_reason(node, context.chip):
            return _PLAIN
        if family is not Family.MATMUL and not context.chip.features.channel_blocks:
            return _PLAIN
        return _matmul(context, node) if family is Family.MATMUL else _window(context, node)
    if node.op == "TransData":
        return {0: node.input(0).layout}, node.outputs[0].layout
    if mutates(node):
        return {0: node.input(0).layout}, node.input(0).layout
    leader = next((x for x in node.operands if x.layout != ND and not x.constant), None)
    if leader is None or "format_propagation" not in context.enabled:
        return _PLAIN
    if context.is_overwritten(node.outputs[0]) or kernels.aicpu_reason(node, context.chip):
        return _PLAIN
    if is_view(node):
        return _view(leader, node.outputs[0])
    if Trait.POINTWISE in OPS[node.op].traits or node.op in (*_PER_CHANNEL, "TensorMove") or _is_gate(node):
        return _elementwise(context, node)
    works_in = _works_in_channel_blocks if leader.layout.format is Format.NC1HWC0 else _works_in_fractals
    if not works_in(node, leader):
        return _PLAIN

    return dict.fromkeys(range(_data_inputs(node)), leader.layout), leader.layout


def _view(x: Tensor, view: Tensor) -> Choice:
    if is_row_major(x) and x.shape != view.shape:
        return {0: x.layout}, ND
    stays = len(view.shape) >= 2 and same_storage(x, dataclasses.replace(view, layout=x.layout))
    return ({0: x.layout}, x.layout) if stays else _PLAIN


def _is_gate(node: Node) -> bool:
    return node.op == "SwiGlu" and len(node.operands) == 2


def _window(context: Context, node: Node) -> Choice:
    chip, x = context.chip, node.input(0)
    wanted = {0: blocked(Format.NC1HWC0, x.dtype, chip)}
    if OPS[node.op].family is Family.CONV:
        weight, groups = node.input(1), node.attributes["groups"]
        wanted[1] = blocked(Format.FRACTAL_Z, weight.dtype, chip, groups)
        if context.options.small_channel and x.shape[1] <= MOST_IMAGE_CHANNELS and groups == 1 and x.layout == ND:
            wanted = {position: layout._replace(c0=MOST_IMAGE_CHANNELS) for position, layout in wanted.items()}
            context.applied("small_channel", [node], f"pads its channels to {MOST_IMAGE_CHANNELS}")
        if x.dtype is DType.UINT8 and weight.dtype.is_float:  # AIPP
            wanted[0] = ND
    return wanted, blocked(Format.NC1HWC0, node.outputs[0].dtype, chip)


def _matmul(context: Context, node: Node) -> Choice:
    chip = context.chip
    if chip.features.nd_to_nz:  # engines still store 8-bit weights in blocks, which stream faster than rows
        weight = node.input(1)
        stored = weight.constant and node.input(0).dtype.bits <= 8 and not chip.features.register_vector
        return ({1: blocked(Format.FRACTAL_NZ, weight.dtype, chip)}, ND) if stored else _PLAIN
    wanted = {position: blocked(Format.FRACTAL_NZ, node.input(position).dtype, chip) for position in (0, 1)}
    if _is_flattened_image(node.input(0)):
        wanted[0] = ND  # CANN's FullyConnection takes a feature map without a conversion to fractals
    return wanted, blocked(Format.FRACTAL_NZ, node.outputs[0].dtype, chip)


def _is_flattened_image(x: Tensor) -> bool:
    source = source_of(x)
    if source.producer and source.producer.op == "TransData":
        source = source.producer.input(0)
    return len(x.shape) == 2 and x.layout == ND and source.layout.format is Format.NC1HWC0


def _elementwise(context: Context, node: Node) -> Choice:
    """Operands of the result's shape share its format. Broadcast ones are read as they are, if in it or in ND."""
    result = node.outputs[0]
    whole = [x for x in node.operands if x.shape == result.shape]
    kind = next((x.layout.format for x in whole if x.layout != ND), None)
    leaves_graph = node.op == "Cast" and not result.uses
    if kind in (None, Format.FRACTAL_Z) or leaves_graph or result.dtype is DType.BOOL or result.dtype.bits > 32:
        return _PLAIN
    wanted = {
        position: blocked(kind, x.dtype, context.chip)
        for position, x in enumerate(node.inputs)
        if x and x.dtype is not DType.BOOL
        if x in whole or (x.layout.format is kind and len(x.shape) == len(result.shape))
    }
    return wanted, blocked(kind, result.dtype, context.chip)


def _works_in_channel_blocks(node: Node, x: Tensor) -> bool:
    """Whether the op can run on NC1HWC0: it must not cut or mix the channels of a block."""
    attributes, c0, result = node.attributes, x.layout.c0, node.outputs[0]
    if result.dtype is not x.dtype or len(result.shape) != len(x.shape) or x not in node.inputs[: _data_inputs(node)]:
        return False
    if node.op in ("Concat", "Split"):
        parts = node.operands if node.op == "Concat" else node.outputs
        return attributes["axis"] != 1 or all(part.shape[1] % c0 == 0 for part in parts[:-1])
    if node.op == "Slice":
        start, end = attributes["starts"][1], attributes["starts"][1] + result.shape[1]
        in_order = not attributes["steps"] or attributes["steps"][1] == 1
        return in_order and start % c0 == 0 and (end % c0 == 0 or end == x.shape[1])
    if node.op == "Pad":
        return attributes["pads"][1] == 0 and attributes["pads"][len(x.shape) + 1] == 0
    if OPS[node.op].family is Family.REDUCE:
        return 1 not in attributes["axes"]
    return node.op == "Resize" and result.shape[1] == x.shape[1]


def _works_in_fractals(node: Node, x: Tensor) -> bool:
    """Whether the op can run on FRACTAL_NZ: its rows must be free of padding, which only softmax can mask."""
    last = len(x.shape) - 1
    if x.layout.format is not Format.FRACTAL_NZ or x not in node.inputs[: _data_inputs(node)]:
        return False
    if node.op in ("Split", "SwiGlu"):
        return node.attributes["axis"] == last and all(y.shape[-1] % x.layout.c0 == 0 for y in node.outputs)
    if node.op not in _ROW_NORMS or node.attributes["axes"] != (last,):
        return False
    if node.op.startswith("Add") and node.input(0).shape != node.input(1).shape:
        return False
    return x.shape[-1] % x.layout.c0 == 0 or "Softmax" in node.op


def _data_inputs(node: Node) -> int:
    return len(node.inputs) if node.op == "Concat" else 2 if node.op in ("AddLayerNorm", "AddRmsNorm") else 1
