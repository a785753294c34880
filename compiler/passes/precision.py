"""Choose the dtype in which each node computes, and put a Cast on every edge whose ends then differ.

Graph inputs and outputs keep the dtypes that the model promised. State, which never leaves the device, is stored
in the narrow dtype.
"""

from compiler.errors import UnsupportedError
from compiler.ir import DType, Node, Tensor
from compiler.kernels.cube.shapes import CUBE_FAMILIES
from compiler.ops import OPS, Family, Trait, infer
from compiler.ops.sharing import is_view, mutates
from compiler.passes.context import Context
from compiler.passes.dtype_choices import MIXED_MODES, Choices

_CUBE_MODES = ("cube", "cube_bf16")
_NARROWED_WHEN_MIXED = (*CUBE_FAMILIES, Family.POOL, Family.COLLECTIVE)
_FLOATS = (DType.FP32, DType.FP16, DType.BF16)
_WIDENED = {DType.FP16: DType.FP32, DType.BF16: DType.FP32}
_DTYPE_ATTRIBUTES = ("to", "out_dtype", "dtype")
_KEPT_INPUTS = {
    "QuantMatMul": (2, 6),
    "QuantConv": (2,),
    "GroupedMatMul": (3, 5),
    "Quantize": (1,),
    "Dequantize": (1,),
    "TopKD": (1,),
}
"""Inputs that keep their dtype: a quantisation scale is often too small for fp16, and indices too large for bf16."""


def _keeps_dtypes(context: Context) -> bool:
    is_wanted = context.graph.info.auto_precision == "keep" or context.chip.features.keeps_fp32
    return context.options.precision == "auto" and is_wanted


def _lowered_dtypes(context: Context) -> dict[DType, DType]:
    """The dtype in which Cube ops will compute, for each of the model's float dtypes that changes."""
    mode, chip = context.options.precision, context.chip
    if mode == "origin":
        return {}
    if _keeps_dtypes(context):
        used = {node.input(0).dtype for node in context.graph.nodes if OPS[node.op].family in CUBE_FAMILIES}
        if not chip.depth(DType.BF16):
            used |= {tensor.dtype for tensor in context.graph.tensors()} & {DType.BF16}
        return {dtype: DType.FP16 for dtype in _FLOATS if dtype in used and not chip.depth(dtype)}
    target = DType.BF16 if mode.endswith("bf16") else DType.FP16
    if not chip.depth(target):
        raise UnsupportedError(f"{chip.name} has no {target}. Use --precision fp16, or another chip.")
    if mode in (*MIXED_MODES, *_CUBE_MODES) and chip.depth(DType.BF16):
        return {DType.FP32: target}
    return {dtype: target for dtype in _FLOATS if dtype is not target}


def lower_precision(context: Context) -> None:
    lowered, choices = _lowered_dtypes(context), Choices(context)
    if lowered and _keeps_dtypes(context):
        context.warn(f"{context.chip.name} has no {' or '.join(lowered)} on its Cube, so fp16 is used instead.")
    if lowered or choices.custom:
        _Lowering(context, lowered, choices).run()
    elif choices.kept:
        context.warn("--keep-dtype has no effect: this precision mode lowers no layer, and quantised ones stay so.")
    for node in context.graph.nodes:
        if OPS[node.op].family in CUBE_FAMILIES and not context.chip.depth(dtype := node.input(0).dtype):
            if dtype.bits <= 8 and (scheme := context.graph.info.quant):
                other = "w8a8" if context.chip.depth(DType.INT8) else "none"
                raise UnsupportedError(
                    f"The model is quantised as {scheme}, by its config or by quant=, but the Cube of "
                    f"{context.chip.name} has no {dtype}. Add --param quant={other} to time it so, or choose "
                    "another chip."
                )
            if dtype.bits <= 8 and dtype is not DType.BOOL:
                raise UnsupportedError(
                    f"Node '{node.name}' ({node.op}) multiplies {dtype}, which the Cube of {context.chip.name} lacks. "
                    "Choose another chip, or a model quantised in another way."
                )
            remedy = " Use --precision fp16 to put them on the Cube." if dtype in _FLOATS else ""
            context.warn(f"{context.chip.name} has no {dtype} on its Cube, so such products run on the AICPU.{remedy}")


def widen(context: Context) -> None:
    """Have every node compute in fp32 at least, whatever the chip can do: the reference for a check of precision."""
    if any(tensor.dtype in _WIDENED for tensor in context.graph.tensors()):
        _Lowering(context, _WIDENED, None).run()


