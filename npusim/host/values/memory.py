"""The bytes of device memory."""

import bisect

import numpy as np

from compiler.errors import LimitError, PlanError
from compiler.ops import Array
from compiler.plan.memory import size_text
from compiler.plan.ranks import MAX_VALUE_BYTES
from compiler.timing.l2 import Span


def require_room(nbytes: int) -> None:
    if nbytes > MAX_VALUE_BYTES:
        raise LimitError(
            f"Values would need {size_text(nbytes)} of device memory to be held on this computer, and the limit is "
            f"{size_text(MAX_VALUE_BYTES)}. Use a smaller model or batch, or time it only: "
            "leave out --values, or open a runtime session with values=False."
        )


class Memory:
    """Byte-addressed. Only mapped spans exist, and they start as zeros."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._arrays: dict[int, Array] = {}
        self._mapped_bytes = 0

    def map(self, span: Span) -> None:
        if span.nbytes:
            require_room(self._mapped_bytes + span.nbytes)
            try:
                self._arrays[span.address] = np.zeros(span.nbytes, np.uint8)
            except MemoryError:
                raise LimitError(f"This computer cannot hold {size_text(span.nbytes)} more of values.") from None
            bisect.insort(self._starts, span.address)
            self._mapped_bytes += span.nbytes

    def unmap(self, span: Span) -> None:
        if span.nbytes:
            del self._starts[bisect.bisect_left(self._starts, span.address)]
            self._mapped_bytes -= self._arrays.pop(span.address).size

    def view(self, address: int, nbytes: int) -> Array:
        """The bytes themselves, not a copy."""
        if not nbytes:
            return np.zeros(0, np.uint8)
        if index := bisect.bisect_right(self._starts, address):
            start = self._starts[index - 1]
            if (data := self._arrays[start][address - start : address - start + nbytes]).size == nbytes:
                return data
        raise PlanError(f"The {nbytes} bytes at {address:#x} lie outside the allocated device memory.")

    def write(self, address: int, data: Array) -> None:
        self.view(address, data.size)[:] = data
