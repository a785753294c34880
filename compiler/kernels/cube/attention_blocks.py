"""Cutting attention into the blocks that cores take: some rows of queries, against the keys that they see.

Blocks of like size are timed as one band at their mean, so that a program stays short however ragged its batch is.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from compiler.ir import Node, ceil_div, round_up
from compiler.kernels.cube.shapes import Sight, attention_sizes, sequences_of
from compiler.kernels.emit import pieces

WIDEST_PLAIN_HEAD = 256
FEW_QUERIES = 16
"""With fewer, the queries of all the heads that share a key head go into one block."""
CAUSAL_BANDS = 8
"""The most bands for the query blocks of one sequence under a causal mask."""
MOST_IDLE_SHARE = 0.2
"""Latent blocks that would leave the cores idle for more than this are cut, so that every core gets as many keys."""
SMALL_SHARE = 1 / 4
"""In a ragged batch, blocks under this share of a core's work even out among the cores, whatever their keys."""


class Band(NamedTuple):
    blocks: int
    rows: int
    keys: int
    diagonal: bool
    """Its last keys need a causal mask."""
    partial: bool = False
    """Other blocks have the rest of its rows' keys."""


def is_latent(node: Node) -> bool:
    """One wide head of keys serves every query head, as in MLA once its projections are absorbed."""
    return attention_sizes(node)[2] == 1 and node.input(1).shape[3] > WIDEST_PLAIN_HEAD


def folded_heads(node: Node, queries: int) -> int:
    """The query heads in one block. They all share a latent cache, or a sparse choice of keys, whatever the queries."""
    _, heads, key_heads, _, _ = attention_sizes(node)
    shared = is_latent(node) or node.op == "SparseIndexer"
    return heads // key_heads if queries < FEW_QUERIES or shared or Sight.of(node).chosen else 1


def bands_of(node: Node, rows: int, block: int, cores: int) -> list[Band]:
    """Largest first. Keys are split as well where a block would outlast the rest; the parts are added up in memory."""
    sequences, heads = sequences_of(node), attention_sizes(node)[1]
    all_blocks = sum(n * ceil_div(queries, rows) for (queries, _), n in sequences.items()) * heads
    most = CAUSAL_BANDS if all_blocks < 4 * cores else 1
    sight, folds = Sight.of(node), {queries: folded_heads(node, queries) for queries in {new for new, _ in sequences}}
    bands = [
        band
        for (queries, keys), count in sequences.items()
        for band in _cut(sight, queries, keys, folds[queries], count * heads // folds[queries], rows, most)
    ]
    bands = _joined(bands, block, cores) if len(sequences) > 1 else bands
    total, split = sum(band.blocks * _effort(band, block) for band in bands), []
    for band in bands:
        share = _effort(band, block) / total if len(sequences) > 1 else 1 / sum(each.blocks for each in bands)
        parts = int(cores * share / 2 + 1e-9) * 2
        if is_latent(node) and len(bands) == 1 and band.blocks < (1 - MOST_IDLE_SHARE) * round_up(band.blocks, cores):
            parts = cores // math.gcd(cores, band.blocks)
        parts = max(1, min(parts, band.keys // block))
        split.append(band._replace(blocks=band.blocks * parts, keys=ceil_div(band.keys, parts), partial=parts > 1))
    return sorted(split, key=lambda band: -_effort(band, block))


def _effort(band: Band, block: int) -> int:
    """Roughly: even one row must load every key, and every block has a start."""
    return (band.rows + 2 * FEW_QUERIES) * (band.keys + block // 4)


def _cut(sight: Sight, queries: int, keys: int, folded: int, copies: int, rows: int, most: int) -> Iterator[Band]:
    """`copies` of one sequence's queries for `folded` heads, in blocks of `rows`, in at `most` so many bands."""
    if sight.chosen:  # each token has keys of its own
        for count, size in pieces(folded, rows):
            yield Band(copies * queries * count, size, ceil_div(sight.pairs(queries, keys), queries), False)
        return
    diagonal, start = sight.causal and queries >= FEW_QUERIES and folded == 1, 0
    for count, size in pieces(queries * folded, rows):
        for times, blocks in pieces(count, ceil_div(count, most if sight.causal else 1)):
            for _ in range(times):
                starts = range(start, start + blocks * size, size)
                seen = sum(sight.span(queries, keys, at // folded, ceil_div(at + size, folded)) for at in starts)
                yield Band(copies * blocks, size, max(1, ceil_div(seen, blocks)), diagonal)
                start += blocks * size


def _joined(bands: list[Band], block: int, cores: int) -> list[Band]:
    """Blocks are alike if their rows, and the keys of large ones, lie within a factor of two."""
    small = SMALL_SHARE * sum(band.blocks * _effort(band, block) for band in bands) / cores
    alike: defaultdict[tuple[int, int, bool], list[Band]] = defaultdict(list)
    for band in bands:
        length = band.keys.bit_length() if _effort(band, block) > small else 0
        alike[band.rows.bit_length(), length, band.diagonal].append(band)
    joined = []
    for (_, _, diagonal), members in alike.items():
        blocks = sum(band.blocks for band in members)
        rows = ceil_div(sum(band.blocks * band.rows for band in members), blocks)
        loaded = ceil_div(sum(band.blocks * band.keys for band in members), blocks)
        multiplied = ceil_div(sum(band.blocks * band.rows * band.keys for band in members), blocks * rows)
        joined.append(Band(blocks, rows, max(loaded, multiplied), diagonal))
    return joined
