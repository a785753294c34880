"""The graph builder, after torchair's `ge`. Every op is a function here, by its IR or CANN name: `ge.Conv2D(x, w)`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from compiler.errors import ModelError, UnsupportedError
from compiler.frontends.builder import Builder as Graph
from compiler.frontends.builder import Handle as Tensor
from compiler.frontends.builder import apply as op
from compiler.frontends.builder import current_builder
from compiler.frontends.builder.spelling import find_op
from compiler.ir import DType, dims

__all__ = ["Cast", "Clone", "Const", "DType", "Graph", "Tensor", "op", "symbol"]


def symbol(name: str, lower: int, upper: int) -> int:
    """A dimension whose size, from `lower` to `upper` inclusive, is given at run time."""
    if not (isinstance(lower, int) and isinstance(upper, int) and 0 <= lower <= upper):
        raise ModelError(f"The dimension '{name}' needs whole bounds with 0 <= lower <= upper, not {lower}, {upper}.")
    return dims.symbol(name, lower, upper)


def Const(v: Any, dtype: Any = None, node_name: str | None = None) -> Tensor:
    """A constant in the graph of the enclosing `with graph:`. A Python float is fp32 unless `dtype` says otherwise."""
    return current_builder(v).const(v, dtype, node_name)


def Cast(x: Tensor, *, dst_type: Any, dependencies: Iterable[Tensor] = (), node_name: str | None = None) -> Tensor:
    """Always adds a Cast, even to the dtype that `x` has."""
    return op("Cast", _graph_tensor("Cast", x), to=dst_type, dependencies=dependencies, node_name=node_name)


def Clone(x: Tensor, *, dependencies: Iterable[Tensor] = (), node_name: str | None = None) -> Tensor:
    """A TensorMove: a copy on the device, made once the nodes behind `dependencies` have finished."""
    return op("TensorMove", _graph_tensor("Clone", x), dependencies=dependencies, node_name=node_name)


def _graph_tensor(function: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise ModelError(f"{function} needs a graph tensor, not {x!r:.80}; wrap numbers in ge.Const.")
    return x


class _UnknownOp(UnsupportedError, AttributeError):
    """Bad input, and also what `hasattr` expects."""


def __getattr__(name: str) -> Callable[..., Any]:
    try:
        find_op(name)
    except UnsupportedError as error:
        raise _UnknownOp(str(error)) from None
    return partial(op, name)
