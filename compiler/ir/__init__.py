"""The intermediate representation that frontends build and passes rewrite."""

from compiler.ir.constant import Constant
from compiler.ir.dims import Shape, Symbolic, ceil_div, round_up, symbol
from compiler.ir.dtype import DType
from compiler.ir.graph import Attributes, Graph, Node, Tensor, TensorType
from compiler.ir.layout import ND, Format, Layout

__all__ = [
    "ND",
    "Attributes",
    "Constant",
    "DType",
    "Format",
    "Graph",
    "Layout",
    "Node",
    "Shape",
    "Symbolic",
    "Tensor",
    "TensorType",
    "ceil_div",
    "round_up",
    "symbol",
]
