"""How a step's tokens reach their experts, and how unevenly they load the ranks."""

import math
from statistics import NormalDist

from compiler.ir import ceil_div
from compiler.ir.ranks import Parallelism
from compiler.target.system import Exchange, System
from workloads.llm.blocks import Experts


def exchange_of(tokens: int, most_tokens: int, block: Experts, layout: Parallelism, system: System) -> Exchange:
    """For so many `tokens` on a data-parallel rank. The engine has room to dispatch `most_tokens`."""
    ranks = layout.size("ep")
    if not layout.ep or ranks == 1:
        return "all_gather"
    room = min(ceil_div(most_tokens, layout.tp), system.experts.most_tokens) * layout.tp
    return system.expert_exchange(ranks, block.count, block.active, tokens <= room)


def imbalance(spread: float, experts: int, ranks: int, choices: int) -> float:
    """The load that the busiest of the ranks which hold whole experts can expect, as a multiple of the mean.

    Experts differ in popularity by `spread`, and the fewer `choices` of an expert a step makes, the more chance adds.
    """
    deviations = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))
    return min(ranks, 1 + deviations * math.sqrt(ranks * (spread**2 / experts + 1 / choices)))
