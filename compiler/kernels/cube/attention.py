"""Flash attention: the Cube makes scores and weighted sums, and the Vector unit the running softmax between them.

Stages are a block apart, so that the Cube works on the next scores while the Vector unit works on these.
"""

import math

from compiler.ir import Node, Tensor, ceil_div, round_up
from compiler.ir.layout import BLOCK_BYTES, FRACTAL
from compiler.ir.program import Access, Body, Buffer, Compute, Memory, Part, Phase, Pipe, Transfer, Unit, Work
from compiler.kernels.cube.attention_blocks import Band, bands_of, folded_heads, is_latent
from compiler.kernels.cube.handover import SCORE_BYTES, Handover
from compiler.kernels.cube.shapes import Sight, attention_sizes, score_depth, sequences_of
from compiler.kernels.emit import Operands, deal, even_size, in_sequence, loop, pieces, too_small, work
from compiler.kernels.streaming import Setup
from compiler.ops.attention import CHOSEN, KEY_ROPE, KEY_SCALE, MASK, QUERY_ROPE, SINKS, VALUE_SCALE
from compiler.target import Chip

QUERY_ROWS = 128
KEY_ROWS = 512
COPY_COLUMNS = 128
L1_HEAD_SLICE = 192
"""Wider heads, such as MLA's latent ones, pass through L1 in slices."""