class _Lowering:
    def __init__(self, context: Context, lowered: dict[DType, DType], choices: Choices | None) -> None:
        self.context, self.graph, self.lowered, self.choices = context, context.graph, lowered, choices
        self.stated = {tensor: tensor.dtype for tensor in self.graph.tensors()}
        self.casts: dict[tuple[Tensor, DType, str | None], Tensor] = {}

    def run(self) -> None:
        graph = self.graph
        state = {tensor for tensor in graph.inputs.values() if tensor.is_state}
        for tensor in state:
            tensor.dtype = self.lowered.get(tensor.dtype, tensor.dtype)
        for node in self.context.sorted_nodes():
            if (is_view(node) or mutates(node)) and node.input(0) in state:
                state.add(node.outputs[0])
            self._lower(node)
        for name, tensor in graph.outputs.items():
            promised = self.stated.get(tensor, tensor.dtype)
            if tensor.dtype is not promised and tensor not in state:
                graph.outputs[name] = self._cast(tensor, promised, None)

    def _lower(self, node: Node) -> None:
        stated = [(i, x, self.stated[x]) for i, x in enumerate(node.inputs) if x and x.dtype in _FLOATS]
        if is_view(node) or node.op in ("TensorMove", "Cast"):
            stated = []  # they take whatever they are given
        changes, result = self._dtypes(node)
        for position, tensor, dtype in stated:
            if mutates(node) and dtype is self.stated[node.input(0)]:
                dtype = node.input(0).dtype
            elif position not in _KEPT_INPUTS.get(node.op, ()):
                dtype = changes.get(dtype, dtype)
            if tensor.dtype is not dtype:
                self.graph.set_input(node, position, self._cast(tensor, dtype, node))
        if node.op == "Dequantize":
            node.attributes = {**node.attributes, "to": node.outputs[0].dtype}
        only_returned = node.op == "Cast" and not node.outputs[0].uses
        if not only_returned:
            named = {key: node.attributes.get(key) for key in _DTYPE_ATTRIBUTES}
            if changed := {key: changes[dtype] for key, dtype in named.items() if dtype in changes}:
                node.attributes = {**node.attributes, **changed}
        if result and "out_dtype" in node.attributes and node.outputs[0].dtype.is_float:
            node.attributes = {**node.attributes, "out_dtype": result}
        before = [y.dtype for y in node.outputs]
        for y, (dtype, _) in zip(
            node.outputs, infer(node.op, node.attributes, [x.type if x else None for x in node.inputs])
        ):
            y.dtype = dtype
        self.context.edited(node)
        if before and before[0] is not node.outputs[0].dtype and not is_view(node):
            self.context.applied("narrow", [node], f"{before[0]} to {node.outputs[0].dtype}")
        elif node in (self.choices.kept if self.choices else ()):
            self.context.declined("narrow", [node], "--keep-dtype names it")
        elif not changes and stated and Trait.NEEDS_FP32 in OPS[node.op].traits:
            self.context.declined("narrow", [node], f"{node.op} loses too much accuracy in 16 bits")

    def _dtypes(self, node: Node) -> tuple[dict[DType, DType], DType | None]:
        """What the model's dtypes become in this node, and for a product, that of its sums if they stay wider."""
        family, mode = OPS[node.op].family, self.context.options.precision
        on_cube = family in CUBE_FAMILIES
        if family is Family.CUSTOM or (on_cube and "grid" in node.attributes):
            return {}, None
        if self.choices is None:
            return self.lowered, None
        if custom := self.choices.custom.get(node):
            return dict.fromkeys(_FLOATS, custom.input), custom.output
        if family is Family.AICPU:
            return {}, None
        if mode == "cube_fp32_out" and node not in self.choices.kept:
            return (self.lowered, DType.FP32) if on_cube else (_WIDENED, None)
        if node not in self.choices.kept and self._narrows(node, self.choices):
            return self.lowered, None
        if on_cube:  # where the Cube lacks the model's dtype, its sums at least stay wide
            lacking = {old: new for old, new in self.lowered.items() if not self.context.chip.depth(old)}
            return lacking, DType.FP32 if node.outputs[0].dtype in lacking else None
        return {}, None

    def _narrows(self, node: Node, choices: Choices) -> bool:
        op, mode = OPS[node.op], self.context.options.precision
        if mode not in MIXED_MODES:
            return mode not in _CUBE_MODES or op.family in CUBE_FAMILIES
        usual = "black-list" if Trait.NEEDS_FP32 in op.traits else "gray-list"
        if (
            listed := choices.list_of(node, "white-list" if op.family in _NARROWED_WHEN_MIXED else usual)
        ) != "gray-list":
            return listed == "white-list"
        leader = next((x for x in node.operands if x.dtype in _FLOATS and not x.constant), None)
        return leader is not None and leader.dtype is not self.stated[leader]

    def _cast(self, tensor: Tensor, dtype: DType, reader: Node | None) -> Tensor:
        key = (tensor, dtype, reader.stream_label if reader else None)
        shareable = not (reader and reader.after) and not self.context.is_overwritten(tensor)
        if shareable and key in self.casts:
            return self.casts[key]
        saturate = tensor.constant is not None and dtype is not DType.FP32
        result = self.context.convert("Cast", tensor, reader, to=dtype, saturate=saturate)
        if shareable:
            self.casts[key] = result
        return result
