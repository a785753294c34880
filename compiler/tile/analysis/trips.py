"""Following loops over ranges of trips. A range is split until all of its trips do the same work."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from compiler.errors import LimitError
from compiler.tile.analysis.dataflow import Counters, Dataflow, Variable
from compiler.tile.errors import Place
from compiler.tile.ranges import Counter, Interval, Split, Value, counting, one_by_one, outermost
from compiler.tile.statements import Loop, Trace
from compiler.tile.walker import Walker

MAX_RANGES = 50_000


class RangeWalker(Walker):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.flow = Dataflow()
        self.variables: dict[int, Variable] = {}
        self.counters: Counters = ()
        self.segment = 0
        self._ranges = 0

    def settled(self, value: Value, place: Place) -> int:
        if isinstance(value, int):
            return value
        if counter := outermost(value):
            raise one_by_one(counter)
        assert isinstance(value, Interval)
        if value.high == math.inf:
            raise self.error(
                "the amount of work depends on values that are not known before the kernel runs",
                place,
                "Pass the integer tensor as an array and not as a shape, or bound the value with .min(limit).",
            )
        self.guessed = self.flow.guessed = True
        self.flow.warnings.append(f"{place}: this depends on values that are not known, so it is timed at its bound.")
        return int(value.high)

    def on_loop(self, loop: Loop) -> None:
        start, trips = self.value(loop.start), self.settled(self.value(loop.trips), loop.place)

        def body(trip: Value) -> None:
            self.integers[loop.index] = start + trip * loop.step
            self.segment += 1
            before = self.variables
            self.variables = dict(before)
            self.run(loop.body)
            # A valid shape that one trip leaves to the next must be the same after each.
            changed = any(self.variables[number].valid != x.valid for number, x in before.items())
            if changed and (counter := self.counters[-1]).count > 1:
                raise Split(counter, [1])
            self.variables = {number: self.variables[number] for number in before}

        self.loops.append(loop)
        try:
            self._repeat(loop, trips, body)
        finally:
            self.loops.pop()
        self.segment += 1

    def _repeat(self, loop: Loop, trips: int, body: Callable[[Value], None]) -> None:
        """Each pending range is `count` steps of `unit` trips; a unit above 1 is an inner loop."""
        pending, family, outer, flow = [(0, trips, 1)], object(), self.counters, self.flow
        while pending:
            first, count, unit = pending.pop()
            if count < 1:
                continue
            counter = Counter(count, len(outer), family, loop.parallel)
            logs: tuple[list[Any], ...] = (flow.nodes, flow.accesses, flow.overruns)
            lengths, variables, self.counters = list(map(len, logs)), self.variables, (*outer, counter)
            at = counting(counter) * unit + first
            try:
                if unit == 1:
                    body(at)
                else:
                    self._repeat(loop, unit, lambda trip: body(at + trip))  # noqa: B023
            except Split as split:
                if split.counter is not counter:
                    raise
                for log, length in zip(logs, lengths):
                    del log[length:]
                self.variables = variables
                self._count(loop, len(split.cuts) + 2)
                pending += reversed(_parts(first, count, unit, split))
            finally:
                self.counters = outer

    def _count(self, loop: Loop, ranges: int) -> None:
        self._ranges += ranges
        if self._ranges > MAX_RANGES:
            raise LimitError(
                f"{loop.place}: the trips of this loop differ from each other in their work, and over {MAX_RANGES:,} "
                "would have to be timed one by one. Use larger tiles, or smaller tensors."
            )


def _parts(first: int, count: int, unit: int, split: Split) -> list[tuple[int, int, int]]:
    if split.period > 1:
        periods, rest = divmod(count, split.period)
        return [(first, periods, unit * split.period), (first + (count - rest) * unit, rest, unit)]
    return [(first + a * unit, b - a, unit) for a, b in itertools.pairwise([0, *split.cuts, count])]
