"""The gated delta rule. A core takes one head of one sequence, and keeps its state on chip from token to token.

A few tokens are taken one by one on the Vector unit. More are taken in chunks, as products on the Cube.
"""

import math
from collections import Counter

from compiler.ir import DType, Node, Tensor, ceil_div
from compiler.ir.program import Access, Body, Buffer, Compute, Memory, Part, Phase, Pipe, Transfer, Unit
from compiler.kernels.cube.attention_blocks import FEW_QUERIES
from compiler.kernels.cube.handover import SCORE_BYTES, Handover, scaled
from compiler.kernels.emit import Operands, deal, in_sequence, loop
from compiler.kernels.streaming import Setup
from compiler.ops.linear_attention import sequence_lengths
from compiler.target import Chip

CHUNK = 64
OPS = ("GatedDeltaRule", "SelectiveScan")
"""The second corrects nothing, so it needs no inverse and never reads its state by a key."""


def emit(node: Node, operands: Operands, chip: Chip, cores: int) -> tuple[Phase, str]:
    state, v = node.input(0), node.input(3)
    heads, stages = state.shape[1], Handover(operands, chip, DType.FP16)
    lengths = Counter(sequence_lengths(node.attributes, state.shape[0], v.shape[0]))
    state_bytes = state.nbytes // (state.shape[0] * heads)
    carried = sum(count for (_, starts), count in lengths.items() if not starts)
    operands.touch(state, Access(carried * heads * state_bytes))
    load = Part(operands[state], state_bytes, state_bytes)
    store = stages.store(Part(operands[node.outputs[0]], state_bytes, state_bytes))
    bodies = []
    for (tokens, starts), count in sorted(lengths.items(), reverse=True):
        first: Body = () if starts else (Transfer(stages.load_pipe, (scaled(load, 1 / stages.lanes),), fills=("in",)),)
        chunks = ceil_div(tokens, CHUNK)
        middle = (
            _stepwise(node, stages, tokens) if tokens < FEW_QUERIES else _chunk(node, stages, ceil_div(tokens, chunks))
        )
        bodies.append((count * heads, (*first, *loop(chunks, middle), store)))
    buffers = (Buffer("l1", Memory.L1, chip.core.l1_bytes // 4), *stages.buffers(state_bytes * 2, cores))
    return Phase(
        stages.engine, buffers, deal(bodies, cores, in_sequence), int(Setup.TILED)
    ), f"a head a core, chunks of {CHUNK}"


def _parts(stages: Handover, tensors: list[Tensor], tokens: int) -> tuple[Part, ...]:
    """What one head takes of each, for this many tokens."""
    runs = [(x, x.dtype.nbytes(math.prod(x.shape[2:]))) for x in tensors if x in stages.operands.index]
    return tuple(Part(stages.operands[x], run * tokens, run) for x, run in runs)


def _stepwise(node: Node, stages: Handover, tokens: int) -> Body:
    """For each token: decay the state, read it by the key, add an outer product, and read it by the query."""
    steps, nbytes = stages.vector_work(), math.prod(node.input(0).shape[2:]) * SCORE_BYTES
    steps.add(Unit.UNARY_REPEAT, tokens + 2 * (node.input(0).dtype.bits < 32), nbytes)
    steps.add(Unit.BINARY_REPEAT, (5 if node.op == OPS[0] else 3) * tokens, nbytes)
    loads = tuple(scaled(part, 1 / stages.lanes) for part in _parts(stages, node.operands[1:], tokens))
    return (
        Transfer(stages.load_pipe, loads, updates=("in",)),
        Compute(Pipe.VECTOR, steps.vector(1 / stages.lanes), fills=("out",), uses=("in",)),
        stages.store(*_parts(stages, node.outputs[1:], tokens)),
    )


def _chunk(node: Node, stages: Handover, tokens: int) -> Body:
    """Each product waits for the one before, and the next chunk for the state that this one leaves."""
    key, value = node.input(0).shape[2:]
    products: tuple[tuple[int, int, int, int], ...] = (
        (2 * tokens, tokens, key, 8),  # keys and queries by keys; decay both, and invert the first's triangle
        (tokens, key + value, tokens, 4),  # the inverse by keys and values
        (2 * tokens, value, key, 2),  # those keys, and the queries, by the state
        (tokens + key, value, tokens, 3),  # scores and keys by the corrected values: the result, and the new state
    )
    if node.op != OPS[0]:
        products = ((tokens, tokens, key, 3), (tokens, value, key, 1), products[-1])
    body: Body = (Transfer(Pipe.MTE2, _parts(stages, node.operands[1:], tokens), fills=("l1",)),)
    for m, n, k, passes in products:
        steps, nbytes = stages.vector_work(), m * n * stages.width
        steps.add(Unit.BINARY_REPEAT, passes, m * n * SCORE_BYTES)
        body += stages.product(m, n, k, ("l1",), "scores") + stages.on_vector("scores", m * n, steps, out_bytes=nbytes)
        body += (Transfer(Pipe.MTE2, (stages.ring(nbytes),), uses=("weights",), updates=("l1",)),)
    return (*body, stages.store(*_parts(stages, node.outputs[1:], tokens)))