class AttentionEmitter:
    def __init__(self, node: Node, operands: Operands, chip: Chip, cores: int) -> None:
        self.node, self.operands, self.chip = node, operands, chip
        self.cores = min(cores, chip.vector_cores)
        self.q, self.k, self.v = node.input(0), node.input(1), node.input(2)
        self.stages, self.sight = Handover(operands, chip, self.q.dtype), Sight.of(node)
        self.width, self.depth = self.stages.width, score_depth(node)
        self.sequences = sequences_of(node)
        self.rows, self.block = self._tile_sizes()

    def __str__(self) -> str:
        return f"{self.rows} queries x {self.block} keys"

    def _l1_buffers(self, rows: int, block: int) -> tuple[Buffer, ...]:
        padded, head = round_up(rows, FRACTAL), round_up(min(max(self.depth, self.v.shape[-1]), L1_HEAD_SLICE), FRACTAL)
        return (
            Buffer("q", Memory.L1, padded * head * self.width, 1),
            Buffer("l1", Memory.L1, block * min(head, QUERY_ROWS) * self.width),
            Buffer("p", Memory.L1, block * padded * self.width, 1),
        )

    def _tile_sizes(self) -> tuple[int, int]:
        """Without a cache, each block of queries reads the keys from DRAM, so blocks are as tall as they are wide."""
        rows = min(
            QUERY_ROWS if self.chip.has_cache else KEY_ROWS,
            max(queries * folded_heads(self.node, queries) for queries in {new for new, _ in self.sequences}),
        )
        block = min(KEY_ROWS, round_up(max(keys for _, keys in self.sequences), FRACTAL))

        def needs() -> dict[str, int]:
            padded = round_up(rows, FRACTAL)
            return {
                "l1_bytes": sum(buffer.slot_bytes * buffer.slots for buffer in self._l1_buffers(rows, block)),
                "l0c_bytes": padded * FRACTAL * SCORE_BYTES,
                "l0a_bytes": 2 * padded * BLOCK_BYTES,
                "l0b_bytes": 2 * FRACTAL * BLOCK_BYTES,
                "ub_bytes": 8 * SCORE_BYTES * max(block, self.depth, self.v.shape[-1]),
            }

        while short := [(key, size) for key, size in needs().items() if size > getattr(self.chip.core, key)]:
            if rows <= FRACTAL and block <= FRACTAL:
                raise too_small(self.chip, *short[0])
            rows, block = (
                (rows, round_up(block // 2, FRACTAL)) if block >= max(rows, 32) else (ceil_div(rows, 2), block)
            )
        return rows, block

    def emit(self) -> Phase:
        bodies = [(band.blocks, self._queries(band)) for band in bands_of(self.node, self.rows, self.block, self.cores)]
        self._record_reuse()
        buffers = self.stages.buffers(self.rows * self.block * SCORE_BYTES, self.cores)
        small = tuple(self._run(x, x.elements) for x in self._given(SINKS, KEY_SCALE, VALUE_SCALE))
        first: Body = (Transfer(self.stages.load_pipe, small, fills=("in",)),) if small else ()
        blocks = deal(bodies, self.cores, lambda share: first + in_sequence(share))
        buffers = (*self._l1_buffers(self.rows, self.block), *buffers)
        return Phase(self.stages.engine, buffers, blocks, int(Setup.STAGED))

    def _given(self, *positions: int) -> list[Tensor]:
        return [x for position in positions if (x := self.node.optional_input(position))]

    def _cached(self) -> list[Tensor]:
        return self._given(1, 2, KEY_ROPE)

    def _record_reuse(self) -> None:
        """Cores sweep one head's keys together, as often as its query blocks go round them."""
        _, heads, key_heads, _, _ = attention_sizes(self.node)
        held = seen = again = 0
        for (queries, keys), count in self.sequences.items():
            visible = min(self.sight.span(queries, keys, 0, queries), self.sight.pairs(queries, keys))
            held, seen = held + count * keys, seen + count * visible
            again += count * visible * (ceil_div(queries * heads // key_heads, self.rows * self.cores) - 1)
        longest = max(keys for _, keys in self.sequences)
        between = sum(x.nbytes for x in set(self._cached())) * longest // (held * key_heads)
        for x in set(self._cached()) - {self.q}:
            self.operands.touch(x, Access(x.nbytes * seen // held, rereads=((x.nbytes * again // held, between),)))

    def _queries(self, band: Band) -> Body:
        rows = band.rows
        parts = [self._rows_of(x, rows) for x in self._given(0, QUERY_ROPE)]
        parts += [self._run(x, x.shape[-1]) for x in self._given(CHOSEN)]
        body: Body = (Transfer(Pipe.MTE2, tuple(parts), fills=("q",)),)
        sizes = pieces(band.keys, even_size(band.keys, self.block, FRACTAL))
        runs_on = not is_latent(self.node)  # a latent block leaves no room in L1 to start on the next
        previous = sizes[-1][1] if runs_on else 0
        for count, size in sizes:
            if previous != size:
                body += self._step(rows, size, previous)
            body += loop(count - (previous != size), self._step(rows, size, size))
            previous = size
        body += self._mask(rows) if band.diagonal and not self.chip.features.register_vector else ()
        body += () if runs_on else self._step(rows, 0, previous)
        body += self._combine(rows) if band.partial else ()
        return (*body, self.stages.store(*(self._rows_of(y, rows) for y in self.operands.subgraph.outputs)))

    def _combine(self, rows: int) -> Body:
        """Cores that split a block's keys store their sums, meet, and each add up as many as they stored."""
        stages, elements = self.stages, rows * self.v.shape[3]
        adding = stages.vector_work()
        adding.add(Unit.BINARY_REPEAT, 2, elements * SCORE_BYTES)
        meeting = Compute(stages.flag_pipe, ((Unit.CROSS_CORE_FLAG, self.cores),), fills=("sums",), updates=("out",))
        return (stages.store(stages.ring(elements * SCORE_BYTES)), meeting, *stages.on_vector("sums", elements, adding))

    def _mask(self, rows: int) -> Body:
        """The scalar unit places the diagonal; the mask for a whole block of keys is widened, scaled and added."""
        masking, placing = (
            self.stages.vector_work(),
            ((Unit.MASKED_BLOCK if self.chip.library.staged_attention else Unit.SCALAR_OPERATION, 1),),
        )
        masking.add(Unit.UNARY_REPEAT, 3, rows * KEY_ROWS * SCORE_BYTES / self.stages.lanes)
        return (
            Compute(self.stages.flag_pipe, placing, uses=("scores",), updates=("weights",)),
            Compute(Pipe.VECTOR, masking.vector(1), updates=("weights",)),
        )

    def _step(self, rows: int, keys: int, previous: int) -> Body:
        """Scores and softmax for this block of keys; weighted sum and rescaling for the one before."""
        stages, size = self.stages, self.v.shape[3]
        body: Body = self._scores(rows, keys) if keys else ()
        if previous:
            parts = (self._rows_of(self.v, previous), stages.ring(rows * previous * self.width))
            body += (Transfer(Pipe.MTE2, parts, fills=("l1",), uses=("weights",), work=self._paging(previous, size)),)
            body += stages.product(rows, size, previous, ("l1",), "sums")
        if keys:
            body += self._softmax(rows, keys)
        if previous:
            rescale = stages.vector_work()
            rescale.add(Unit.UNARY_REPEAT, 2, rows * size * SCORE_BYTES)
            body += stages.on_vector("sums", rows * size, rescale)
        return body

    def _scores(self, rows: int, keys: int) -> Body:
        load = Transfer(
            Pipe.MTE2,
            tuple(self._rows_of(x, keys) for x in self._given(1, KEY_ROPE)),
            fills=("l1",),
            work=self._paging(keys, self.depth),
        )
        return (load, *self.stages.product(rows, keys, self.depth, ("l1", "q"), "scores"))

    def _paging(self, keys: int, columns: int) -> Work:
        """Each slice of each page is a copy of its own, whose address the scalar unit reads from the block table."""
        page = self.node.attributes["paged"]
        copies = (
            ceil_div(keys, page) * ceil_div(columns, COPY_COLUMNS) if page and self.chip.library.staged_attention else 0
        )
        return work({Unit.PAGE_COPY: copies})

    def _softmax(self, rows: int, keys: int) -> Body:
        nbytes, mask = rows * keys * SCORE_BYTES, self.node.optional_input(MASK)
        softmax, capped = self.stages.vector_work(), bool(self.node.attributes["soft_cap"])
        # Scale, maximum, subtract, sum and narrow. Its buffers avoid bank conflicts, so all run at the unary rate.
        softmax.add(Unit.UNARY_REPEAT, 5 + (mask is not None) + 4 * capped, nbytes)
        softmax.add(Unit.EXP_REPEAT, 1 + 2 * capped, nbytes)  # a tanh is an exponential and a quotient
        softmax.add(Unit.REDUCE_REPEAT, 2, rows * softmax.repeat_bytes)
        extra = self._mask_parts(rows, keys)
        if self.chip.features.row_passes:  # the sum's pass reads the scores back
            extra += (self.stages.ring(rows * keys * self.width),)
        return self.stages.on_vector("scores", rows * keys, softmax, extra, rows * keys * self.width)

    def _mask_parts(self, rows: int, keys: int) -> tuple[Part, ...]:
        if (mask := self.node.optional_input(MASK)) is None:
            return ()
        seen = min(rows, mask.shape[-2]) if len(mask.shape) > 1 else 1
        mask_bytes = mask.dtype.nbytes(seen * keys)
        self.operands.touch(mask, Access(min(mask.nbytes, mask_bytes)))
        return (Part(self.operands[mask], mask_bytes, mask.dtype.nbytes(keys)),)

    def _run(self, x: Tensor, elements: int) -> Part:
        return Part(self.operands[x], x.dtype.nbytes(elements), x.dtype.nbytes(elements))

    def _rows_of(self, x: Tensor, rows: int) -> Part:
        """In BSND, and in a paged cache, a head's rows lie between those of the other heads. Chosen keys lie apart."""
        attributes, nbytes = self.node.attributes, math.ceil(x.nbytes / x.elements * rows * x.shape[3])
        interleaved = attributes["layout"] == "BSND" or attributes["paged"]
        apart = self.sight.chosen or (interleaved and x.shape[attributes["layout"].index("N")] > 1)
        run = x.dtype.nbytes(x.shape[3]) if apart else nbytes
        return Part(self.operands[x], nbytes, min(nbytes, run), run % BLOCK_BYTES == 0)


class IndexerEmitter(AttentionEmitter):
    """Attention's first product. The Vector unit weighs and adds the heads' scores, and keeps the best."""

    def _cached(self) -> list[Tensor]:
        return [self.k]

    def _queries(self, band: Band) -> Body:
        weights, chosen, stages = self.node.input(2), self.node.outputs[0], self.stages
        tokens = band.rows / self.q.shape[2]
        parts = (self._rows_of(self.q, band.rows), self._run(weights, band.rows))
        body: Body = (Transfer(Pipe.MTE2, parts, fills=("q",)),)
        for count, keys in pieces(band.keys, even_size(band.keys, self.block, FRACTAL)):
            ranking = stages.vector_work()
            ranking.add(Unit.BINARY_REPEAT, 2, band.rows * keys * SCORE_BYTES)
            ranking.add(Unit.SORT_REPEAT, 5, tokens * keys * SCORE_BYTES)
            body += loop(count, self._scores(band.rows, keys) + stages.on_vector("scores", band.rows * keys, ranking))
        return (*body, stages.store(self._run(chosen, math.ceil(tokens * math.prod(chosen.shape[2:])))))
