"""When kernels of predicted lengths would start and end, given their streams, their events, the cores and DRAM."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from compiler.ir.program import Engine, TileProgram
from compiler.target import Chip
from compiler.timing.overheads import event_wait_us, gap_us, queue_gap_us


class Demand(NamedTuple):
    time_us: float
    dram_us: float
    cores: tuple[int, int, int]
    """Cube, vector and AICPU cores, held from start to end."""


class Placed(NamedTuple):
    stream: int
    end_us: float


class Queued(NamedTuple):
    stream: int
    demand: Demand
    after: Sequence[int]
    """The numbers of the tasks that must end first."""


def cores_held(programs: Iterable[TileProgram], chip: Chip) -> tuple[int, int, int]:
    """By programs that take turns. On a coupled chip every AI Core counts as a vector core."""
    cube = vector = aicpu = 0
    for phase in (phase for program in programs for phase in program.phases):
        if phase.engine is Engine.AI_CPU:
            aicpu = max(aicpu, phase.cores)
        elif phase.engine is Engine.AI_VECTOR_CORE or not chip.cores.split:
            vector = max(vector, phase.cores)
        else:
            cube = max(cube, phase.cores)
            vector = max(vector, phase.cores * chip.vectors_per_cube * (phase.engine is Engine.MIX))
    return cube, vector, aicpu


class Schedule:
    def __init__(self, chip: Chip) -> None:
        self._gap_us, self._event_us = queue_gap_us(chip), event_wait_us(chip)
        self._chip, self._placed, self.end_us = chip, 0, 0.0
        self._sizes = chip.cores.cube, chip.vector_cores, chip.cores.aicpu
        self._latest: dict[int, tuple[float, Demand]] = {}
        self._dram_free_us = 0.0

    @property
    def latency_us(self) -> float:
        """From the first kernel's start, which follows a gap."""
        return max(0.0, self.end_us - self._gap_us)

    def start_us(self, stream: int, demand: Demand, after: Sequence[Placed]) -> float:
        start_us = free_us = self._latest[stream][0] if stream in self._latest else 0.0
        for other in after:
            if other.stream != stream and other.end_us > free_us:
                start_us = max(start_us, other.end_us + self._event_us)
        held = demand.cores
        for end_us, running in sorted(self._latest.values(), reverse=True):
            held = (held[0] + running.cores[0], held[1] + running.cores[1], held[2] + running.cores[2])
            if end_us <= start_us or any(count > size for count, size in zip(held, self._sizes)):
                return max(start_us, end_us)
        return start_us

    def soonest_stream(self, streams: int, demand: Demand, after: Sequence[Placed]) -> int:
        """Where it could start soonest. To leave the stream of its latest input costs an event on the way back."""
        home = max(after, key=lambda placed: (placed.end_us, placed.stream)).stream if after else 0
        return min(range(streams), key=lambda s: self.start_us(s, demand, after) + self._event_us * (s != home))

    def place_all(self, tasks: Mapping[int, Queued]) -> dict[int, Placed]:
        """Tasks that have their streams take the cores and DRAM in the order in which they come to need them."""
        queues: dict[int, deque[int]] = {}
        for number, task in tasks.items():
            queues.setdefault(task.stream, deque()).append(number)
        placed: dict[int, Placed] = {}

        def turn(number: int) -> tuple[float, float]:
            stream, demand, after = tasks[number]
            ends = [placed[other] for other in after]
            return self.start_us(stream, demand, ends), max([end_us for _, end_us in ends], default=0.0)

        while heads := [queue[0] for queue in queues.values() if queue]:
            ready = [number for number in heads if all(map(placed.__contains__, tasks[number].after))]
            number = min(ready, key=turn) if ready[1:] else ready[0]
            stream, demand, after = tasks[number]
            placed[queues[stream].popleft()] = self.place(stream, demand, [placed[other] for other in after])
        return placed

    def place(self, stream: int, demand: Demand, after: Sequence[Placed]) -> Placed:
        start_us = self.start_us(stream, demand, after) + gap_us(self._placed, self._chip)
        self._placed += 1
        end_us = start_us + demand.time_us
        if demand.dram_us:
            self._dram_free_us = max(self._dram_free_us, start_us) + demand.dram_us
            end_us = max(end_us, self._dram_free_us)
        self._latest[stream], self.end_us = (end_us, demand), max(self.end_us, end_us)
        return Placed(stream, end_us)
