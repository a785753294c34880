"""Limits on how much worse a figure may get."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from compiler.errors import OptionError, suggestion
from npusim.options.settings import plain_key
from npusim.results.summary import FIGURES as OF_RUNS
from npusim.serving.summary import FIGURES as OF_SERVING
from npusim.training.summary import FIGURES as OF_TRAINING

LATENCY = "latency_us"
NUMBERS = tuple(name for name, kind in (OF_RUNS | OF_SERVING | OF_TRAINING).items() if kind in (bool, int, float))
"""The figures that can be limited."""
NOISE = 1e-6
"""Times are sums of floats, so equal work later in a run may differ by less than this."""
_MORE_IS_BETTER = re.compile(
    r"_per_s($|_per)|mfu|put\b|put_per|utilisation|(busy|hit|validated)_share|fits|completed|cache_tokens"
)

Gates = dict[str, float]
"""Percentages by figure."""


def gates_of(texts: Iterable[str]) -> Gates:
    """From [KEY=]PERCENT. A later one wins."""
    gates = {}
    for text in texts:
        key, _, number = text.rpartition("=")
        try:
            percent = float(number.strip().removesuffix("%"))
        except ValueError:
            percent = math.nan
        if not math.isfinite(percent) or percent <= -100:
            raise OptionError(f"'{number:.40}' is no percentage. Write a number, such as 5, 2.5% or dram_bytes=0.")
        if (key := plain_key(key) or LATENCY) not in NUMBERS:
            raise OptionError(f"There is no figure '{key:.40}' to limit.{suggestion(key, NUMBERS)}")
        gates[key] = percent
    return gates


def breaches(before: Mapping[str, Any], after: Mapping[str, Any], gates: Gates) -> Iterator[str]:
    """Each as a clause about the figure. Where more is better, it is a fall that counts."""
    for key, percent in gates.items():
        if (old := before.get(key)) is None:
            continue
        if (new := after.get(key)) is None:
            yield f"{key} is gone"
            continue
        falls = _MORE_IS_BETTER.search(key)
        if (old - new if falls else new - old) > abs(old) * percent / 100 + NOISE:
            change = f"by {100 * (new / old - 1):+.2f}%" if old else f"from 0 to {new:,g}"
            what = f"{'latency' if key == LATENCY else key} changed"
            yield f"{what} {change}, which is {'past' if falls else 'above'} the limit of {percent:g}%"
