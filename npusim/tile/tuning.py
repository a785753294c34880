"""`tune`: timing a kernel with each of several tile shapes, and ranking them."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from compiler.errors import LimitError, OptionError, suggestion
from compiler.ir import Shape
from compiler.tile.errors import KernelError
from compiler.tile.language.tracer import Site
from npusim.runs.result import Result
from npusim.tile.arguments import Call
from npusim.tile.kernel import Kernel

if TYPE_CHECKING:
    import pandas

MAX_TRIALS = 4096
MOST_ROUNDS = 4


@dataclass(frozen=True, slots=True)
class Trial:
    settings: dict[str, Any]
    kernel: Kernel
    """With the tile shapes of this trial. Values from `space` are still passed by the caller."""
    result: Result | None
    error: str = ""
    """Why it could not run, such as a tile that does not fit."""

    @property
    def latency_us(self) -> float:
        return self.result.latency_us if self.result else math.inf

    @property
    def tasks(self) -> int | None:
        return self.result.source["tasks"] if self.result else None


@dataclass(frozen=True, slots=True)
class Tuning:
    trials: list[Trial]
    """The fastest first; those that could not run come last."""

    @property
    def best(self) -> Trial:
        return self.trials[0]

    @property
    def table(self) -> pandas.DataFrame:
        import pandas

        return pandas.DataFrame(
            {**x.settings, "latency_us": x.latency_us if x.result else None, "tasks": x.tasks, "error": x.error}
            for x in self.trials
        )

    def __str__(self) -> str:
        labels = [", ".join(f"{name}={value}" for name, value in x.settings.items()) for x in self.trials]
        width = max(map(len, labels))
        outcomes = [
            f"{x.latency_us:12,.1f} us {x.tasks:11,} tasks" if x.result else f"   {x.error}" for x in self.trials
        ]
        return "\n".join(f"{label:<{width}}{outcome}" for label, outcome in zip(labels, outcomes))


def tune(kernel: Kernel, /, *arguments: Any, space: Mapping[str, Iterable[Any]] | None = None, **named: Any) -> Tuning:
    """Times the kernel for these arguments, without values, and ranks what it tried.

    `space` maps compile-time parameters to their candidates, and every combination is timed. Without it, the shapes in
    the kernel's own `set_vec_tile_shapes` and `set_cube_tile_shapes` calls are searched, one size at a time.
    """
    if not isinstance(kernel, Kernel):
        raise OptionError(f"tune takes a kernel made with frontend.jit, not {kernel!r:.60}.")
    failures: list[KernelError | LimitError] = []

    def attempt(variant: Kernel, settings: dict[str, Any], values: Mapping[str, Any]) -> Trial:
        try:
            return Trial(settings, variant, variant.time(*arguments, **{**named, **values}))
        except (KernelError, LimitError) as error:
            failures.append(error)
            return Trial(settings, variant, None, str(error.args[0]))

    if space is None:
        trials = _search(kernel, Call(kernel._function, arguments, named), attempt)
    else:
        trials = [attempt(kernel, point, point) for point in _points(kernel, space)]
    if len(failures) == len(trials):
        raise failures[0]
    return Tuning(sorted(trials, key=lambda trial: trial.latency_us))


def _points(kernel: Kernel, space: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    names = inspect.signature(kernel._function).parameters
    if not isinstance(space, Mapping) or not all(isinstance(values, Iterable) for values in space.values()):
        raise OptionError("space must map parameters to lists of candidates, as in space={'rows': [8, 16, 32]}.")
    for name in space.keys() - names.keys():
        raise OptionError(f"The kernel has no parameter '{name}' to tune.{suggestion(str(name), names)}")
    choices = [list(itertools.islice(values, MAX_TRIALS + 1)) for values in space.values()]
    if not 0 < math.prod(map(len, choices)) <= MAX_TRIALS:
        raise LimitError(f"A tuning space needs from 1 to {MAX_TRIALS:,} combinations. Change its lists.")
    return [dict(zip(space, point)) for point in itertools.product(*choices)]


def _search(kernel: Kernel, call: Call, attempt: Callable[..., Trial]) -> list[Trial]:
    """Moves to the best neighbour of each call site in turn, until a round gains nothing."""
    best = dict(kernel._tiles)
    kernel._trace(call, best)
    if not best:
        raise OptionError("The kernel sets no tile shapes. Give tune a `space` of its compile-time parameters.")
    lines = [site.place.line for site in best]
    labels = [
        f"line {line}" + f" ({lines[:at].count(line) + 1})" * (lines.count(line) > 1) for at, line in enumerate(lines)
    ]
    longest = max(size for x in call.arguments for size in x.shape)
    tried: dict[tuple[Shape, ...], Trial] = {}

    def score(tiles: dict[Site, Shape]) -> tuple[float, int]:
        """Among equals, and among those that do not fit, the smallest tiles win."""
        if (key := tuple(tiles.values())) not in tried and len(tried) < MAX_TRIALS:
            variant = kernel.with_options()
            variant._tiles = tiles
            settings = {label: _as_written(site, tile) for label, (site, tile) in zip(labels, tiles.items())}
            tried[key] = attempt(variant, settings, {})
        return tried[key].latency_us if key in tried else math.inf, sum(map(math.prod, key))

    for _ in range(MOST_ROUNDS):
        before = best
        for site in before:
            for axis in range(3 if site.on_cube else len(site.tile)):
                moves = (_cube_moves if site.on_cube else _vector_moves)(best[site], axis, longest)
                best = min((best, *({**best, site: tile} for tile in moves)), key=score)
        if best == before:
            break
    return [tried[key] for key in sorted(tried, key=lambda key: sum(map(math.prod, key)))]


def _sizes(least: int, longest: int) -> list[int]:
    return [least << power for power in range(((longest - 1) // least).bit_length() + 1)]


def _vector_moves(tile: Shape, axis: int, longest: int) -> Iterator[Shape]:
    """Every power of two on this axis, and doubling it at the cost of another."""
    for size in _sizes(16 if axis == len(tile) - 1 else 1, min(longest, 2**16)):
        yield (*tile[:axis], size, *tile[axis + 1 :])
    for other in range(len(tile)):
        if other != axis and tile[other] % 2 == 0:
            yield tuple(size * 2 if at == axis else size // 2 if at == other else size for at, size in enumerate(tile))


def _cube_moves(tile: Shape, axis: int, longest: int) -> Iterator[Shape]:
    """Every pair of powers of two for m, k or n, and doubling its pair at the cost of another's."""
    for size in _sizes(16, min(longest, 512)):
        for times in (1, 2, 4, 8) if axis == 1 else (1, 2):
            yield (*tile[: 2 * axis], size, size * times, *tile[2 * axis + 2 :])
    for size in range(48, min(longest, 256), 16) if axis != 1 else ():  # these can share the work out more evenly
        yield (*tile[: 2 * axis], size, size, *tile[2 * axis + 2 :])
    for other in range(3):
        if other != axis and tile[2 * other] % 32 == 0:
            yield tuple(
                size * 2 if at // 2 == axis else size // 2 if at // 2 == other else size for at, size in enumerate(tile)
            )


def _as_written(site: Site, tile: Shape) -> Any:
    """The arguments of the call that sets this tile shape."""
    return tuple(list(tile[at : at + 2]) for at in (0, 2, 4)) if site.on_cube else tile
