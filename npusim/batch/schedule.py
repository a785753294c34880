"""Handing points to an executor, keeping those that finish, and surviving those that fail or crash."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import OUT_OF_MEMORY, Error, OptionError
from npusim import __version__
from npusim.batch.executors import Place, cluster, core_count, local
from npusim.batch.journal import Journal, digest_of, source_digest
from npusim.batch.progress import progress
from npusim.results.encoding import plain

Function = Callable[[Any, Any], Any]
_WATCH_EVERY_S = 2
_CRASHED = "Its worker process died, perhaps for lack of memory. Try fewer --workers."


class Pool(NamedTuple):
    """The command line's --workers, --scheduler and --fresh."""

    workers: int | None = None
    scheduler: str | None = None
    fresh: bool = False


class Outcome(NamedTuple):
    value: Any = None
    error: str | None = None
    resumed: bool = False


class Crew(ExitStack):
    """Workers that start when they are first needed. Kept over several calls, they keep what they have computed."""

    def __init__(self, pool: Pool, shared: Any, most_points: int) -> None:
        super().__init__()
        if pool.workers is not None and (not isinstance(pool.workers, int) or pool.workers < 0):
            raise OptionError(f"workers must be a number from 0, or None for one a core, not {pool.workers!r}.")
        self.pool, self.shared = pool, shared
        self._workers = min(core_count() if pool.workers is None else pool.workers, most_points)
        self._place: Place | None = None

    def place(self) -> Place:
        if not self._place:
            address = self.pool.scheduler
            self._place = self.enter_context(
                cluster(address, self.shared) if address else local(self._workers, self.shared)
            )
        return self._place

    def dismiss(self) -> None:
        self._place = None
        self.close()


def run_all(function: Function, points: Sequence[Any], pool: Pool, **settings: Any) -> list[Outcome]:
    """The outcomes of `run_each`, in the order of the points."""
    with closing(run_each(function, points, pool, **settings)) as outcomes:
        return [outcome for _, outcome in sorted(outcomes)]


def run_each(
    function: Function,
    points: Sequence[Any],
    pool: Pool,
    *,
    shared: Any = None,
    crew: Crew | None = None,
    journal: Path | None = None,
    context: Any = None,
    collect: Callable[[int, Any], Any] = lambda _, value: value,
    still_valid: Callable[[int, Any], bool] = lambda _position, _value: True,
    description: str = "",
) -> Generator[tuple[int, Outcome], None, None]:
    """Call the module-level `function(point, shared)` for each point; yield positions and outcomes as they come.

    Points are plain data. `collect(position, value)` runs here, and what it returns is the outcome's value, as JSON
    gives it back. That is kept in `journal` under the point and `context`, plain data that must cover whatever in
    `shared` changes a result. Points that failed, or are not `still_valid`, run again in the next command.
    A `crew` of the same pool brings its own `shared`, and stays afterwards.
    """
    book = Journal(journal) if journal else None
    keys = [digest_of(source_digest(), function.__qualname__, context, point) for point in points] if book else []
    kept = book.read() if book and not pool.fresh else {}
    resumed = {
        position: Outcome(kept[key], resumed=True)
        for position, key in enumerate(keys)
        if key in kept and still_valid(position, kept[key])
    }
    yield from resumed.items()
    waiting = deque((position, point) for position, point in enumerate(points) if position not in resumed)
    with (
        progress(description, len(resumed), len(points)) as advance,
        nullcontext(crew) if crew else Crew(pool, shared, len(waiting)) as workers,
        closing(_computed(function, waiting, workers)) as outcomes,
    ):
        for position, outcome in outcomes:
            if outcome.error is None:
                outcome = Outcome(plain(collect(position, outcome.value)))
                if book:
                    book.append(keys[position], outcome.value)
            advance()
            yield position, outcome


def _computed(
    function: Function, waiting: deque[tuple[int, Any]], crew: Crew
) -> Generator[tuple[int, Outcome], None, None]:
    """A dying process takes its whole pool along. The points it may have held run again alone, to find the cause."""
    if crew.pool.scheduler and waiting:
        yield from _drain(function, waiting, crew.place(), deque())
        return
    while waiting:
        suspects: deque[tuple[int, Any]] = deque()
        yield from _drain(function, waiting, crew.place(), suspects)
        while suspects:
            crew.dismiss()
            culprits: deque[tuple[int, Any]] = deque()
            with local(1, crew.shared) as place:
                yield from _drain(function, suspects, place._replace(window=1), culprits)
            yield from ((position, Outcome(error=_CRASHED)) for position, _ in culprits)


def _drain(
    function: Function, waiting: deque[tuple[int, Any]], place: Place, lost: deque[tuple[int, Any]]
) -> Iterator[tuple[int, Outcome]]:
    """Runs until nothing waits or the executor breaks. Points that were in it then go to `lost`."""
    running: dict[Future[Outcome], tuple[int, Any]] = {}
    while running or (waiting and not lost):
        while waiting and not lost and len(running) < place.window:
            entry = waiting.popleft()
            try:
                running[place.executor.submit(_attempt, function, entry[1], place.shared, __version__)] = entry
            except BrokenExecutor:
                lost.append(entry)
        if not (done := wait(running, _WATCH_EVERY_S, FIRST_COMPLETED).done):
            place.watch()
        for future in done:
            entry = running.pop(future)
            try:
                outcome = future.result()
            except BrokenExecutor:
                lost.append(entry)
                continue
            except CancelledError:
                raise Error(
                    "The cluster went away. Finished points are kept: run the command again to resume."
                ) from None
            except Exception as error:  # the cluster could not deliver the point, or lost worker after worker to it
                outcome = Outcome(error=f"{type(error).__name__}: {error}")
            yield entry[0], outcome


def _attempt(function: Function, point: Any, shared: Any, version: str) -> Outcome:
    if version != __version__:
        return Outcome(error=f"The worker has npusim {__version__}. Install {version} on it.")
    try:
        return Outcome(function(point, shared))
    except Error as error:
        return Outcome(error=str(error))
    except MemoryError:
        return Outcome(error=OUT_OF_MEMORY)
    except Exception as error:
        return Outcome(error=f"{type(error).__name__}: {error}")
