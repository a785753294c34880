"""How many rows each expert of a grouped matmul gets, which a timing run cannot read from the data."""

import math
from collections import Counter
from functools import lru_cache

import numpy as np

from compiler.ir import Node, ceil_div, round_up
from compiler.ir.layout import FRACTAL

MOST_SIZES = 6
"""With more sizes of group than this, those that pad to the same number of fractals, or nearly, count as one."""


def group_loads(node: Node) -> tuple[tuple[int, int], ...]:
    """(experts, rows of each), largest first. Experts that get no rows are left out."""
    attributes, rows, local = node.attributes, int(node.outputs[0].shape[0]), node.input(1).shape[0]
    tokens, experts = int(attributes["tokens"]) or rows, attributes["experts"] or local
    loads = attributes["loads"] or expected_loads(tokens, attributes["active"], experts, local, attributes["skew"])
    counts = Counter(min(load, rows) for load in loads if load > 0) or Counter([1])
    alike: dict[int, list[int]] = {}
    for load in counts.elements():
        size = load if len(counts) <= MOST_SIZES else round(4 * math.log2(round_up(load, FRACTAL)))
        alike.setdefault(size, []).append(load)
    return tuple((len(each), ceil_div(sum(each), len(each))) for _, each in sorted(alike.items(), reverse=True))


@lru_cache(maxsize=1024)
def expected_loads(tokens: int, active: int, experts: int, local: int, skew: float = 0.0) -> tuple[int, ...]:
    """A typical draw for the busiest chip's `local` experts: the evenly spaced quantiles of their binomial loads.

    Experts are dealt to chips in order of popularity, so this one holds the most popular and every so many after it.
    """
    shares = _choice_shares(experts, min(active, experts), skew)[np.arange(local) * experts // local]
    values, weights = [], []
    for share, count in zip(*np.unique(shares, return_counts=True)):
        loads, odds = _binomial(tokens, float(share))
        values.append(loads)
        weights.append(odds * count)
    order = np.argsort(np.concatenate(values), stable=True)
    cumulative = np.cumsum(np.concatenate(weights)[order])
    return tuple(np.concatenate(values)[order][np.searchsorted(cumulative, np.arange(local) + 0.5)].tolist()[::-1])


def _choice_shares(experts: int, active: int, skew: float) -> np.ndarray:
    """The chance that a token chooses each expert. None can be chosen twice, so what is over 1 goes to the rest."""
    shares = np.maximum(np.arange(1.0, experts + 1) ** -skew, 1e-30)
    for certain in range(active):
        shares[certain:] *= (active - certain) / shares[certain:].sum()
        if shares[certain] <= 1:
            break
        shares[certain] = 1
    return shares


def _binomial(trials: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The counts within six deviations of the mean, and their odds."""
    if share >= 1 - 1e-12:
        return np.array([trials]), np.ones(1)
    mean, reach = trials * share, 6 * math.sqrt(trials * share * (1 - share)) + 6
    counts = np.arange(max(0, int(mean - reach)), min(trials, int(mean + reach)) + 1)
    steps = np.log((trials - counts[:-1]) / (counts[:-1] + 1) * share / (1 - share))
    logarithms = np.concatenate([[0], np.cumsum(steps)])
    odds = np.exp(logarithms - logarithms.max())
    return counts, odds / odds.sum()
