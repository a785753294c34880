"""Where steps are simulated, and interpolation between those points. No point depends on what was asked before."""

from collections.abc import Callable
from functools import lru_cache


@lru_cache(4096)
def spaced(size: int, first: int = 1, factor: int = 2, cells: int = 1, least_width: int = 1) -> tuple[int, int]:
    """The points around a size, among 0, `first` and each `factor` times the last, with `cells` between two."""
    low, high = 0, first
    while high < size:
        low, high = high, high * factor
    width = min(high - low, max(least_width, (high - low) // cells))
    low += max(0, size - 1 - low) // width * width
    return low, low + width


def tiled(size: int, cells: int = 1, tile: int = 128) -> tuple[int, int]:
    """Both ends of a run of whole tiles, since a kernel's time jumps where it takes one more."""
    low, high = spaced(size, 16, 2, cells, tile)
    return low + 1, high


def between(size: float, ends: tuple[int, int], value: Callable[[int], float]) -> float:
    """Linear. An end that has no weight is not evaluated."""
    low, high = ends
    if size in ends:
        return value(int(size))
    share = (size - low) / (high - low)
    return value(low) * (1 - share) + value(high) * share
