"""Streams, which run their tasks in order, and events, which order one stream after another."""

from __future__ import annotations

from npusim.device.jobs import RecordJob, WaitJob
from npusim.device.timeline import TaskRecord
from npusim.runtime.errors import ArgumentError
from npusim.runtime.state import SessionState
from npusim.runtime.tensors import HostTensor, Tensor, copy


class Event:
    def __init__(self, context: SessionState, name: str | None = None) -> None:
        self._context = context
        self._number = next(context.event_numbers)
        self._record: TaskRecord | None = None
        self.name = context.hazards.event_names[self._number] = f"event {self._number if name is None else name}"

    def synchronize(self) -> None:
        """Block the host until its latest record has run."""
        self._context.hazards.host_waits_for_event(self._number)
        assert self._record is not None
        host = self._context.host
        self._context.call(host.wait_for(self._record))
        self._context.call(host.work("synchronize", host.costs.synchronize_us))

    @property
    def time_us(self) -> float:
        """When its latest record ran."""
        if self._record is None or self._record.end_us is None:
            raise ArgumentError(f"The device has not reached {self.name}. Record it, and synchronise it first.")
        return self._record.end_us

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Stream:
    def __init__(self, context: SessionState) -> None:
        self._context = context
        self.number = next(context.stream_numbers)
        """Its number in tables, traces and messages."""

    def copy(self, source: Tensor, destination: Tensor) -> None:
        """Queue a plain copy of the source's bytes, with no staging.

        From or to pinned memory the call returns early, and the host tensor must be left alone until the stream is
        synchronised. With pageable memory it blocks until the copy is done.
        """
        self._context.own(source, Tensor, "The source")
        self._context.own(destination, Tensor, "The destination")
        if isinstance(source, HostTensor) and isinstance(destination, HostTensor):
            raise ArgumentError("A stream cannot copy between two host tensors. Use destination.write(source.numpy()).")
        if source.nbytes > destination.nbytes:
            raise ArgumentError(too_small(source, destination))
        copy(destination, source, self.number)
        self._context.hazards.raise_found()

    def record(self, event: Event | None = None) -> Event:
        """Queue a record of the event, or of a new one, and return it."""
        event = Event(self._context) if event is None else self._context.own(event, Event, "The event")
        event._record = self._context.launch(self.number, RecordJob(event._number))
        self._context.hazards.raise_found()
        return event

    def wait(self, event: Event) -> None:
        """Hold later tasks back until the event's latest record has run, or if it has none yet, its first."""
        self._context.launch(self.number, WaitJob(self._context.own(event, Event, "The event")._number))

    def synchronize(self) -> None:
        """Block the host until every task queued here has ended."""
        self._context.hazards.host_waits_for_streams([self.number])
        self._context.call(self._context.host.synchronize(self.number))

    def __repr__(self) -> str:
        return f"<stream {self.number}>"


def too_small(source: Tensor, destination: Tensor) -> str:
    return (
        f"The destination '{destination.name}' has {destination.nbytes:,} bytes, and the source '{source.name}' "
        f"{source.nbytes:,}. Give a destination that is at least as large."
    )
