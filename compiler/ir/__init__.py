"""The intermediate representation that frontends build and passes rewrite."""

from compiler.ir.constant import Constant
from compiler.ir.dims import Shape, Symbolic, ceil_div, round_up, symbol
from compiler.ir.dtype import DType
from compiler.ir.graph import Attributes, Graph, Node, Tensor, TensorType
from compiler.ir.layout import ND, Format, Layout
from compiler.ir.roles import NodeRole, TensorRole

__all__ = [
    "ND",
    "Attributes",
    "Constant",
    "DType",
    "Format",
    "Graph",
    "Layout",
    "Node",
    "NodeRole",
    "Shape",
    "Symbolic",
    "Tensor",
    "TensorRole",
    "TensorType",
    "ceil_div",
    "round_up",
    "symbol",
]
