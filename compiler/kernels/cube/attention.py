"""Flash attention: the Cube makes scores and weighted sums, and the Vector unit the running softmax between them.

Stages are a block apart, so that the Cube works on the next scores while the Vector unit works on these.
"""

import math

from compiler.ir import Node, ceil_div, round_up
from compiler.ir.program import Access, Body, Buffer, Compute, Engine, Memory, Part, Phase, Pipe, Transfer, Unit
from compiler.kernels.cube.emitter import cube_steps
from compiler.kernels.cube.epilogue import FLAG
from compiler.kernels.cube.shapes import attention_sizes, visible_keys
from compiler.kernels.emit import BLOCK_BYTES, Operands, deal, even_size, in_sequence, loop, pieces, too_small, work
from compiler.kernels.vector_work import VectorWork
from compiler.target import Chip

QUERY_ROWS = 128
KEY_ROWS = 512
SCORE_BYTES = 4
MASK_OPERATIONS = 400
CAUSAL_BANDS = 8
"""Query blocks under a causal mask are timed in at most this many bands, each at its mean length."""


class AttentionEmitter:
    def __init__(self, node: Node, operands: Operands, chip: Chip, cores: int) -> None:
        self.node, self.operands, self.chip = node, operands, chip
        self.cores = min(cores, chip.vector_cores)
        self.q, self.k, self.v, self.mask = node.input(0), node.input(1), node.input(2), node.optional_input(3)
        self.batch, self.heads, self.key_heads, self.queries, self.keys = attention_sizes(node)
        self.width = self.q.dtype.bits // 8
        self.head = max(self.q.shape[3], self.v.shape[3])
        self.lanes = chip.vectors_per_cube
        self.load_pipe = Pipe.VECTOR_MTE2 if chip.cores.split else Pipe.MTE2
        self.flag_pipe = Pipe.VECTOR_SCALAR if chip.cores.split else Pipe.SCALAR
        # A few queries from all the heads that share a key head go into one block.
        group = self.heads // self.key_heads
        self.folded = group if self.queries < 16 else 1
        self._seen_keys = max(1, visible_keys(node, 0, self.queries)) if node.attributes["causal"] else self.keys
        self.rows, self.block = self._tile_sizes()

    def __str__(self) -> str:
        return f"{self.rows} queries x {self.block} keys"

    def _tile_sizes(self) -> tuple[int, int]:
        core, row_bytes = self.chip.core, round_up(self.head, 16) * self.width
        rows, block = min(QUERY_ROWS, self.queries * self.folded), min(KEY_ROWS, round_up(self.keys, 16))

        def needs() -> dict[str, int]:
            padded = round_up(rows, 16)
            return {
                "l1_bytes": padded * row_bytes + block * (2 * row_bytes + padded * self.width),
                "l0c_bytes": padded * 16 * SCORE_BYTES,
                "l0a_bytes": 2 * padded * BLOCK_BYTES,
                "l0b_bytes": 2 * 16 * BLOCK_BYTES,
                "ub_bytes": 8 * SCORE_BYTES * max(block, self.head),
            }

        while short := [(key, size) for key, size in needs().items() if size > getattr(core, key)]:
            if rows <= 16 and block <= 16:
                raise too_small(self.chip, *short[0])
            rows, block = (rows, round_up(block // 2, 16)) if block >= max(rows, 32) else (ceil_div(rows, 2), block)
        return rows, block

    def emit(self) -> Phase:
        core, sequences = self.chip.core, self.batch * self.heads // self.folded
        items = []
        for count, rows in pieces(self.queries * self.folded, self.rows):
            first = 0 if rows == self.rows else self.queries * self.folded // self.rows
            items += [(sequences * blocks, rows, keys) for blocks, keys in self._key_lengths(first, count, sequences)]
        # With too few blocks for the cores, the keys are split as well, and the partial results added up in memory.
        self.splits = max(1, min(self.cores // (2 * sum(item[0] for item in items)) * 2, self._seen_keys // self.block))
        items.sort(key=lambda item: -item[1] * item[2])
        bodies = [
            (count * self.splits, self._queries(rows, ceil_div(keys, self.splits))) for count, rows, keys in items
        ]
        scores = self.rows * self.block * SCORE_BYTES
        self.operands.reserve(4 * scores * self.cores)
        for x in {self.k, self.v} - {self.q}:
            sweeps = ceil_div(self.queries * self.heads // self.key_heads, self.rows * self.cores)
            between = (self.k.nbytes + self.v.nbytes) // (self.batch * self.key_heads)
            nbytes = x.nbytes * self._seen_keys // self.keys
            self.operands.touch(x, Access(nbytes, rereads=((nbytes * (sweeps - 1), between),)))
        padded, row_bytes = round_up(self.rows, 16), round_up(self.head, 16) * self.width
        buffers = (
            Buffer("q", Memory.L1, padded * row_bytes, 1),
            Buffer("l1", Memory.L1, self.block * row_bytes),
            Buffer("p", Memory.L1, self.block * padded * self.width, 1),
            Buffer("a", Memory.L0A, core.l0a_bytes // 2),
            Buffer("b", Memory.L0B, core.l0b_bytes // 2),
            Buffer("c", Memory.L0C, core.l0c_bytes // 2),
            Buffer("in", Memory.UB, core.ub_bytes // 6),
            Buffer("out", Memory.UB, core.ub_bytes // 6),
            *(Buffer(name, Memory.GM, scores) for name in ("scores", "weights", "sums")),
        )
        engine = Engine.MIX if self.chip.cores.split else Engine.AI_CORE
        return Phase(engine, buffers, deal(bodies, self.cores, in_sequence), setup=4)

    def _key_lengths(self, first: int, count: int, sequences: int) -> list[tuple[int, int]]:
        """(query blocks, keys that each sees) for `count` blocks from the `first`."""
        if not self.node.attributes["causal"] or self.folded > 1:
            return [(count, self._seen_keys)]
        bands = CAUSAL_BANDS if sequences * count < 4 * self.cores else 1
        result, start = [], first
        for times, blocks in pieces(count, ceil_div(count, bands)):
            for _ in range(times):
                seen = sum(visible_keys(self.node, i * self.rows, self.rows) for i in range(start, start + blocks))
                result.append((blocks, max(1, ceil_div(seen, blocks))))
                start += blocks
        return result

    def _queries(self, rows: int, keys: int) -> Body:
        body: Body = (Transfer(Pipe.MTE2, (self._rows_of(0, rows),), fills=("q",)),)
        sizes = pieces(keys, even_size(keys, self.block, 16))
        # The stages run on from one query block into the next, unless a diagonal block must be masked in between.
        runs_on = self.chip.features.register_vector or self.queries < 16 or not self.node.attributes["causal"]
        previous = sizes[-1][1] if runs_on else 0
        for count, size in sizes:
            if previous != size:
                body += self._step(rows, size, previous)
            body += loop(count - (previous != size), self._step(rows, size, size))
            previous = size
        result = self.node.outputs[0]
        nbytes = ceil_div(result.dtype.nbytes(rows * result.shape[3]), self.lanes)
        store = Part(self.operands[result], nbytes, min(nbytes, self._run_bytes(result.shape[3], self.heads, nbytes)))
        return (
            *body,
            *(() if runs_on else self._mask(rows) + self._step(rows, 0, previous)),
            Transfer(Pipe.MTE3, (store,), uses=("out",)),
        )

    def _mask(self, rows: int) -> Body:
        """The scalar unit places the diagonal; the mask for a whole block of keys is widened, scaled and added."""
        masking = VectorWork(self.chip.core.vector_bytes_per_cycle)
        masking.add(Unit.UNARY_REPEAT, 3, rows * KEY_ROWS * SCORE_BYTES / self.lanes)
        return (
            Compute(
                self.flag_pipe, ((Unit.SCALAR_OPERATION, MASK_OPERATIONS),), uses=("scores",), updates=("weights",)
            ),
            Compute(Pipe.VECTOR, masking.vector(1), updates=("weights",)),
        )

    def _step(self, rows: int, keys: int, previous: int) -> Body:
        """Scores and softmax for this block of keys; weighted sum and rescaling for the one before."""
        body: Body = ()
        if keys:
            body += (Transfer(Pipe.MTE2, (self._rows_of(1, keys),), fills=("l1",)),)
            body += self._product(rows, keys, self.q.shape[3], ("l1", "q"), "scores")
        if previous:
            weights = self._ring(rows * previous * self.width)
            body += (Transfer(Pipe.MTE2, (self._rows_of(2, previous), weights), fills=("l1",), uses=("weights",)),)
            body += self._product(rows, self.v.shape[3], previous, ("l1",), "sums")
        if keys:
            body += self._softmax(rows, keys)
        if previous:
            rescale = VectorWork(self.chip.core.vector_bytes_per_cycle)
            rescale.add(Unit.UNARY_REPEAT, 2, rows * self.v.shape[3] * SCORE_BYTES)
            body += self._on_vector("sums", rows * self.v.shape[3], rescale, ())
        return body

    def _product(self, m: int, n: int, k: int, sources: tuple[str, ...], target: str) -> Body:
        core, m_bytes = self.chip.core, round_up(m, 16) * self.width
        fed = {Unit.L0A_BYTE: m_bytes * k, Unit.L0B_BYTE: round_up(n, 16) * k * self.width}
        trips = max(ceil_div(2 * fed[Unit.L0A_BYTE], core.l0a_bytes), ceil_div(2 * fed[Unit.L0B_BYTE], core.l0b_bytes))
        steps = cube_steps(m, n, k, self.chip.depth(self.q.dtype)) / trips
        feed = work({Unit.MTE1_ISSUE: 2, **{unit: nbytes / trips for unit, nbytes in fed.items()}})
        trip = (
            Compute(Pipe.MTE1, feed, fills=("a", "b"), uses=sources),
            Compute(Pipe.CUBE, ((Unit.CUBE_STEP, steps), (Unit.CUBE_ISSUE, 1.0)), uses=("a", "b"), updates=("c",)),
        )
        drained = ((Unit.L0C_ELEMENT, m * round_up(n, 16)),)
        drain: Transfer | Compute
        if self.chip.features.l0c_to_ub:
            drain = Compute(Pipe.FIXPIPE if self.chip.features.fixpipe else Pipe.VECTOR, drained, (target,), ("c",))
        else:
            drain = Transfer(Pipe.FIXPIPE, (self._ring(m * n * SCORE_BYTES),), (target,), ("c",), work=drained)
        clear = Compute(Pipe.CUBE, ((Unit.CUBE_ISSUE, 1.0),), fills=("c",))
        return (clear, *loop(trips, trip), drain, Compute(self.flag_pipe, FLAG, updates=(target,)))

    def _softmax(self, rows: int, keys: int) -> Body:
        nbytes = rows * keys * SCORE_BYTES
        softmax = VectorWork(self.chip.core.vector_bytes_per_cycle)
        # Scale, maximum, subtract, sum and narrow. Its buffers avoid bank conflicts, so all run at the unary rate.
        softmax.add(Unit.UNARY_REPEAT, 5 + (self.mask is not None), nbytes)
        softmax.add(Unit.EXP_REPEAT, 1, nbytes)
        softmax.add(Unit.REDUCE_REPEAT, 2, rows * softmax.repeat_bytes)
        extra: tuple[Part, ...] = ()
        if self.mask is not None:
            seen = min(rows, self.mask.shape[-2]) if len(self.mask.shape) > 1 else 1
            mask_bytes = self.mask.dtype.nbytes(seen * keys)
            extra = (Part(self.operands[self.mask], mask_bytes, self.mask.dtype.nbytes(keys)),)
            self.operands.touch(self.mask, Access(min(self.mask.nbytes, mask_bytes)))
        claim = Compute(Pipe.MTE3, ((Unit.VECTOR_ISSUE, 1.0),), fills=("weights",))
        body = self._on_vector("scores", rows * keys, softmax, extra, rows * keys * self.width)
        return (claim, *body, Compute(Pipe.SCALAR, FLAG, updates=("weights",)))

    def _on_vector(self, source: str, elements: int, steps: VectorWork, extra: tuple[Part, ...], out: int = 0) -> Body:
        chunks = ceil_div(elements * SCORE_BYTES, self.lanes * (self.chip.core.ub_bytes // 6))
        share = 1 / (chunks * self.lanes)
        parts = extra if self.chip.features.l0c_to_ub else (self._ring(elements * SCORE_BYTES), *extra)
        parts = tuple(self._scaled(part, share) for part in parts)
        body: Body = (Transfer(self.load_pipe, parts, fills=("in",), uses=(source,)),) if parts else ()
        body += (Compute(Pipe.VECTOR, steps.vector(share), fills=("out",), uses=("in",) if parts else (source,)),)
        if out:
            body += (Transfer(Pipe.MTE3, (self._scaled(self._ring(out), share),), uses=("out",), updates=("weights",)),)
        return loop(chunks, body)

    @staticmethod
    def _scaled(part: Part, share: float) -> Part:
        nbytes = math.ceil(part.nbytes * share)
        return Part(part.operand, nbytes, min(nbytes, part.burst_bytes))

    def _ring(self, nbytes: int) -> Part:
        return Part(self.operands.workspace, nbytes, nbytes)

    def _run_bytes(self, head: int, heads: int, nbytes: int) -> int:
        """In BSND, and in the pages of a paged cache, a head's rows lie between those of the other heads."""
        interleaved = self.node.attributes["layout"] == "BSND" or self.node.attributes["paged"]
        return head * self.width if interleaved and heads > 1 else nbytes

    def _rows_of(self, position: int, rows: int) -> Part:
        x = self.node.input(position)
        nbytes = math.ceil(x.nbytes / x.elements * rows * x.shape[3])
        run = self._run_bytes(x.shape[3], self.key_heads if position else self.heads, nbytes)
        return Part(self.operands[x], nbytes, min(nbytes, run), run % BLOCK_BYTES == 0)
