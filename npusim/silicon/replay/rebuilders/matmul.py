"""Matrix products. A blocked operand hides its true sizes, which the other operands often give away."""

import math
from functools import partial
from itertools import product

from compiler.errors import ShapeError
from compiler.ir import DType, Format, Layout, Shape, Tensor, TensorType
from compiler.ir.layout import FRACTAL
from compiler.ops import Family
from npusim.silicon.profiles import Operand
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.operands import View, dtype_of, padded_view
from npusim.silicon.replay.rebuilders.elementwise import finish

Sizes = tuple[int, int, int]
_ROW_SCALE_SLOT = 5
"""QuantBatchMatmulV3 lists x, weight, scale, offset, bias and the scale of each token."""


def _matmul(draft: Draft, op: str) -> None:
    a, b, attributes, result, rest = matrices(draft)
    if a.dtype is not b.dtype and op == "MatMul" and not b.dtype.is_float:
        op = "WeightQuantMatMul"
    if op == "MatMul":
        bias = [rest.pop(0)] if rest and _is_vector(rest[0], result) else []
        vectors = [draft.take(x, View(result.shape[-1:]), weight=True) for x in bias]
        value = draft.apply(op, a, b, *vectors, **attributes)
    else:
        fused = [x for x in rest if x.elements == draft.outputs[0].elements > result.shape[-1]]
        vectors = [draft.take(x, weight=True) for x in rest if x not in fused and x.elements]
        if op == "WeightQuantMatMul":
            groups = vectors[0].elements // result.shape[-1] if vectors else 1
            attributes["group_size"] = a.shape[-2 if attributes["transpose_a"] else -1] // groups if groups > 1 else 0
        inputs: list[Tensor | None] = [a, b, *vectors]
        if op == "QuantMatMul" and any(draft.row.inputs[_ROW_SCALE_SLOT:][:1]):
            inputs = [*inputs[:-1], *[None] * (7 - len(inputs)), vectors[-1]]
            if draft.flag("dynamic_quant"):
                wide = draft.take(draft.inputs[0]._replace(dtype=draft.outputs[0].dtype))
                inputs[0], inputs[6] = draft.node("DynamicQuantize", [wide], axes=(len(a.shape) - 1,)).outputs
                draft.next_kernel()
        node = draft.declare(op, inputs, [TensorType(attributes["out_dtype"] or a.dtype, result.shape)], **attributes)
        value, rest = node.outputs[0], fused
    finish(draft, value, rest, result)


def matrices(draft: Draft) -> tuple[Tensor, Tensor, dict, View, list[Operand]]:
    """Both matrices, the op's attributes, the result's view, and the inputs that are left."""
    left, right, *rest = draft.inputs * (2 if len(draft.inputs) == 1 else 1)
    output = draft.outputs[0]
    draft.on_cube(left)
    if dtype_of(left).is_float and dtype_of(right) is DType.INT32:  # eight 4-bit weights to a word
        right = Operand((*right.shape[:-1], right.shape[-1] * 8), "INT4", right.format)
    a, b, y = _matrix(left), _matrix(right), _matrix(output)
    if len(b.shape) == 2 and len(a.shape) != len(y.shape):
        a, y = _rows_merged(a), _rows_merged(y)
    given = (
        draft.flag("transpose_a", "transpose_x1", "adj_x1", "trans_a"),
        draft.flag("transpose_b", "transpose_x2", "adj_x2", "trans_b", "transpose_weight"),
    )
    fits = {
        (transpose_a, transpose_b): sizes
        for transpose_a, transpose_b in product(*map(_choices, given))
        if (sizes := _sizes(a, b, y, transpose_a, transpose_b))
    }
    if not fits:
        raise ShapeError(f"no product of {list(a.shape)} and {list(b.shape)} gives {list(y.shape)}")
    (transpose_a, transpose_b), (m, k, n) = next(iter(fits.items()))
    if (rows := draft.attribute("rows")) in range(m - FRACTAL + 1, m) and y.layout.format is not Format.ND:
        m = max(1, int(rows))
    if len(fits) > 1 and given == (None, None):
        taken = " and ".join(name for name, on in zip("AB", (transpose_a, transpose_b)) if on) or "neither operand"
        draft.note(f"the shapes leave the transposes open: took {taken} as transposed")
    if rest and len(rest[0].shape) == 1 and all(rest[0].elements in span for span in _spans(b, y, transpose_b)):
        n = rest[0].elements
    dtype = draft.dtype(output)
    attributes = {
        "transpose_a": transpose_a,
        "transpose_b": transpose_b,
        "hf32": bool(draft.flag("hf32")) and draft.dtype(left) is DType.FP32,
        "out_dtype": None if dtype is draft.dtype(left) and dtype.is_float else dtype,
    }
    is_weight = not transpose_a and (len(b.shape) == 2 or "batchmatmul" not in draft.row.type.lower())
    return (
        draft.take(left, _resized(a, (k, m) if transpose_a else (m, k))),
        draft.take(right, _resized(b, (n, k) if transpose_b else (k, n)), weight=is_weight),
        attributes,
        _resized(y, (m, n)),
        rest,
    )


