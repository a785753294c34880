"""One node's values: the sizes that its data decides, and whether it leaves the range of its dtype."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compiler.errors import Error, ModelError, OptionError
from compiler.ir import DType, Node, Shape, Tensor
from compiler.ir.casting import convert
from compiler.ir.constant import Derived
from compiler.ir.dims import bind, symbols_in
from compiler.ops import OPS, Array, Family, evaluate
from compiler.ops.elementwise import LARGEST
from compiler.plan.sizes import learn_sizes

_MOVING = (Family.VIEW, Family.TRANSPOSE, Family.TRANSDATA, Family.COPY, Family.GATHER)
_DIVIDING = ("Div", "Reciprocal", "Rsqrt")
_COMPARING = ("Where", "Min", "Max", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Pad")
"""To these, a constant that was clipped to the largest value still means "no limit"."""
_FP16_LARGEST = 0x7BFF


class Overflow(NamedTuple):
    layer: str
    sentence: str


class NodeValues:
    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        """The data-dependent sizes found so far."""
        self.shapes: dict[Tensor, Shape] = {}
        """The real shapes of the tensors that have one."""
        self.overflow: Overflow | None = None
        """The first."""

    def results(self, node: Node, operands: Sequence[Array | None]) -> list[Array]:
        try:
            results = evaluate(node.op, bind(node.attributes, self.sizes), operands)
        except (IndexError, ValueError, Error) as error:
            if isinstance(error, Error) and not isinstance(error, ModelError):
                raise
            raise OptionError(
                f"Node '{node.name}' ({node.op}) cannot take the values that reach it: {str(error).rstrip('.')}. "
                "Give inputs that suit the model, with --inputs."
            ) from error
        for tensor, result in zip(node.outputs, results):
            if result.shape != tensor.shape:
                self._learn(node, tensor, result.shape)
        with np.errstate(all="ignore"):
            results = [convert(result, tensor.dtype.numpy) for tensor, result in zip(node.outputs, results)]
            is_checked = not self.overflow and OPS[node.op].family not in _MOVING
            what = self._fault(node, operands, results) if is_checked else None
        if what:
            layer = node.layers[0] if node.layers else node.name
            self.overflow = Overflow(layer, f"Layer '{layer}' ({node.op}) {what}.")
        return results

    def _learn(self, node: Node, tensor: Tensor, shape: Shape) -> None:
        learn_sizes(tensor.shape, shape, self.sizes)
        fixed = [(dim, size) for dim, size in zip(tensor.shape, shape) if not symbols_in(dim)]
        within = all(size <= dim for dim, size in zip(tensor.shape, shape))
        if len(shape) != len(tensor.shape) or not within or any(dim != size for dim, size in fixed):
            raise ModelError(
                f"Node '{node.name}' ({node.op}) gave the shape {list(shape)}, "
                f"but memory was planned for {list(bind(tensor.shape, {}))}."
            )
        self.shapes[tensor] = shape

    def _fault(self, node: Node, operands: Sequence[Array | None], results: list[Array]) -> str | None:
        """An infinity that a mask brings, or that an op gives on purpose, is no fault."""
        if any(x is not None and _was_clipped(node, tensor, x) for tensor, x in zip(node.inputs, operands)):
            return f"overflows fp16: one of its constants is larger than {LARGEST[DType.FP16]:,.0f}, and was clipped"
        if (position := next((i for i, y in enumerate(results) if not is_finite(y)), None)) is None:
            return None
        dtype, spoilt = node.outputs[position].dtype, ~np.isfinite(results[position])
        wide = [x.astype(np.float64) if x is not None and DType.of(x.dtype).is_float else x for x in operands]
        raised: list[str] = []
        with np.errstate(all="ignore", over="call", divide="call", call=lambda kind, _: raised.append(kind)):
            exact = OPS[node.op].value(bind(node.attributes, self.sizes), *wide)
        lost = np.abs(np.asarray(exact[position] if isinstance(exact, list | tuple) else exact, np.float64)[spoilt])
        if (reached := lost[np.isfinite(lost)]).size and reached.max() > LARGEST[dtype]:
            return f"overflows {dtype}: it reaches {reached.max():.3g}, and {dtype} ends at {LARGEST[dtype]:.5g}"
        if not all(x is None or is_finite(x) for x in operands):
            return None
        if reached.size or "overflow" in raised:
            return f"overflows {dtype}"
        zero = node.op in _DIVIDING and dtype.bits < 32 and not np.all(operands[-1])  # type: ignore[arg-type]
        return f"divides by zero, perhaps by a value that is too small for {dtype}" if zero else None


def is_finite(x: Array) -> bool:
    if x.dtype == np.float16:  # numpy tests these one at a time
        return bool((x.view(np.uint16) & 0x7FFF).max(initial=0) <= _FP16_LARGEST)
    return x.dtype.kind in "iub" or bool(np.isfinite(x).all())


def _was_clipped(node: Node, tensor: Tensor | None, x: Array) -> bool:
    """Only upwards: large negative constants are masks."""
    recipe = tensor and tensor.constant and tensor.constant.recipe
    narrowed = isinstance(recipe, Derived) and recipe.attributes.get("saturate") and x.dtype == np.float16
    return bool(narrowed and node.op not in _COMPARING and (x.view(np.uint16) == _FP16_LARGEST).any())
