"""The batch limits with which one set of servers holds, if any do."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from npusim.serving.engine import Engine

BUDGETS = (128, 256, 512, 1024, 2048, 4096, 8192, 16_384, 32_768)
_USUAL_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
_UNCAPTURED_SIZES = (384, 512, 768, 1024, 1536, 2048)
_NEAR = 1.35
_FAR, _LITTLE = 1.15, 0.95
"""Once budgets miss by the first factor, and doubling or halving gains less than the second, those beyond miss too."""


class Trial(NamedTuple):
    """One benchmark, and what it says about other limits."""

    report: dict[str, Any]
    misses: list[str]
    strain: float
    """Its worst figure, as a multiple of the limit."""
    least_sequences: float
    """With fewer at once, a rank that just meets the TPOT would end too few requests."""
    most_sequences: int
    most_tokens: int
    """These two are the most that a rank had."""
    may_gain_by_fewer: bool
    """Fewer sequences move time from later tokens to the first. That helps only if their sum is within the limits."""
    lacks_graphs: bool
    """A larger limit on sequences would have captured steps that ran eagerly, and enough of them to matter."""


class Choices(NamedTuple):
    sizes: Sequence[int]
    budgets: Sequence[int]
    first_size: int
    first_budget: int
    graph_tokens: int
    """Steps up to this size can be graphs."""
    width: int
    """The tokens of the budget that a sequence needs."""


Simulate = Callable[[int, int], Trial | None]
"""From the limits on sequences and on tokens. None if a server cannot start with them."""


def batch_sizes(engine: Engine) -> list[int]:
    """Those that it captures, so that a full batch has a graph, and a few beyond."""
    sizes = engine.graphs.sizes or _USUAL_SIZES
    return [*sizes, *(size for size in _UNCAPTURED_SIZES if size > sizes[-1])]


def best_trial(simulate: Simulate, choices: Choices) -> Trial | None:
    """The first that holds, or else the nearest. Budgets that fit a graph behave unlike others, so both are tried."""
    best = first = _at_budget(simulate, choices, choices.first_budget)
    lower = [budget for budget in reversed(choices.budgets) if budget < choices.first_budget]
    runs = (
        ([budget for budget in choices.budgets if budget > choices.first_budget], first),
        ([budget for budget in lower if budget > choices.graph_tokens], first),
        ([budget for budget in lower if budget <= choices.graph_tokens], None),
    )
    for budgets, previous in runs:
        last_budget = choices.first_budget
        for budget in budgets:
            if best and not best.misses:
                return best
            known = previous or first
            if known and known.most_tokens + choices.width < min(budget, last_budget):
                continue  # no step is that large, so nothing would change
            trial, last_budget = _at_budget(simulate, choices, budget), budget
            best = _better(best, trial)
            if trial and previous and trial.strain > max(_LITTLE * previous.strain, _FAR):
                break
            previous = trial
    return best


def _at_budget(simulate: Simulate, choices: Choices, budget: int) -> Trial | None:
    """A near miss also gets the limits that just hold its batches, since those capture fewer graphs and pad less."""
    sizes = [size for size in choices.sizes if size * choices.width <= budget] or choices.sizes[:1]
    trials = _halved(simulate, choices, sizes, budget)
    if not (best := reduce(_better, trials.values(), None)):
        return None
    snug = bisect_left(sizes, max(trial.most_sequences for trial in trials.values()))
    for size in reversed(sizes[max(0, snug - 1) : snug + 1]):
        if best and best.misses and best.strain < _NEAR and size not in trials:
            best = _better(best, simulate(size, budget))
    return best


def _halved(simulate: Simulate, choices: Choices, sizes: Sequence[int], budget: int) -> dict[int, Trial]:
    """More sequences shorten the queue and lengthen each token, so their number is found by halving."""
    wanted = budget if budget <= choices.graph_tokens else choices.first_size
    low, high, trials = 0, len(sizes), {}
    at = max(0, bisect_right(sizes, wanted) - 1)
    while low <= at < high and (trial := simulate(sizes[at], budget)):
        trials[sizes[at]] = trial
        is_capped = trial.most_sequences >= sizes[at]
        if not trial.misses:
            break
        if "tpot" not in trial.misses and is_capped:
            low = at + 1
            at = min(high - 1, bisect_left(sizes, 2 * sizes[at])) if high == len(sizes) else (low + high) // 2
        elif trial.lacks_graphs and choices.graph_tokens and not is_capped and high == len(sizes) and at < high - 1:
            at = max(at + 1, bisect_right(sizes, choices.graph_tokens // choices.width) - 1)
        elif trial.may_gain_by_fewer:
            high = min(at, bisect_left(sizes, trial.most_sequences))
            low = max(low, min(high, bisect_right(sizes, trial.least_sequences)) - 1)
            at = (low + high) // 2
        else:
            break
    return trials


def _better(one: Trial | None, other: Trial | None) -> Trial | None:
    return min(filter(None, (one, other)), key=lambda trial: (bool(trial.misses), trial.strain), default=None)
