"""Causal attention round a ring of ranks. Keys and values travel while each rank attends to those that it has.

A rank has an early and a late chunk of the sequence. Of an earlier rank's keys, all its queries see the early chunk and
none the late. A later rank's keys are all seen by its late queries, and by no others.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from compiler.frontends.builder import Handle, apply
from compiler.ops.flash_attention import RESULT_GRADIENT
from workloads.llm.context import passed_on
from workloads.llm.training.writer import TrainingWriter

_ALL = slice(None)


class _Turn(NamedTuple):
    queries: slice
    keys: slice
    causal: bool


def ring_attention(writer: TrainingWriter, q: Handle, k: Handle, v: Handle, **options: Any) -> Handle:
    """It keeps only its own keys and values. In the backward pass they travel again, and their gradients with them."""
    place, ranks, half = writer.shard.index("ring"), writer.shard.parallelism.size("ring"), q.shape[1] // 2
    turns = [_Turn(_ALL, _ALL, True)]
    turns += [_Turn(_ALL, slice(half), False)] * place + [_Turn(slice(half, None), _ALL, False)] * (ranks - 1 - place)
    sizes = [k.shape[3], v.shape[3]]

    def travelling() -> list[Handle]:
        return [apply("Concat", k, v, axis=3)]

    def taken(blocks: list[Handle], turn: _Turn) -> Sequence[Handle]:
        """The latest block's keys and values, once it is on its way to the next rank."""
        block = blocks[-1]
        if len(blocks) < ranks:
            blocks.append(passed_on(block, writer.shard, writer.recipe.duplex_ring))
        return (k, v) if turn.causal else apply("Split", block[:, turn.keys], axis=3, sizes=sizes)

    def backward(dy: Handle) -> Sequence[Handle]:
        blocks, terms, sums = travelling(), list[Handle](), list[Handle]()
        for turn in turns:
            given = [x[:, turn.queries] for x in (dy, *results)]
            operands = [q[:, turn.queries], *taken(blocks, turn), *[None] * (RESULT_GRADIENT - 3), *given]
            dq, dk, dv = apply("FlashAttentionGrad", *operands, causal=turn.causal, **options)
            of_block = _padded(apply("Concat", dk, dv, axis=3), 0, k.shape[1] - dk.shape[1])
            sums.append(passed_on(sums[-1] + of_block if sums else of_block, writer.shard, writer.recipe.duplex_ring))
            dq = _padded(dq, q.shape[1] - dq.shape[1], 0)
            terms.append(terms[-1] + dq if terms else dq)
        return terms[-1], *apply("Split", sums[-1], axis=3, sizes=sizes)

    blocks, results = travelling(), list[Handle]()
    for turn in turns:
        own = apply("FlashAttention", q[:, turn.queries], *taken(blocks, turn), causal=turn.causal, **options)
        if not results:
            results = list(own)
            continue
        merged = apply("AttentionMerge", *(x[:, turn.queries] for x in results), *own)
        if turn.queries != _ALL:
            merged = [apply("Concat", x[:, :half], late, axis=1) for x, late in zip(results, merged)]
        results = list(merged)
    return writer.builder.with_rule(results[0], [q, k, v], backward)


def _padded(x: Handle, before: int, after: int) -> Handle:
    return apply("Pad", x, pads=(0, before, 0, 0, 0, after, 0, 0)) if before or after else x
