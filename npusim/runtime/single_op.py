"""One op as a small plan: its kernel, and the format conversions that the chip needs around it."""

from collections.abc import Mapping, Sequence
from typing import Any

from compiler.driver import compile_graph
from compiler.errors import ModelError
from compiler.frontends.builder.literals import operand_constant
from compiler.frontends.builder.spelling import find_op, positional_attribute, resolve_attributes
from compiler.ir import Constant, Graph, TensorType
from compiler.ir.dims import symbols_in
from compiler.ops import add_node
from compiler.options import Options
from npusim.runtime.errors import ArgumentError
from npusim.runtime.resident import Resident
from npusim.runtime.state import SessionState
from npusim.runtime.tensors import Description, DeviceTensor


def load_op(state: SessionState, name: str, operands: Sequence[Any], given: Mapping[str, Any]) -> Resident:
    """The plan has an input for each device tensor among `operands`, in order. Equal calls share it."""
    try:
        op, operands, given = find_op(name), list(operands), dict(given)
        if len(operands) == 2 and not isinstance(operands[1], DeviceTensor) and (key := positional_attribute(op)):
            given[key] = operands.pop()
        partners = [x.dtype for x in operands if isinstance(x, DeviceTensor)]
        inputs = tuple(
            x if x is None else x.description if isinstance(x, DeviceTensor) else operand_constant(x, op, partners)
            for x in operands
        )
        attributes = resolve_attributes(op, given, [TensorType(x.dtype, x.shape) if x else None for x in inputs])
        signature = op.name, inputs, repr(sorted(attributes.items()))
        if signature not in state.single_ops:
            graph = _graph(op.name, inputs, attributes)
            plan = compile_graph(graph, state.chip, Options(precision="origin"))
            state.single_ops[signature] = Resident(state, plan.ranks[0])
    except ModelError as error:
        raise ArgumentError(str(error)) from None
    return state.single_ops[signature]


def _graph(op: str, inputs: Sequence[Description | Constant | None], attributes: Mapping[str, Any]) -> Graph:
    graph = Graph(op)
    tensors = [
        graph.add_input(f"x{i}", *x) if isinstance(x, Description) else graph.add_constant(f"x{i}", x) if x else None
        for i, x in enumerate(inputs)
    ]
    graph.outputs = {f"y{i}": y for i, y in enumerate(add_node(graph, op, tensors, attributes).outputs)}
    if symbols_in([y.shape for y in graph.outputs.values()]):
        raise ArgumentError(f"The size of the result of {op} depends on data. Compile it into a plan, and load that.")
    return graph
