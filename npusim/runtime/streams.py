"""Streams, which run their tasks in order, and events, which order one stream after another."""

from __future__ import annotations

from npusim.device.jobs import RecordJob, WaitJob
from npusim.device.timeline import TaskRecord
from npusim.runtime.errors import ArgumentError
from npusim.runtime.state import SessionState
from npusim.runtime.tensors import HostTensor, Tensor, copy


class Event:
    def __init__(self, state: SessionState, name: str | None = None) -> None:
        self.state = state
        self.number = next(state.event_numbers)
        self.last_record: TaskRecord | None = None
        self.name = state.hazards.event_names[self.number] = f"event {self.number if name is None else name}"

    def synchronize(self) -> None:
        """Block the host until its latest record has run."""
        self.state.hazards.host_waits_for_event(self.number)
        assert self.last_record is not None
        host = self.state.host
        self.state.call(host.wait_for(self.last_record))
        self.state.call(host.work("synchronize", host.costs.synchronize_us))

    @property
    def time_us(self) -> float:
        """When its latest record ran."""
        if self.last_record is None or self.last_record.end_us is None:
            raise ArgumentError(f"The device has not reached {self.name}. Record it, and synchronise it first.")
        return self.last_record.end_us

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Stream:
    def __init__(self, state: SessionState) -> None:
        self.state = state
        self.number = next(state.stream_numbers)
        """Its number in tables, traces and messages."""

    def copy(self, source: Tensor, destination: Tensor) -> None:
        """Queue a plain copy of the source's bytes, with no staging.

        From or to pinned memory the call returns early, and the host tensor must be left alone until the stream is
        synchronised. With pageable memory it blocks until the copy is done.
        """
        self.state.own(source, Tensor, "The source")
        self.state.own(destination, Tensor, "The destination")
        if isinstance(source, HostTensor) and isinstance(destination, HostTensor):
            raise ArgumentError("A stream cannot copy between two host tensors. Use destination.write(source.numpy()).")
        if source.nbytes > destination.nbytes:
            raise ArgumentError(too_small(source, destination))
        copy(destination, source, self.number)
        self.state.hazards.raise_found()

    def record(self, event: Event | None = None) -> Event:
        """Queue a record of the event, or of a new one, and return it."""
        event = Event(self.state) if event is None else self.state.own(event, Event, "The event")
        event.last_record = self.state.launch(self.number, RecordJob(event.number))
        self.state.hazards.raise_found()
        return event

    def wait(self, event: Event) -> None:
        """Hold later tasks back until the event's latest record has run, or if it has none yet, its first."""
        self.state.launch(self.number, WaitJob(self.state.own(event, Event, "The event").number))

    def synchronize(self) -> None:
        """Block the host until every task queued here has ended."""
        self.state.hazards.host_waits_for_streams([self.number])
        self.state.call(self.state.host.synchronize(self.number))

    def __repr__(self) -> str:
        return f"<stream {self.number}>"


def too_small(source: Tensor, destination: Tensor) -> str:
    return (
        f"The destination '{destination.name}' has {destination.nbytes:,} bytes, and the source '{source.name}' "
        f"{source.nbytes:,}. Give a destination that is at least as large."
    )
