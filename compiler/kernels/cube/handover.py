"""The stages of a kernel in which the Cube and the Vector unit take turns, and pass tiles to each other."""

import math

from compiler.ir import DType, ceil_div, round_up
from compiler.ir.layout import FRACTAL
from compiler.ir.program import Body, Buffer, Compute, Engine, Memory, Part, Pipe, Transfer, Unit
from compiler.kernels.cube.array import multiplying, new_sums
from compiler.kernels.cube.epilogue import FLAG
from compiler.kernels.emit import Operands, loop, work
from compiler.kernels.vector_work import VectorWork
from compiler.target import Chip

SCORE_BYTES = 4


class Handover:
    """Products leave fp32 tiles in a ring. The Vector unit may leave the Cube's next operand in the ring "weights"."""

    def __init__(self, operands: Operands, chip: Chip, dtype: DType) -> None:
        self.operands, self.chip, self.dtype = operands, chip, dtype
        self.width, self.lanes = dtype.bits // 8, chip.vectors_per_cube
        self.engine = Engine.MIX if chip.cores.split else Engine.AI_CORE
        self.load_pipe = Pipe.VECTOR_MTE2 if chip.cores.split else Pipe.MTE2
        self.flag_pipe = Pipe.VECTOR_SCALAR if chip.cores.split else Pipe.SCALAR

    def buffers(self, ring_bytes: int, cores: int) -> tuple[Buffer, ...]:
        """All but those in L1. It also reserves the rings."""
        core = self.chip.core
        self.operands.reserve(4 * ring_bytes * cores)
        return (
            Buffer("a", Memory.L0A, core.l0a_bytes // 2),
            Buffer("b", Memory.L0B, core.l0b_bytes // 2),
            Buffer("c", Memory.L0C, core.l0c_bytes // 2),
            Buffer("in", Memory.UB, core.ub_bytes // 6),
            Buffer("out", Memory.UB, core.ub_bytes // 6),
            *(Buffer(name, Memory.GM, ring_bytes) for name in ("scores", "weights", "sums")),
        )

    def vector_work(self) -> VectorWork:
        return VectorWork(self.chip.core.vector_bytes_per_cycle)

    def product(self, m: int, n: int, k: int, sources: tuple[str, ...], target: str) -> Body:
        core, m_bytes = self.chip.core, round_up(m, FRACTAL) * self.width
        fed = {Unit.L0A_BYTE: m_bytes * k, Unit.L0B_BYTE: round_up(n, FRACTAL) * k * self.width}
        trips = max(ceil_div(2 * fed[Unit.L0A_BYTE], core.l0a_bytes), ceil_div(2 * fed[Unit.L0B_BYTE], core.l0b_bytes))
        depth = self.chip.depth(self.dtype)
        steps = multiplying(m, n, k, depth, self.chip, trips)
        feed = work({Unit.MTE1_ISSUE: 2, **{unit: nbytes / trips for unit, nbytes in fed.items()}})
        trip = (
            Compute(Pipe.MTE1, feed, fills=("a", "b"), uses=sources),
            Compute(Pipe.CUBE, steps, uses=("a", "b"), updates=("c",)),
        )
        drained = ((Unit.L0C_ELEMENT, m * round_up(n, FRACTAL)),)
        drain: Transfer | Compute
        if self.chip.features.l0c_to_ub:
            drain = Compute(Pipe.FIXPIPE if self.chip.features.fixpipe else Pipe.VECTOR, drained, (target,), ("c",))
        else:
            drain = Transfer(Pipe.FIXPIPE, (self.ring(m * n * SCORE_BYTES),), (target,), ("c",), work=drained)
        clear = new_sums(depth, self.chip)
        return (clear, *loop(trips, trip), drain, Compute(self.flag_pipe, FLAG, updates=(target,)))

    def on_vector(
        self, source: str, elements: int, steps: VectorWork, extra: tuple[Part, ...] = (), out_bytes: int = 0
    ) -> Body:
        """Work on a product's tile and on `extra` operands. With `out_bytes`, the result goes back to the Cube."""
        chunks = ceil_div(elements * SCORE_BYTES, self.lanes * (self.chip.core.ub_bytes // 6))
        share = 1 / (chunks * self.lanes)
        parts = extra if self.chip.features.l0c_to_ub else (self.ring(elements * SCORE_BYTES), *extra)
        parts = tuple(scaled(part, share) for part in parts)
        body: Body = (Transfer(self.load_pipe, parts, fills=("in",), uses=(source,)),) if parts else ()
        body += (Compute(Pipe.VECTOR, steps.vector(share), fills=("out",), uses=("in",) if parts else (source,)),)
        if not out_bytes:
            return loop(chunks, body)
        body += (Transfer(Pipe.MTE3, (scaled(self.ring(out_bytes), share),), uses=("out",), updates=("weights",)),)
        claim = Compute(Pipe.MTE3, ((Unit.VECTOR_ISSUE, 1.0),), fills=("weights",))
        return (claim, *loop(chunks, body), Compute(Pipe.SCALAR, FLAG, updates=("weights",)))

    def store(self, *parts: Part) -> Transfer:
        """Each Vector unit stores its share."""
        return Transfer(Pipe.MTE3, tuple(scaled(part, 1 / self.lanes) for part in parts), uses=("out",))

    def ring(self, nbytes: int) -> Part:
        return Part(self.operands.workspace, nbytes, nbytes)


def scaled(part: Part, share: float) -> Part:
    nbytes = math.ceil(part.nbytes * share)
    return Part(part.operand, nbytes, min(nbytes, part.burst_bytes))
