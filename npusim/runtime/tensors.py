"""Tensors in host memory and in device memory."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from compiler.errors import OptionError
from compiler.ir import DType, Layout, Shape
from compiler.ops import Array
from compiler.timing.l2 import Span
from npusim.device.jobs import CopyJob
from npusim.host.values import pack, require_room, unpack
from npusim.host.values.inputs import as_dtype
from npusim.host.values.storage import stored_bytes
from npusim.runtime.errors import ArgumentError, UseAfterFreeError
from npusim.runtime.hazards import Touch
from npusim.runtime.state import BLOCKING_STREAM, SessionState

MAX_BYTES = 2**63 - 1


class Description(NamedTuple):
    dtype: DType
    shape: Shape
    layout: Layout

    @property
    def nbytes(self) -> int:
        return stored_bytes(*self)


class Tensor:
    """What host and device tensors have in common."""

    def __init__(self, state: SessionState, description: Description, name: str | None) -> None:
        self.name = state.tensor_name(name)
        self.state = state
        self.description = description
        self.freed = False

    @property
    def dtype(self) -> DType:
        return self.description.dtype

    @property
    def shape(self) -> Shape:
        return self.description.shape

    @property
    def format(self) -> str:
        return self.description.layout.format.value

    @property
    def nbytes(self) -> int:
        """Storage elements times their size, rounded up to whole bytes."""
        return self.description.nbytes

    def __repr__(self) -> str:
        freed = ", freed" * self.freed
        return f"<{type(self).__name__} {self.name}: {self.dtype}{list(self.shape)} {self.format}{freed}>"

    def touch(self, user: str, writes: bool, nbytes: int | None = None) -> Touch:
        raise NotImplementedError

    def require_live(self, user: str) -> None:
        if self.freed:
            message = f"'{user}' uses '{self.name}', which was freed. Free a tensor only after its last use."
            raise UseAfterFreeError(message, [user])

    def _require_values(self) -> None:
        if self.state.memory is None:
            raise OptionError(f"'{self.name}' has no values, as its session only times. Open it with values=True.")


class HostTensor(Tensor):
    """It has bytes of its own. `numpy` and `write` refuse while an asynchronous copy may be using them."""

    def __init__(self, state: SessionState, description: Description, pinned: bool, name: str | None = None) -> None:
        super().__init__(state, description, name)
        self.pinned = bool(pinned)
        self._span = state.reserve(min(self.nbytes, MAX_BYTES))

    def numpy(self) -> Array:
        """A copy of its values."""
        self._require_values()
        self.state.hazards.host_touches(self.touch("numpy()", False))
        return unpack(self.storage[: self.nbytes], *self.description).copy()

    def write(self, values: Any) -> None:
        """Replace its values with these, which may broadcast to its shape."""
        self.state.hazards.host_touches(self.touch("write()", True))
        array = as_dtype(values, self.dtype, f"What is written to '{self.name}'")
        try:
            array = np.broadcast_to(array, self.shape)
        except ValueError:
            raise ArgumentError(f"{self} cannot take values of the shape {list(array.shape)}.") from None
        if self.state.memory:
            self.storage[: self.nbytes] = pack(array, self.description.layout)

    def free(self) -> None:
        self.state.hazards.host_touches(self.touch("free()", True), freeing=True)
        self.freed = True
        vars(self).pop("_data", None)

    @cached_property
    def storage(self) -> Array:
        require_room(self._span.nbytes)
        return np.zeros(self._span.nbytes, np.uint8)

    def touch(self, user: str, writes: bool, nbytes: int | None = None) -> Touch:
        self.require_live(user)
        return Touch(Span(self._span.address, self._span.nbytes if nbytes is None else nbytes), self.name, writes)


class DeviceTensor(Tensor):
    """It lies in an allocation of its own, or at an offset in another tensor, such as an executor's workspace."""

    def __init__(
        self,
        state: SessionState,
        description: Description,
        name: str | None = None,
        base: Span | DeviceTensor | None = None,
        offset: int = 0,
    ) -> None:
        super().__init__(state, description, name)
        self.base = base
        self.offset = offset

    def numpy(self) -> Array:
        """Its values, by a blocking copy. That waits for no stream, so synchronise those that write it first."""
        self._require_values()
        self.state.hazards.host_touches(self.touch("numpy()", False))
        host = HostTensor(self.state, self.description, pinned=False, name=self.name)
        copy(host, self, BLOCKING_STREAM)
        return unpack(host.storage, *self.description)

    def free(self) -> None:
        self.require_live("free()")
        if not isinstance(self.base, Span):
            raise ArgumentError(f"'{self.name}' has no allocation of its own. Free the workspace or tensor it lies in.")
        self.state.free(self.base, self.name)
        self.freed = True

    def touch(self, user: str, writes: bool, nbytes: int | None = None) -> Touch:
        return Touch(Span(self.locate(user).address, self.nbytes if nbytes is None else nbytes), self.name, writes)

    def locate(self, user: str, substitutes: Mapping[DeviceTensor, DeviceTensor] | None = None) -> Span:
        place: Span | DeviceTensor | None = self
        offset = 0
        while isinstance(place, DeviceTensor):
            if substitutes and place in substitutes:
                place, substitutes = substitutes[place], None
            place.require_live(user)
            offset += place.offset
            place = place.base
        if place is None and self.nbytes:
            raise ArgumentError(f"'{user}' uses '{self.name}', which has no address until its executor runs.")
        return Span(offset + (place.address if place else 0), self.nbytes)


def allocate(state: SessionState, description: Description, name: str | None = None) -> DeviceTensor:
    name = state.tensor_name(name)
    if description.nbytes > MAX_BYTES:
        raise ArgumentError(f"The size of '{name}', {description.dtype}{list(description.shape)}, overflows 64 bits.")
    return DeviceTensor(state, description, name, state.allocate(description.nbytes, name))


def copy(destination: Tensor, source: Tensor, stream: int, staged: bool = False) -> None:
    """Issue a copy of the source's bytes.

    Pageable memory blocks the host, as does the blocking stream. A `staged` copy instead goes through a pinned buffer,
    which the host fills at once.
    """
    state, nbytes, name = source.state, source.nbytes, f"{source.name} -> {destination.name}"
    reading, writing = source.touch(name, False, nbytes), destination.touch(name, True, nbytes)
    host = next((tensor for tensor in (source, destination) if isinstance(tensor, HostTensor)), None)
    pinned = staged or host is None or host.pinned
    blocking = not pinned or stream == BLOCKING_STREAM
    if blocking:
        state.hazards.require_progress(stream)
    if staged:
        state.hazards.host_touches(reading)
        state.call(state.host.work(f"stage {source.name}", nbytes / (state.chip.host.memcpy_gb_s * 1e3)))
    if not nbytes:
        return
    on_start = on_end = None
    if memory := state.memory:
        old, new = (
            tensor.storage[:nbytes]
            if isinstance(tensor, HostTensor)
            else memory.view(touch.span.address, touch.span.nbytes)
            for tensor, touch in ((source, reading), (destination, writing))
        )
        in_flight = [old.copy()] if staged else []
        on_start = None if staged else lambda: in_flight.append(old.copy())
        on_end = lambda: np.copyto(new, in_flight.pop())  # noqa: E731
    ends = None if source is host else reading.span, None if destination is host else writing.span
    job = CopyJob(name, *ends, pinned, None, on_start, on_end)
    record = state.launch(stream, job, [writing] if staged else [reading, writing])
    if blocking:
        state.hazards.host_waits_for_streams([stream])
        state.call(state.host.wait_for(record))
