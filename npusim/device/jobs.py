"""What can be submitted to the device. `on_start` and `on_end` are called at those simulated moments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from compiler.ir.program import TileProgram
from compiler.timing.collectives import Collective
from compiler.timing.l2 import Span


@dataclass(frozen=True, slots=True)
class KernelJob:
    name: str
    program: TileProgram
    operands: tuple[Span, ...]
    """One for each of the program's accesses."""
    detail: bool = False
    """Record every instruction."""
    tag: object = None
    on_start: Callable[[], None] | None = None
    on_end: Callable[[], None] | None = None


@dataclass(frozen=True, slots=True)
class CopyJob:
    """A DMA copy. A missing end is host memory."""

    name: str
    source: Span | None
    destination: Span | None
    pinned: bool = True
    tag: object = None
    on_start: Callable[[], None] | None = None
    on_end: Callable[[], None] | None = None

    @property
    def direction(self) -> Literal["h2d", "d2h", "d2d"]:
        return "h2d" if self.source is None else "d2h" if self.destination is None else "d2d"


@dataclass(frozen=True, slots=True)
class CollectiveJob:
    """It starts when its own rank comes to it, and ends only after every rank of its group has started."""

    name: str
    collective: Collective
    source: Span | None = None
    destination: Span | None = None
    tag: object = None
    on_start: Callable[[], None] | None = None
    on_end: Callable[[], None] | None = None


@dataclass(frozen=True, slots=True)
class RecordJob:
    event: int
    tag: object = None


@dataclass(frozen=True, slots=True)
class WaitJob:
    """Waits for the event's latest record submitted so far, or if there is none, for its first."""

    event: int
    tag: object = None


Job = KernelJob | CopyJob | CollectiveJob | RecordJob | WaitJob
