"""Progress on stderr: a bar on a terminal, a line at each tenth elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count


@contextmanager
def progress(description: str, done: int, total: int) -> Iterator[Callable[[], None]]:
    """Yields the function to call as each point ends. An empty description shows nothing."""
    if description and done:
        print(f"{description}: {done} of {total} kept from an earlier command", file=sys.stderr)
    if not description or done == total:
        yield lambda: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
        )
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=total, completed=done)
            yield lambda: bar.advance(task)
    else:
        counter = count(done + 1)

        def advance() -> None:
            if 10 * (now := next(counter)) // total > 10 * (now - 1) // total:
                print(f"{description}: {now} of {total}", file=sys.stderr, flush=True)

        yield advance
