"""Reductions, scans and sorting."""

import math
from typing import Any

from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters.common import arange, supported, tensor
from compiler.frontends.torch.registry import aten
from compiler.ir import DType, TensorType


def _axes(x: Handle, dim: Any) -> list[int]:
    """No axis, or an empty list, means all of them."""
    return list(range(x.rank)) if dim is None or dim == [] or not x.rank else dim if isinstance(dim, list) else [dim]


def _fold(op: str, x: Handle, dim: Any, keepdim: bool) -> Handle:
    return apply(op, x, axes=_axes(x, dim), keepdims=keepdim) if x.rank else x


def _reduction(op: str) -> Any:
    def convert(x: Handle, dim: Any = None, keepdim: bool = False, *, meta_outputs: TensorType, **_: Any) -> Handle:
        return _fold(op, x.to(meta_outputs.dtype), dim, keepdim)

    return convert


def _position(op: str, x: Handle, dim: int | None, keepdim: bool) -> Handle:
    if dim is None:
        return apply(op, x.reshape(-1), axes=0).reshape((1,) * x.rank if keepdim else ())
    return apply(op, x, axes=dim, keepdims=keepdim)


def _extreme(name: str) -> None:
    fold, find = f"Reduce{name}", f"Arg{name}"
    aten(f"a{name.lower()} {name.lower()}.default")(_reduction(fold))
    aten(f"arg{name.lower()}")(lambda x, dim=None, keepdim=False: _position(find, x, dim, keepdim))
    aten(f"{name.lower()}.dim")(
        lambda x, dim, keepdim=False: (_fold(fold, x, dim, keepdim), _position(find, x, dim, keepdim))
    )


def _truth(op: str) -> Any:
    return lambda x, dim=None, keepdim=False: _fold(op, x.to(DType.BOOL).to(DType.FP16), dim, keepdim)


for _name, _op in {"sum": "Sum", "mean": "Mean", "prod": "Prod", "logsumexp": "LogSumExp"}.items():
    aten(_name)(_reduction(f"Reduce{_op}"))
_extreme("Max")
_extreme("Min")
aten("any")(_truth("ReduceMax"))
aten("all")(_truth("ReduceMin"))
aten("cumsum")(lambda x, dim, *, meta_outputs, dtype=None: apply("CumSum", x.to(meta_outputs.dtype), axes=dim))
aten("cumprod")(lambda x, dim, *, meta_outputs, dtype=None: apply("CumProd", x.to(meta_outputs.dtype), axes=dim))


@aten("var")
def variance(
    x: Handle, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Handle:
    if isinstance(dim, bool):  # the overload with no axes takes `unbiased` first
        dim, unbiased = None, dim
    count = math.prod(x.shape[axis] for axis in _axes(x, dim))
    squares = apply("Square", x - _fold("ReduceMean", x, dim, True))
    mean, lost = _fold("ReduceMean", squares, dim, keepdim), int(unbiased) if correction is None else correction
    if not lost:
        return mean
    total = tensor(count, DType.FP32)
    return mean * (total / (total - lost)).to(x.dtype)


aten("std")(lambda *arguments, **keywords: apply("Sqrt", variance(*arguments, **keywords)))


@aten("linalg_vector_norm")
def vector_norm(x: Handle, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Handle:
    supported(ord, "ord=0")
    x = x.to(dtype or x.dtype)
    if math.isinf(ord) or ord == 1:
        return _fold("ReduceSum" if ord == 1 else "ReduceMax" if ord > 0 else "ReduceMin", abs(x), dim, keepdim)
    if ord == 2:
        return apply("Sqrt", _fold("ReduceSum", apply("Square", x), dim, keepdim))
    return _fold("ReduceSum", abs(x) ** ord, dim, keepdim) ** (1 / ord)


@aten("histc")
def histogram(x: Handle, bins: int = 100, min: float = 0, max: float = 0) -> Handle:
    supported(min < max, "a range taken from the data")
    x = x.reshape(-1).to(DType.FP32)
    places = apply("Where", apply("Equal", x, max), bins - 1, apply("Floor", (x - min) * bins / (max - min)))
    return apply("ReduceSum", apply("Equal", arange(bins, dtype=DType.FP32)[:, None], places).to(DType.INT32), axes=1)


@aten("topk")
def top_k(x: Handle, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The compiler's TopK rewrite then picks the kernel."""
    return apply("TopK", x, k=k, axis=dim, largest=largest, sorted=sorted)


@aten("sort")
def sort(x: Handle, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return apply("Sort", x, axis=dim, largest=descending)


aten("argsort")(lambda *arguments, **keywords: sort(*arguments, **keywords)[1])
