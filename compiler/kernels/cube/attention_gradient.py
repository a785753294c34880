"""The gradient of flash attention. For each block of scores the Cube does five products, with the Vector unit between.

The first two give the scores again, and their weights' gradient. From what the Vector unit makes of those, three more
give terms of the gradients of queries, keys and values, which FixPipe adds up in fp32 in memory. Unlike in the
forward kernel, a block's stages wait for each other.
"""

from compiler.ir import ceil_div
from compiler.ir.layout import FRACTAL
from compiler.ir.program import Body, Compute, Pipe, Transfer, Unit
from compiler.kernels.cube.attention import AttentionEmitter
from compiler.kernels.cube.attention_blocks import Band, bands_of
from compiler.kernels.cube.epilogue import FLAG
from compiler.kernels.cube.handover import SCORE_BYTES
from compiler.kernels.emit import even_size, loop, pieces
from compiler.ops.attention import CHOSEN, MASK
from compiler.ops.flash_attention import RESULT, RESULT_GRADIENT, STATISTICS


class AttentionGradientEmitter(AttentionEmitter):
    def _queries(self, band: Band) -> Body:
        rows = band.rows
        parts = tuple(self._rows_of(x, rows) for x in self._given(0, RESULT_GRADIENT, RESULT, STATISTICS))
        parts += tuple(self._run(x, x.shape[-1]) for x in self._given(CHOSEN))
        body: Body = (Transfer(Pipe.MTE2, parts, fills=("q",)),)
        for count, keys in pieces(band.keys, even_size(band.keys, self.block, FRACTAL)):
            body += loop(count, self._scores(rows, keys) + self._softmax(rows, keys) + self._terms(rows, keys))
        body += self._mask(rows) if band.diagonal and not self.chip.features.register_vector else ()
        return body + self._narrowed()

    def _terms(self, rows: int, keys: int) -> Body:
        stages = self.stages
        parts = (self._rows_of(self.k, keys), stages.ring(3 * rows * keys * self.width))
        body: Body = (Transfer(Pipe.MTE2, parts, fills=("l1",), uses=("weights",)),)
        sizes = ((rows, self.depth, keys), (keys, self.depth, rows), (keys, self.v.shape[3], rows))
        for number, (m, n, k) in enumerate(sizes):
            body += stages.product(m, n, k, ("l1",) if number == len(sizes) - 1 else (), "sums")
            body += (Compute(stages.flag_pipe, FLAG, uses=("sums",)),)
        return body

    def _scores(self, rows: int, keys: int) -> Body:
        """Both first products, side by side in one ring."""
        load = Transfer(Pipe.MTE2, (self._rows_of(self.k, keys), self._rows_of(self.v, keys)), fills=("l1",))
        depth = ceil_div(self.depth + self.v.shape[3], 2)
        return (load, *self.stages.product(rows, 2 * keys, depth, ("l1", "q"), "scores"))

    def _softmax(self, rows: int, keys: int) -> Body:
        nbytes, capped = rows * keys * SCORE_BYTES, bool(self.node.attributes["soft_cap"])
        steps, masked = self.stages.vector_work(), self.node.optional_input(MASK) is not None
        # The weights take a scale, a mask, a subtraction and a division; their gradient a subtraction and a product.
        # Both are narrowed.
        steps.add(Unit.UNARY_REPEAT, 5 + 2 * masked + 6 * capped, nbytes)
        steps.add(Unit.BINARY_REPEAT, 3, nbytes)
        steps.add(Unit.EXP_REPEAT, 1 + 2 * capped, nbytes)
        steps.add(Unit.DIV_REPEAT, 1, nbytes)
        given = self._mask_parts(rows, keys)
        return self.stages.on_vector("scores", 2 * rows * keys, steps, given, 2 * rows * keys * self.width)

    def _narrowed(self) -> Body:
        """A block's share of clearing the fp32 sums before, and of narrowing them after."""
        blocks = sum(band.blocks for band in bands_of(self.node, self.rows, self.block, self.cores))
        shares = [(y, ceil_div(y.elements, blocks)) for y in self.operands.subgraph.outputs]
        stages, nbytes = self.stages, SCORE_BYTES * sum(elements for _, elements in shares)
        narrowing = stages.vector_work()
        narrowing.add(Unit.UNARY_REPEAT, 3, nbytes / stages.lanes)
        return (
            Transfer(stages.load_pipe, (stages.ring(ceil_div(nbytes, stages.lanes)),), fills=("in",)),
            Compute(Pipe.VECTOR, narrowing.vector(1), fills=("out",), uses=("in",)),
            stages.store(stages.ring(nbytes), *(self._run(y, elements) for y, elements in shares)),
        )
