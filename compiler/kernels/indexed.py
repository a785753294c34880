"""Kernels that read or write by index.

Which kernel gathers single elements follows CANN's operator library (ops-nn: aclnn_gather.cpp, gather_elements.cpp).
"""

import math

from compiler.ir import DType, Node, Tensor
from compiler.ir.layout import BLOCK_BYTES
from compiler.ir.program import Access, Unit
from compiler.kernels.emit import Operands
from compiler.kernels.streaming import Pipeline, Setup, Stream, runs
from compiler.kernels.vector_work import ROUND_TRIP_OPERATIONS, VectorWork
from compiler.ops import OPS, Mix
from compiler.ops.sharing import mutates
from compiler.target import Chip

MOST_SCALAR_DATA_BYTES, MOST_SCALAR_INDICES = 3000 * 1024, 2000
"""Beyond both, a gather whose rows do not fit UB goes to the AICPU."""
_VECTOR_DTYPES = (DType.FP16, DType.BF16, DType.FP32, DType.INT32)


def gathers_in_vectors(data: Tensor, indices: Tensor, axis: int, chip: Chip) -> bool:
    """Whether GatherElements has a Vector kernel for these. The other one reads each index with the scalar unit."""
    if chip.features.register_vector or not chip.library.vector_gather or data.dtype not in _VECTOR_DTYPES:
        return chip.features.register_vector
    unequal = {at for at, (a, b) in enumerate(zip(data.shape, indices.shape)) if a != b}
    return unequal <= ({axis} if axis == len(data.shape) - 1 else {0, axis, axis + 1})


def transposes_itself(data: Tensor, indices: Tensor, axis: int, chip: Chip) -> bool:
    """Whether the Vector kernel takes an inner axis as it is: only where its workspace is smaller than copies."""
    outer, inner = math.prod(indices.shape[:axis]), math.prod(indices.shape[axis + 1 :])
    if inner <= 32 or min(data.shape[axis], indices.shape[axis]) < 16:
        return False
    columns = min(512 * 8 // data.dtype.bits, math.ceil(inner / max(1, chip.vector_cores // outer)))
    line_bytes = data.dtype.nbytes(data.shape[axis]) + indices.dtype.nbytes(indices.shape[axis])
    spared = data.nbytes + indices.nbytes - data.dtype.nbytes(indices.elements)
    return gathers_in_vectors(data, indices, axis, chip) and chip.vector_cores * columns * line_bytes < spared


def gathers_on_aicpu(node: Node, chip: Chip) -> bool:
    """For GatherElements. The scalar kernel needs enough whole rows in UB to fill blocks of 32 bytes."""
    data, indices, axis = node.input(0), node.input(1), node.attributes["axis"]
    if data.nbytes <= MOST_SCALAR_DATA_BYTES or indices.elements <= MOST_SCALAR_INDICES:
        return False
    if gathers_in_vectors(data, indices, axis, chip):
        return False
    per_block, count = BLOCK_BYTES * 8 // min(data.dtype.bits, indices.dtype.bits), indices.shape[axis]
    row_bytes = data.dtype.nbytes(data.shape[axis] + count) + indices.dtype.nbytes(count)
    if data.shape[:axis] + data.shape[axis + 1 :] != indices.shape[:axis] + indices.shape[axis + 1 :]:
        return count < per_block or row_bytes >= chip.core.ub_bytes
    if count % per_block == 0:  # the indices can then come in slices
        return 2 * data.dtype.nbytes(data.shape[axis]) > chip.core.ub_bytes
    return row_bytes * per_block // math.gcd(count, per_block) >= chip.core.ub_bytes


def gather(node: Node, operands: Operands, chip: Chip) -> Pipeline:
    data, result = node.input(0), node.outputs[0]
    work = VectorWork.of([node] if OPS[node.op].mix_for(node.attributes) != Mix() else [], chip)
    others = [Stream(operands[x], x.nbytes) for x in operands.subgraph.inputs if x is not data and x.nbytes]
    stores = [Stream(operands[y], y.nbytes) for y in operands.subgraph.outputs]
    operands.touch(data, Access(min(data.nbytes, result.nbytes)))
    fetched = _indexed(operands[data], result, _run_elements(node, result), work)
    if fetched.aligned or data.nbytes > 4 * result.nbytes:
        return Pipeline(result.elements, [fetched, *others], stores, work)
    # It is cheaper to bring all the data in, and pick in UB.
    operands.touch(data, Access(data.nbytes))
    loads, work.scalar_operations = [Stream(operands[data], data.nbytes), *others], 0
    by_element, axis = node.op == "GatherElements", node.attributes.get("axis", 0)
    if by_element and not gathers_in_vectors(data, node.input(1), axis, chip):
        work.scalar_operations = ROUND_TRIP_OPERATIONS * result.elements
        remedy = "the Vector kernel needs a 910B, 16-bit or 32-bit data, and indices of its shape on the other axes"
        return Pipeline(result.elements, loads, stores, work, slow_path=f"it gathers one element at a time; {remedy}")
    strided = by_element and math.prod(data.shape[axis + 1 :]) > 1  # neighbours then come from different lines
    work.add(Unit.GATHER_REPEAT, 1 + strided, 4 * result.elements)
    if strided and not chip.features.register_vector:  # it turns strips of them over, there and back
        work.add(Unit.SHUFFLE_REPEAT, 2, sum(stream.nbytes for stream in (*loads, *stores)))
        loads = [runs(*stream[:2], 512, data.dtype.nbytes(math.prod(data.shape[axis + 1 :]))) for stream in loads]
    return Pipeline(result.elements, loads, stores, work, setup=Setup.TILED * by_element)


def scatter(node: Node, operands: Operands, chip: Chip) -> Pipeline:
    """A reference op writes the updates alone; any other copies its input first."""
    data, updates, result = node.input(0), node.operands[-1], node.outputs[0]
    work = VectorWork(chip.core.vector_bytes_per_cycle)
    loads = [Stream(operands[x], x.nbytes) for x in dict.fromkeys(node.operands[1:]) if x.nbytes]
    stores = [_indexed(operands[result], updates, _run_elements(node, updates), work)]
    if mutates(node):
        operands.touch(result, Access(written_bytes=min(updates.nbytes, result.nbytes)))
        if data not in node.operands[1:]:
            operands.touch(data, Access())
    else:
        loads.append(Stream(operands[data], data.nbytes))
        stores.append(Stream(operands[result], result.nbytes))
    return Pipeline(max(1, sum(stream.nbytes for stream in stores) // BLOCK_BYTES), loads, stores, work)


def _run_elements(node: Node, moved: Tensor) -> int:
    """The elements that one index moves: the trailing axes that the data and the moved tensor share."""
    data, indices = node.input(0), node.optional_input(1)
    if node.attributes.get("consecutive"):
        return max(1, math.prod(moved.shape[node.attributes["axis"] :]))
    if indices is None or indices.shape == moved.shape:
        return 1
    if "axis" in node.attributes:
        return max(1, math.prod(data.shape[node.attributes["axis"] + 1 :]))
    return max(1, moved.elements // max(1, math.prod(indices.shape[:-1])))


def _indexed(operand: int, moved: Tensor, run_elements: int, work: VectorWork) -> Stream:
    work.scalar_operations += 2 * moved.elements / run_elements
    return runs(operand, moved.nbytes, moved.dtype.nbytes(run_elements))
