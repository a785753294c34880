"""Teaching the ONNX frontend an op."""

from collections.abc import Callable
from typing import Any, TypeVar

from compiler.frontends.onnx import supported_ops
from compiler.frontends.onnx.building import register

__all__ = ["register_converter", "supported_ops"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def register_converter(op: str) -> Callable[[_Function], _Function]:
    """Decorate a function that builds `op` from `npusim.ge` ops. A later registration replaces an earlier one.

    `op` is the node's type, after its domain if it has one: `my.domain.MyOp`. The function gets the node's inputs as
    graph tensors, or None for an absent one, and its attributes by name. It returns a graph tensor for each output.
    """

    def decorate(function: _Function) -> _Function:
        register(op, function)
        return function

    return decorate
