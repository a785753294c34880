"""Reductions, scans and TopK."""

from compiler.frontends.onnx.call import Call, converts
from compiler.ir import DType, Shape, Tensor


def power(call: Call, x: Tensor, exponent: float) -> Tensor:
    if exponent in (2, 0.5):
        return call.emit("Square" if exponent == 2 else "Sqrt", x)
    return x if exponent == 1 else call.emit("Pow", x, exponent)


def _fold(call: Call, op: str, x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    return call.emit(op, x, axes=axes, keepdims=keepdims) if axes else x


def norm(call: Call, x: Tensor, p: float, axes: Shape, keepdims: bool) -> Tensor:
    powers = power(call, x if p == 2 else call.emit("Abs", x), p)
    return power(call, _fold(call, "ReduceSum", powers, axes, keepdims), 1 / p)


def _axes(call: Call) -> tuple[Shape, bool]:
    rank = len(call[0].shape)
    axes = call.numbers(1, "axes", ()) or (() if call.get("noop_with_empty_axes", 0) else range(rank))
    return tuple(sorted({call.axis(axis, rank) for axis in axes})), bool(call.get("keepdims", 1))


@converts("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceLogSumExp")
def plain(call: Call) -> Tensor:
    return _fold(call, call.op, call[0], *_axes(call))


@converts("ReduceL1", "ReduceL2")
def lengths(call: Call) -> Tensor:
    return norm(call, call[0], int(call.op[-1]), *_axes(call))


@converts("ReduceSumSquare")
def sum_square(call: Call) -> Tensor:
    return _fold(call, "ReduceSum", call.emit("Square", call[0]), *_axes(call))


@converts("ReduceLogSum")
def log_sum(call: Call) -> Tensor:
    return call.emit("Log", _fold(call, "ReduceSum", call[0], *_axes(call)))


@converts("ArgMax", "ArgMin")
def position(call: Call) -> Tensor:
    axes = (call.axis(call.get("axis", 0), len(call[0].shape)),)
    last = bool(call.get("select_last_index", 0))
    return call.emit(call.op, call[0], axes=axes, keepdims=bool(call.get("keepdims", 1)), last=last)


@converts("CumSum", "CumProd", "LogCumSumExp")
def scan(call: Call) -> Tensor:
    axes = (call.axis(call.numbers(1, default=(call.get("axis", 0),))[0], len(call[0].shape)),)
    flags = {name: bool(call.get(name, 0)) for name in ("exclusive", "reverse")}
    return call.emit(call.op, call[0], axes=axes, **flags)


@converts("TopK")
def top_k(call: Call) -> tuple[Tensor, ...]:
    x, given = call[0], call.optional(1)
    axis = call.axis(call.get("axis", -1), len(x.shape))
    flags = {name: bool(call.get(name, 1)) for name in ("largest", "sorted")}
    if given and call.emitter.evaluate(given) is None:
        return tuple(call.emit_all("TopK", x, given, axis=axis, k=call.data_size(x.shape[axis]), **flags))
    k = call.numbers(1)[0] if given else call.get("k")
    return tuple(call.emit_all("TopK", x, axis=axis, k=k, indices_dtype=DType.INT64, **flags))
