"""LSTM and GRU as one kernel, which walks the sequence.

Each core owns some columns of the hidden state, with their rows of every gate's weights. In a step it multiplies the
input and the last hidden state by those, works out the gates, stores its columns, and waits for the other cores.
"""

import math

from compiler.ir import Node, Tensor, ceil_div, round_up
from compiler.ir.layout import FRACTAL
from compiler.ir.program import (
    Access,
    Blocks,
    Body,
    Buffer,
    Compute,
    Engine,
    Memory,
    Part,
    Phase,
    Pipe,
    Transfer,
    Unit,
)
from compiler.kernels.cube.array import multiplying, new_sums
from compiler.kernels.cube.epilogue import FLAG
from compiler.kernels.emit import Operands, even_size, loop, too_small, work
from compiler.kernels.vector_work import VectorWork
from compiler.target import Chip

MOST_ROWS = 128
SUM_BYTES = 4


class RecurrentEmitter:
    def __init__(self, node: Node, operands: Operands, chip: Chip, cores: int) -> None:
        self.node, self.operands, self.chip = node, operands, chip
        self.x, self.weights = node.input(0), list(dict.fromkeys((node.input(1), node.input(2))))
        (self.steps, self.batch, inputs), size = self.x.shape, node.input(2).shape[1]
        self.gates, self.width = len(node.attributes["gates"]), self.x.dtype.bits // 8
        self.depth = round_up(inputs, FRACTAL) + round_up(size, FRACTAL)
        own = round_up(ceil_div(size, cores), FRACTAL)
        self.cores = ceil_div(size, own)
        self.weight_bytes = own * self.gates * self.depth * self.width
        self.resident = self.weight_bytes + chip.core.l0a_bytes <= chip.core.l1_bytes
        self.rows, self.columns = self._tile(own)
        self.column_tiles, self.row_tiles = ceil_div(own, self.columns), ceil_div(self.batch, self.rows)
        self.tiles = self.column_tiles * self.row_tiles

    def _tile(self, own: int) -> tuple[int, int]:
        core, rows, columns = self.chip.core, even_size(self.batch, MOST_ROWS), own
        while True:
            sums = round_up(rows, FRACTAL) * self.gates * columns * SUM_BYTES
            needs = {
                "l0a_bytes": 2 * round_up(rows, FRACTAL) * FRACTAL * self.width,
                "l0b_bytes": 2 * self.gates * columns * FRACTAL * self.width,
                "l0c_bytes": 2 * sums,
                "ub_bytes": 4 * sums // self.chip.vectors_per_cube,
            }
            if not (short := [(key, size) for key, size in needs.items() if size > getattr(core, key)]):
                return rows, columns
            if rows <= FRACTAL and columns <= FRACTAL:
                raise too_small(self.chip, *short[0])
            rows, columns = (
                (rows, round_up(columns // 2, FRACTAL)) if columns > FRACTAL else (ceil_div(rows, 2), columns)
            )

    def emit(self) -> tuple[Phase, str]:
        core, subgraph, lanes = self.chip.core, self.operands.subgraph, self.chip.vectors_per_cube
        once = [x for x in subgraph.inputs if x is not self.x and (self.resident or x not in self.weights)]
        last = [y for y in subgraph.outputs if y is not self.node.outputs[0]]
        for x in () if self.resident else self.weights:
            again = x.nbytes * (self.steps * self.row_tiles - 1)
            self.operands.touch(x, Access(x.nbytes, rereads=((again, sum(w.nbytes for w in self.weights)),)))
        self.operands.reserve(self.node.outputs[1].nbytes + 2 * self.cores * self._sums() * SUM_BYTES)
        barrier = Compute(Pipe.VECTOR_SCALAR if self.chip.cores.split else Pipe.SCALAR, FLAG, updates=("state",))
        hidden = self._workspace(self.node.outputs[1].nbytes / (self.cores * lanes))
        step = (
            *loop(self.tiles, self._gates()),
            Transfer(Pipe.MTE3, (hidden,), uses=("out",), updates=("state",)),
            barrier,
        )
        body: Body = (
            Transfer(Pipe.MTE2, self._parts(once, 1 / self.cores), fills=("state",))
            if once
            else Compute(Pipe.SCALAR, FLAG, fills=("state",)),
            *loop(self.steps, step),
            *([Transfer(Pipe.MTE3, self._parts(last, 1 / (self.cores * lanes)), uses=("out",))] if last else []),
        )
        buffers = (
            Buffer("weights", Memory.L1, self.weight_bytes * self.resident, 1),
            Buffer("l1", Memory.L1, min(core.l1_bytes, core.l0a_bytes + core.l0b_bytes * (not self.resident)) // 2),
            Buffer("a", Memory.L0A, core.l0a_bytes // 2),
            Buffer("b", Memory.L0B, core.l0b_bytes // 2),
            Buffer("c", Memory.L0C, core.l0c_bytes // 2),
            Buffer("in", Memory.UB, core.ub_bytes // 4),
            Buffer("out", Memory.UB, core.ub_bytes // 4),
            Buffer("sums", Memory.GM, self._sums() * SUM_BYTES),
            Buffer("state", Memory.GM, self.node.outputs[1].nbytes, 1),
        )
        engine = Engine.MIX if self.chip.cores.split else Engine.AI_CORE
        tiling = f"{self.rows} rows x {self.columns} columns, weights {'in L1' if self.resident else 'streamed'}"
        return Phase(engine, buffers, (Blocks(self.cores, body),), setup=4), tiling

    def _sums(self) -> int:
        return self.rows * self.gates * self.columns

    def _gates(self) -> Body:
        """One tile of one step."""
        lanes, share = self.chip.vectors_per_cube, 1 / (self.steps * self.tiles * self.cores)
        drained = ((Unit.L0C_ELEMENT, self._sums()),)
        if self.chip.features.l0c_to_ub:
            pipe = Pipe.FIXPIPE if self.chip.features.fixpipe else Pipe.VECTOR
            drain: Body = (Compute(pipe, drained, fills=("in",), uses=("c",)),)
        else:  # the sums cross to the vector cores through L2
            nbytes = self._sums() * SUM_BYTES
            drain = (
                Transfer(Pipe.FIXPIPE, (self._workspace(nbytes),), ("sums",), ("c",), work=drained),
                Compute(Pipe.VECTOR_SCALAR, FLAG, updates=("sums",)),
                Transfer(Pipe.VECTOR_MTE2, (self._workspace(nbytes / lanes),), fills=("in",), uses=("sums",)),
            )
        gates = VectorWork.of([self.node], self.chip).vector(share / lanes)
        stored = self._parts([y for y in self.operands.subgraph.outputs if y is self.node.outputs[0]], share / lanes)
        return (
            *self._product(),
            *drain,
            Compute(Pipe.VECTOR, gates, fills=("out",), uses=("in",)),
            *([Transfer(Pipe.MTE3, stored, uses=("out",))] if stored else []),
        )

    def _product(self) -> Body:
        core, m, n = self.chip.core, round_up(self.rows, FRACTAL), self.gates * self.columns
        fed = {Unit.L0A_BYTE: m * self.depth * self.width, Unit.L0B_BYTE: n * self.depth * self.width}
        trips = max(ceil_div(2 * fed[Unit.L0A_BYTE], core.l0a_bytes), ceil_div(2 * fed[Unit.L0B_BYTE], core.l0b_bytes))
        loads = (
            *self._parts([self.x], 1 / (self.steps * self.row_tiles * trips)),
            self._workspace(self.node.outputs[1].nbytes / (self.row_tiles * trips)),
            *self._parts([] if self.resident else self.weights, 1 / (self.cores * self.column_tiles * trips)),
        )
        feed = work({Unit.MTE1_ISSUE: 2, **{unit: nbytes / trips for unit, nbytes in fed.items()}})
        per_cycle = self.chip.depth(self.x.dtype)
        steps = multiplying(m, n, self.depth, per_cycle, self.chip, trips)
        trip = (
            Transfer(Pipe.MTE2, loads, fills=("l1",), uses=("state",)),
            Compute(Pipe.MTE1, feed, fills=("a", "b"), uses=("l1",)),
            Compute(Pipe.CUBE, steps, uses=("a", "b"), updates=("c",)),
        )
        return (new_sums(per_cycle, self.chip), *loop(trips, trip))

    def _parts(self, tensors: list[Tensor], share: float) -> tuple[Part, ...]:
        return tuple(Part(self.operands[x], size, size) for x in tensors if (size := math.ceil(x.nbytes * share)))

    def _workspace(self, nbytes: float) -> Part:
        return Part(self.operands.workspace, math.ceil(nbytes), math.ceil(nbytes))
