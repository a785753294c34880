"""Teaching the PyTorch frontend an op, in the manner of torchair's converters."""

from collections.abc import Callable
from typing import Any

from compiler.frontends.torch import supported_ops
from compiler.frontends.torch.exported import target_name
from compiler.frontends.torch.registry import Function, register

__all__ = ["register_converter", "register_fx_node_ge_converter", "supported_ops"]


def register_converter(op: Any) -> Callable[[Function], Function]:
    """Decorate a function that builds `op` from `npusim.ge` ops. A later registration replaces an earlier one.

    `op` is `torch.ops.library.name` for all its overloads, one overload of it, or either as text. The function gets
    the op's arguments, with tensors as graph tensors, and returns graph tensors. If it has a parameter named
    `meta_outputs`, that gets the `dtype` and `shape` that torch expects of each result.
    """
    name = op.replace("::", ".").removeprefix("torch.ops.") if isinstance(op, str) else target_name(op)

    def decorate(function: Function) -> Function:
        register(name, function)
        return function

    return decorate


register_fx_node_ge_converter = register_converter
