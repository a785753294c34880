"""Shape arithmetic. Small integers are worked out while importing; symbolic ones travel in numpy object arrays."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.ir import Attributes, Constant, DType, Symbolic, TensorType
from compiler.ir.constant import Dims
from compiler.ir.dims import bounds, dim_max, dim_min, symbols_in
from compiler.ops import OPS, Array, Family, evaluate
from compiler.ops.constants import materialise

SMALL = 64
"""The most elements that are folded without being asked for."""


class _UndecidedError(Exception):
    """The answer depends on the sizes that symbols take."""


def array_of(constant: Constant) -> Array:
    if isinstance(constant.recipe, Dims):
        return np.array(constant.recipe.values, object).reshape(constant.shape)
    return materialise(constant)


def constant_of_array(values: Any, dtype: DType) -> Constant:
    array = values if isinstance(values, np.ndarray) else np.array(values, object)
    if array.dtype == object and any(isinstance(item, Symbolic) for item in array.flat):
        return Constant(dtype, array.shape, Dims(tuple(array.flat)))
    return Constant.of(array.astype(dtype.numpy))


def fold(
    op: str, attributes: Attributes, inputs: Sequence[Array | None], types: Sequence[TensorType]
) -> list[Constant] | None:
    """The op's results, or None where they cannot be written in terms of the symbols."""
    if symbols_in(attributes) or symbols_in([shape for _, shape in types]):
        return None
    if all(x is None or x.dtype != object for x in inputs):
        return [Constant.of(y) for y in evaluate(op, attributes, inputs)]
    try:
        results = _symbolic(op, attributes, [x for x in inputs if x is not None], types[0].dtype)
    except _UndecidedError:
        return None
    results = results if isinstance(results, list) else [results]
    return [constant_of_array(y, dtype) for y, (dtype, _) in zip(results, types)]


def _symbolic(op: str, attributes: Attributes, inputs: list[Array], dtype: DType) -> Any:
    if op == "Gather" and inputs[1].dtype != object:
        return OPS[op].value(attributes, *inputs)
    if op == "Where":
        return np.where(inputs[0], *map(_integers, inputs[1:]))
    inputs = [_integers(x) for x in inputs]
    if OPS[op].family in (Family.VIEW, Family.COPY, Family.TRANSPOSE) or op in ("Fill", "ReduceProd", "ReduceSum"):
        return OPS[op].value(attributes, *inputs)
    if op in ("ReduceMax", "ReduceMin"):
        ufunc = np.frompyfunc(_ARITHMETIC[op.removeprefix("Reduce")], 2, 1, identity=None)
        return ufunc.reduce(inputs[0], attributes["axes"], keepdims=attributes["keepdims"])
    if op == "Cast" and dtype is DType.BOOL:
        return np.frompyfunc(lambda dim: not _equal(dim, 0), 1, 1)(inputs[0])
    if op in ("Cast", "Floor", "Ceil", "Round"):
        return inputs[0]
    if op == "Div":
        return np.frompyfunc(_exact_quotient if dtype.is_float else _quotient, 2, 1)(*inputs)
    if op in _ARITHMETIC:
        return np.frompyfunc(_ARITHMETIC[op], len(inputs), 1)(*inputs)
    raise _UndecidedError


def _integers(x: Array) -> Array:
    if x.dtype == object:
        return x
    if not np.isfinite(x).all() or (x != x.astype(np.int64)).any():
        raise _UndecidedError
    return x.astype(np.int64).astype(object)


def _less(a: int, b: int) -> bool:
    lower, upper = bounds(a - b)
    if lower < 0 <= upper:
        raise _UndecidedError
    return upper < 0


def _equal(a: int, b: int) -> bool:
    return not (_less(a, b) or _less(b, a))


def _absolute(a: int) -> int:
    return -a if _less(a, 0) else a


def _quotient(a: int, b: int) -> int:
    return _absolute(a) // _absolute(b) * (1 if _less(a, 0) == _less(b, 0) else -1)


def _exact_quotient(a: int, b: int) -> int:
    if a // b * b != a:
        raise _UndecidedError
    return a // b


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Mod": operator.mod,
    "Neg": operator.neg,
    "Abs": _absolute,
    "Max": dim_max,
    "Min": dim_min,
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: not _less(b, a),
    "GreaterOrEqual": lambda a, b: not _less(a, b),
}
