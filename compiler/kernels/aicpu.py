"""Ops that have no AI Core kernel run as plain loops on one AICPU core."""

import math

from compiler.ir import DType, Node
from compiler.ir.program import Blocks, Body, Buffer, Compute, Engine, Memory, Part, Phase, Pipe, Transfer, Unit
from compiler.kernels.cube.shapes import CUBE_FAMILIES, cube_dtype, useful_macs
from compiler.kernels.emit import Operands
from compiler.kernels.indexed import gathers_on_aicpu
from compiler.ops import OPS, Family
from compiler.target import Chip

_ARITHMETIC_FAMILIES = (Family.ELEMENTWISE, Family.POOL, Family.REDUCE, Family.NORM, Family.SORT)
MACS_PER_OPERATION = 4
"""Lanes of the AICPU's SIMD unit."""
OPERATIONS_PER_AXIS = 4
"""A quotient, a remainder, a product and a sum."""


def aicpu_reason(node: Node, chip: Chip) -> str | None:
    """Why the AI Core refuses this node, or None if it accepts it."""
    family = OPS[node.op].family
    if family is Family.AICPU:
        return f"{node.op} has no AI Core kernel"
    if family in CUBE_FAMILIES and not chip.depth(cube_dtype(node)):
        return f"the Cube of {chip.name} has no {cube_dtype(node)}"
    if family in _ARITHMETIC_FAMILIES and any(x.dtype is DType.FP64 for x in (*node.operands, *node.outputs)):
        return "the Vector unit has no fp64"
    if node.op == "GatherElements" and gathers_on_aicpu(node, chip):
        return "its rows of indices do not suit the AI Core's kernels"
    if node.op == "Sort" and node.input(0).dtype in (DType.INT32, DType.INT64) and not chip.features.register_vector:
        return "the Vector unit sorts no 32-bit or 64-bit integers"  # as torch_npu's argsort warns
    return None


def emit(node: Node, operands: Operands) -> Phase:
    op, subgraph = OPS[node.op], operands.subgraph
    mix = op.mix_for(node.attributes)
    per_element = mix.scalar or max(1, mix.unary + mix.binary + mix.reduce + mix.gather + 8 * (mix.exp + mix.div))
    if op.family is Family.SORT:
        per_element = 1 + math.log2(max(2, node.outputs[0].shape[node.attributes["axis"]]))
    operations = per_element * max(x.elements for x in (*node.operands, *node.outputs))
    if op.family is Family.GATHER:  # each element's address is worked out axis by axis
        operations = OPERATIONS_PER_AXIS * len(node.input(0).shape) * node.outputs[0].elements
    if op.family in CUBE_FAMILIES:
        operations += useful_macs(node) / MACS_PER_OPERATION
    loads, stores = (
        tuple(Part(operands[x], x.nbytes, x.nbytes) for x in side if x.nbytes)
        for side in (subgraph.inputs, subgraph.outputs)
    )
    body: Body = (
        *([Transfer(Pipe.MTE2, loads, fills=("data",))] if loads else []),
        Compute(Pipe.SCALAR, ((Unit.AICPU_OPERATION, max(1, operations)),), updates=("data",)),
        *([Transfer(Pipe.MTE3, stores, uses=("data",))] if stores else []),
    )
    return Phase(Engine.AI_CPU, (Buffer("data", Memory.GM, 0, 1),), (Blocks(1, body),))
