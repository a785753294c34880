"""One core running its part of a tile program.

Pipes inside a core share nothing with other cores, so their times follow from a recurrence: an instruction starts when
its pipe is free and the instructions that it depends on have ended. Only transfers need events, and an instruction
that depends on an unfinished one waits in its pipe's queue.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial

from compiler.ir.program import Buffer, Pipe
from compiler.timing.prices import PIPES
from compiler.timing.steps import Priced, Repeat
from npusim.device.fabric import Fabric, Flow

_MAIN_LOAD_PIPE = PIPES.index(Pipe.MTE2)
_QUEUE_TRIPS = 16
"""Trips of a loop that the pipes' queues hold."""


class Issued:
    __slots__ = ("after", "end_us", "members", "start_us", "step")

    def __init__(self, step: Priced, after: list[Issued], members: float) -> None:
        self.step, self.after, self.members = step, after, members
        self.start_us = 0.0
        self.end_us = math.inf
        """When its result is ready; infinite until that is known."""


class Core:
    """Stands for `members` cores that run in step."""

    def __init__(self, body: Repeat, buffers: Sequence[Buffer], fabric: Fabric, members: float = 1) -> None:
        self.body, self.fabric, self.members = body, fabric, members
        self.log: list[Issued] | None = None
        self.end_us = 0.0
        self._slots: list[deque[list[Issued]]] = [deque([] for _ in range(buffer.slots)) for buffer in buffers]
        self._writers: list[Issued | None] = [None] * len(buffers)
        self._queues: list[deque[Issued]] = [deque() for _ in PIPES]
        self._moving = [False] * len(PIPES)
        self._transfer_us = [[0.0, 0.0] for _ in PIPES]  # as taken, and as priced
        self._issued_bytes = 0.0
        self._last: Issued | None = None
        self._watchers: list[list[Issued]] = []

    def start(self, at_us: float, done: Callable[[], object]) -> None:
        self._free_us, self.end_us, self._done = [at_us] * len(PIPES), at_us, done
        self._issuer: Iterator[Issued] | None = self._issue(self.body)
        self._awaited: Issued | None = None
        self._advance()

    def busy_us(self) -> list[float]:
        """Each pipe's busy time. Transfers count as slowed by sharing."""
        slowdowns = [taken / priced if priced else 1.0 for taken, priced in self._transfer_us]
        return [busy * slowdown for busy, slowdown in zip(self.body.pipe_us, slowdowns)]

    def _issue(self, repeat: Repeat) -> Iterator[Issued]:
        """Issue one trip. Yields an instruction to wait for it."""
        slots, writers = self._slots, self._writers
        for step in repeat.body:
            if isinstance(step, Repeat):
                yield from self._loop(step)
                continue
            after: list[Issued] = []
            issued = self._last = Issued(step, after, self._members(step) if step.nbytes else 0)
            for number in step.fills:
                slots[number].rotate()
            for number in step.fills + step.updates:
                after += slots[number][0]
                slots[number][0], writers[number] = [issued], issued
            for number in step.uses:
                users = slots[number][0]
                if writer := writers[number]:
                    after.append(writer)
                if users and users[-1].step.pipe == step.pipe:
                    users.pop()
                users.append(issued)
            if step.nbytes:
                self._issued_bytes += step.nbytes * step.lanes
                while self._watchers:
                    self._watchers.pop().append(issued)
            if self.log is not None:
                self.log.append(issued)
            queue = self._queues[step.pipe]
            if queue or not self._try(issued):
                queue.append(issued)

    def _members(self, step: Priced) -> float:
        return self.members * step.lanes

    def _loop(self, repeat: Repeat) -> Iterator[Issued]:
        """A trip is issued once the first load of the trip before has ended, which its own must follow anyway."""
        first = repeat.first_transfer
        paced = repeat.count > _QUEUE_TRIPS or (first is not None and first.pipe == _MAIN_LOAD_PIPE)
        if paced:
            yield from self._paced_loop(repeat)
        else:
            for _ in range(repeat.count):
                yield from self._issue(repeat)

    def _paced_loop(self, repeat: Repeat) -> Iterator[Issued]:
        for trip in range(repeat.count):
            gate = yield from self._trip(repeat)
            if trip + 1 < repeat.count:
                yield gate

    def _trip(self, repeat: Repeat) -> Generator[Issued, None, Issued]:
        """Issue one trip, and return its first transfer, or failing that its last instruction."""
        seen: list[Issued] = []
        if repeat.transfers:
            self._watchers.append(seen)
        yield from self._issue(repeat)
        assert self._last is not None
        return seen[0] if seen else self._last

    def _try(self, issued: Issued) -> bool:
        """Start the instruction at the head of its pipe if all that it needs is known. True if it has an end."""
        step = issued.step
        pipe = step.pipe
        start_us = self._free_us[pipe]
        for other in issued.after:
            if other.end_us > start_us and other.step.pipe != pipe:
                start_us = other.end_us
        if start_us == math.inf:
            return False
        issued.after = []
        if step.nbytes:
            issued.start_us = max(start_us, self.fabric.env.now)
            self._moving[pipe] = True
            limit, arrive = step.nbytes / step.duration_us, partial(self._arrive, issued)
            self.fabric.start(Flow(step.nbytes, limit, step.usage, issued.members, arrive), issued.start_us)
            return False
        issued.start_us = start_us
        issued.end_us = self._free_us[pipe] = start_us + step.duration_us
        return True

    def _arrive(self, issued: Issued) -> None:
        """The pipe is free at once; the data is ready after the latency."""
        now, step = self.fabric.env.now, issued.step
        issued.end_us = now + step.latency_us
        self.end_us = max(self.end_us, issued.end_us)
        self._free_us[step.pipe], self._moving[step.pipe] = now, False
        self._transfer_us[step.pipe][0] += now - issued.start_us
        self._transfer_us[step.pipe][1] += step.duration_us
        self._queues[step.pipe].popleft()
        waiting = [(pipe, queue) for pipe, queue in enumerate(self._queues) if queue]
        progress = True
        while progress:
            progress = False
            for pipe, queue in waiting:
                while queue and not self._moving[pipe] and self._try(queue[0]):
                    queue.popleft()
                    progress = True
        self._advance()

    def _advance(self) -> None:
        while self._issuer and (self._awaited is None or self._awaited.end_us < math.inf):
            self._awaited = next(self._issuer, None)
            if self._awaited is None:
                self._issuer = None
        if not self._issuer and not any(self._queues):
            self.end_us = max(self.end_us, *self._free_us)
            self._done()