def _matrix(operand: Operand) -> View:
    """A filter lies like the NZ matrix of its outputs by its inputs, and an image like a row of its values."""
    shape, layout = padded_view(operand)
    if layout.format is Format.FRACTAL_Z:
        return View(shape[:2], Layout(Format.FRACTAL_NZ, layout.c0))
    if layout.format is Format.NC1HWC0:
        return View((shape[0], math.prod(shape[1:])))
    return View(shape if len(shape) > 1 else (1, math.prod(shape)), layout)


def _rows_merged(view: View) -> View:
    return View((math.prod(view.shape[:-1]), view.shape[-1]), view.layout)


def _resized(view: View, matrix: Shape) -> View:
    return View((*view.shape[:-2], *matrix), view.layout)


def _choices(given: bool | None) -> tuple[bool, ...]:
    return (False, True) if given is None else (given,)


def _true_sizes(view: View, transposed: bool = False) -> list[range]:
    """The sizes that the rows and the columns may have had before they were padded."""
    blocks = (1, 1) if view.layout.format is Format.ND else (FRACTAL, view.layout.c0)
    spans = [range(dim - block + 1, dim + 1) for dim, block in zip(view.shape[-2:], blocks)]
    return spans[::-1] if transposed else spans


def _spans(b: View, y: View, transpose_b: bool) -> tuple[range, range]:
    return _true_sizes(b, transpose_b)[1], _true_sizes(y)[1]


def _sizes(a: View, b: View, y: View, transpose_a: bool, transpose_b: bool) -> Sizes | None:
    """The largest M, K and N that all three agree on."""
    (rows, depth), inner = _true_sizes(a, transpose_a), _true_sizes(b, transpose_b)[0]
    pairs = ((rows, _true_sizes(y)[0]), (depth, inner), _spans(b, y, transpose_b))
    m, k, n = (min(one[-1], other[-1]) for one, other in pairs)
    return (m, k, n) if all(size in span for size, pair in zip((m, k, n), pairs) for span in pair) else None


def _is_vector(operand: Operand, result: View) -> bool:
    return abs(operand.elements - result.shape[-1]) < 32


def _heads_apart(draft: Draft) -> None:
    """TransposeBatchMatMul reads or writes its batch, the heads, between the rows."""
    (heads, _, columns), left, output = draft.inputs[1].shape, draft.inputs[0], draft.outputs[0]
    rows = output.elements // (heads * columns)
    a = draft.take(left, View((rows, heads, left.elements // (heads * rows))))
    draft.give(draft.apply("TransposeBatchMatMul", a, draft.take(draft.inputs[1], weight=True)), output)


BY_FAMILY = {Family.MATMUL: _matmul}
BY_TYPE: dict[str, Rebuilder] = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "FullyConnection", "Gemm"), partial(_matmul, op="MatMul")),
    "TransposeBatchMatMul": _heads_apart,
    "QuantBatchMatmul": partial(_matmul, op="QuantMatMul"),
    "WeightQuantBatchMatmul": partial(_matmul, op="WeightQuantMatMul"),
}
