"""Races, uses after free and endless waits, found from the order that streams, events and the host impose.

Nothing here depends on simulated times, so a mistake is reported even when this chip happens to get away with it.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compiler.plan.usage import Usage, Use
from compiler.timing.l2 import Span
from npusim.runtime.errors import DeadlockError, RaceError, StatusError, UseAfterFreeError

_HOST = -1


class Touch(NamedTuple):
    """Bytes that a task reads or writes, and the name of the tensor that they belong to."""

    span: Span
    name: str
    writes: bool


@dataclass(slots=True, eq=False)
class Entry:
    """A task in a stream. It gets its `use` once everything that it waits for has been issued."""

    name: str
    stream: int
    touches: Sequence[Touch] = ()
    waits_for: int | None = None
    record: Entry | None = None
    known: Counter[int] = field(default_factory=Counter)
    """What the host knew to have ended when it issued the task."""
    use: Use | None = None


class Hazards:
    def __init__(self) -> None:
        self.event_names: dict[int, str] = {}
        self._usage = Usage()
        self._host: Counter[int] = Counter()
        self._clocks: dict[int, Counter[int]] = defaultdict(Counter)
        self._blocked: dict[int, deque[Entry]] = {}
        self._first_records: dict[int, Entry] = {}
        self._last_records: dict[int, Entry] = {}
        self._found: list[StatusError] = []

    def task(self, stream: int, name: str, touches: Sequence[Touch]) -> None:
        self._add(Entry(name, stream, touches))

    def record(self, stream: int, event: int) -> None:
        entry = self._last_records[event] = Entry(f"record {self._event_name(event)}", stream)
        self._first_records.setdefault(event, entry)
        self._add(entry)

    def wait(self, stream: int, event: int) -> None:
        self._add(Entry(f"wait for {self._event_name(event)}", stream, (), event, self._last_records.get(event)))

    def raise_found(self) -> None:
        """Report the first race since the last call. The tasks stay issued, so the session can go on."""
        found, self._found = self._found, []
        if found:
            raise found[0]

    def require_progress(self, stream: int) -> None:
        """Refuse to let the host wait for a stream that needs something more from the host."""
        if stream in self._blocked:
            raise self._deadlock(stream)

    def host_waits_for_streams(self, streams: Iterable[int] | None = None) -> None:
        streams = list(self._clocks.keys() | self._blocked.keys() if streams is None else streams)
        for stream in sorted(streams):
            self.require_progress(stream)
        for stream in streams:
            self._host = self._host | self._clocks[stream]

    def host_waits_for_event(self, event: int) -> None:
        if (record := self._last_records.get(event)) is None:
            name = self._event_name(event)
            raise DeadlockError(f"The host would wait for ever: no stream records {name}. Record it first.")
        if record.use is None:
            raise self._deadlock(record.stream)
        self._host = self._host | Counter(record.use.clock)

    def host_touches(self, touch: Touch, freeing: bool = False) -> None:
        """Refuse the host's own access to bytes, or its freeing them, while a task may still conflict with it."""
        host = Use("the host", _HOST, 0, self._host)
        extents = self._usage.read(host, touch.span.address, touch.span.nbytes)
        uses = [(extent.writer, True) for extent in extents if extent.writer]
        uses += [(reader, False) for extent in extents for reader in extent.readers.values() if touch.writes]
        pending = [(use.name, use.stream, writes) for use, writes in uses if not host.follows(use)]
        pending += [
            (entry.name, entry.stream, other.writes)
            for queue in self._blocked.values()
            for entry in queue
            for other in entry.touches
            if (touch.writes or other.writes) and _overlap(touch.span, other.span)
        ]
        if pending:
            name, stream, writes = pending[0]
            verb = "frees" if freeing else _verb(touch.writes)
            raise (UseAfterFreeError if freeing else RaceError)(
                f"The host {verb} '{touch.name}' while '{name}' on stream {stream}, which {_verb(writes)} it, "
                "may not have ended. Synchronise that stream first.",
                dict.fromkeys(name for name, _, _ in pending),
            )

    def _add(self, entry: Entry) -> None:
        entry.known = self._host
        self._blocked.setdefault(entry.stream, deque()).append(entry)
        progress = True
        while progress:
            progress = False
            for stream, queue in list(self._blocked.items()):
                while queue and self._settle(queue[0]):
                    queue.popleft()
                    progress = True
                if not queue:
                    del self._blocked[stream]

    def _awaited(self, entry: Entry) -> Entry | None:
        """A wait issued before any record of its event takes the first."""
        return None if entry.waits_for is None else entry.record or self._first_records.get(entry.waits_for)

    def _settle(self, entry: Entry) -> bool:
        clock = self._clocks[entry.stream] | entry.known
        if entry.waits_for is not None:
            if (record := self._awaited(entry)) is None or record.use is None:
                return False
            clock |= Counter(record.use.clock)
        clock[entry.stream] += 1
        self._clocks[entry.stream] = clock
        use = entry.use = Use(entry.name, entry.stream, clock[entry.stream], clock)
        for touch in entry.touches:
            if touch.writes:
                extents = self._usage.write(use, touch.span.address, touch.span.nbytes, touch.name)
                others = [(reader, False) for extent in extents for reader in extent.readers.values()]
            else:
                extents, others = self._usage.read(use, touch.span.address, touch.span.nbytes), []
            for other, writes in [*((extent.writer, True) for extent in extents if extent.writer), *others]:
                if not use.follows(other):
                    message = (
                        f"'{use.name}' on stream {use.stream} {_verb(touch.writes)} '{touch.name}', which "
                        f"'{other.name}' on stream {other.stream} {_verb(writes)}, and nothing orders the two. "
                        "Record an event after one, and make the other's stream wait for it."
                    )
                    self._found.append(RaceError(message, (other.name, use.name)))
        return True

    def _deadlock(self, stream: int) -> DeadlockError:
        clauses, tasks, visited = [], [], set()
        while stream not in visited:
            visited.add(stream)
            wait, *behind = self._blocked[stream]
            tasks += [wait.name, *(entry.name for entry in behind)]
            held = f", ahead of '{behind[0].name}'" if behind else ""
            record = self._awaited(wait)
            source = f"which stream {record.stream} records" if record else "which no stream records"
            clauses.append(f"stream {stream} is at '{wait.name}', {source}{held}")
            stream = record.stream if record else stream
        return DeadlockError(
            f"The host would wait for ever: {'; '.join(clauses)}. Record each event ahead of the waits for it.", tasks
        )

    def _event_name(self, event: int) -> str:
        return self.event_names.get(event, f"event {event}")


def _verb(writes: bool) -> str:
    return "writes" if writes else "reads"


def _overlap(a: Span, b: Span) -> bool:
    return max(a.address, b.address) < min(a.address + a.nbytes, b.address + b.nbytes)
