"""The device: in-order streams of kernels, copies, collectives and events."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import simpy

from compiler.errors import LimitError, OptionError, PlanError
from compiler.ir.program import TileProgram, instructions
from compiler.target import Chip
from compiler.timing.bandwidth import D2H, DRAM, H2D, L2, Usage
from compiler.timing.collectives import lower
from compiler.timing.collectives.prices import expansion_us
from compiler.timing.l2 import L2Cache, Residency, Visit, visit_of_copy
from compiler.timing.overheads import copy_price, event_wait_us, gap_us, queue_gap_us
from compiler.timing.prices import lead_us
from npusim.device.collectives import Meeting, Port, run_rounds
from npusim.device.execution import Fidelity, KernelRun, slowed
from npusim.device.fabric import Fabric
from npusim.device.jobs import CollectiveJob, CopyJob, Job, KernelJob, RecordJob, WaitJob
from npusim.device.pools import Grant, Pools, cores_needed, engines_needed
from npusim.device.timeline import CollectiveStats, KernelStats, RankTask, TaskRecord, Timeline
from npusim.device.timer import SHARED_TIMER, KernelTimer, Rehearsal, rehearse

MAX_EXACT_INSTRUCTIONS = 20_000_000
MAX_DETAIL_INSTRUCTIONS = 1_000_000
MOST_LIVE_INSTRUCTIONS = 4000

Process = Generator[simpy.Event, Any, Any]
_KINDS: dict[type, Any] = {
    KernelJob: "kernel",
    CopyJob: "copy",
    CollectiveJob: "collective",
    RecordJob: "record",
    WaitJob: "wait",
}


class _Event:
    """One recording of a device event."""

    def __init__(self, env: simpy.Environment) -> None:
        self.fired = env.event()
        self.record: TaskRecord | None = None


class Device:
    """One chip. It only schedules events; whoever owns the environment steps it."""

    def __init__(
        self,
        env: simpy.Environment,
        chip: Chip,
        fabric: Fabric,
        fidelity: Fidelity = "fast",
        timer: KernelTimer = SHARED_TIMER,
        port: Port | None = None,
    ) -> None:
        if fidelity not in ("fast", "exact"):
            raise OptionError(f"The fidelity '{fidelity}' is unknown. Choose fast or exact.")
        self.env, self.chip, self.fabric, self.fidelity, self.timer = env, chip, fabric, fidelity, timer
        self.port, self.rank = port, port.rank if port else 0
        self.timeline = Timeline()
        fabric.samples = self.timeline.bandwidth
        self._pools = Pools(env, chip, port.system.hccl.sdma_engines if port else 0)
        self._l2 = L2Cache(chip)
        self._foreseen: deque[Residency] = deque()
        self._streams: dict[int, deque[tuple[Job, TaskRecord, _Event | Meeting | None]]] = {}
        self._events: dict[int, _Event] = {}
        self._awaited: dict[TaskRecord, simpy.Event] = {}
        self._rehearsals: dict[tuple[TileProgram, Residency], Rehearsal] = {}
        self._kernels_since_idle = 0
        self._expanded_us = 0.0
        """When the AICPU has written the tasks of all collectives so far."""
        self._instructions = {"exact": 0, "detail": 0}

    @property
    def now_us(self) -> float:
        return self.env.now

    @property
    def rehearsed_events(self) -> int:
        """The events behind its distinct kernels, whether or not the timer had met them before."""
        return sum(rehearsal.events for rehearsal in self._rehearsals.values())

    def submit(self, stream: int, job: Job) -> TaskRecord:
        event: _Event | Meeting | None = None
        if isinstance(job, KernelJob):
            self._admit(job)
        elif isinstance(job, CollectiveJob):
            if not self.port:
                raise PlanError(f"'{job.name}' is a collective, but this chip is in no system.")
            event = self.port.enrol(job.collective)
        elif isinstance(job, RecordJob | WaitJob):
            event = self._events.get(job.event)
            if event is None or (isinstance(job, RecordJob) and event.record):
                event = self._events[job.event] = _Event(self.env)
        kind, tasks, calls = _KINDS[type(job)], self.timeline.tasks, len(self.timeline.host)
        name = f"{kind} event {job.event}" if isinstance(job, RecordJob | WaitJob) else job.name
        tasks.append(TaskRecord(len(tasks), name, kind, stream, self.now_us, calls - 1 if calls else None, job.tag))
        if isinstance(event, _Event) and isinstance(job, RecordJob):
            event.record = tasks[-1]
        if self._kernels_since_idle and not any(self._streams.values()):
            self._kernels_since_idle = 0
        queue = self._streams.setdefault(stream, deque())
        queue.append((job, tasks[-1], event))
        if len(queue) == 1:
            self.env.process(self._stream(queue))
        return tasks[-1]

    def unfinished(self, stream: int | None = None) -> list[list[TaskRecord]]:
        """What is left on a stream, or on each, in order. Idle streams are left out."""
        queues = [queue for number, queue in self._streams.items() if queue and stream in (None, number)]
        return [[record for _, record, _ in queue] for queue in queues]

    def ended(self, record: TaskRecord) -> simpy.Event:
        """An event that fires when an unfinished task ends."""
        return self._awaited.setdefault(record, self.env.event())

    def warm(self, jobs: Iterable[Job]) -> None:
        """Leave L2 as these jobs would, in no time."""
        self._l2.warm([_visit(job) for job in jobs if not isinstance(job, RecordJob | WaitJob)])

    def foresee(self, residencies: Iterable[Residency]) -> None:
        """What L2 will do for each of the next jobs, where that is known already because one stream runs them all."""
        self._foreseen = deque(residencies)

    def _through_l2(self, job: KernelJob | CopyJob | CollectiveJob) -> Residency:
        return self._foreseen.popleft() if self._foreseen else self._l2.run(*_visit(job))

    def _admit(self, job: KernelJob) -> None:
        for kind, count in cores_needed(job.program, self.chip).items():
            if count > self._pools.sizes[kind]:
                raise PlanError(f"Kernel '{job.name}' needs {count} {kind} cores, more than {self.chip.name} has.")
        for mode, applies, limit, remedy in (
            ("exact", self.fidelity == "exact", MAX_EXACT_INSTRUCTIONS, "Use --fidelity fast, or a smaller input."),
            ("detail", job.detail, MAX_DETAIL_INSTRUCTIONS, "Ask for the detail of fewer or smaller kernels."),
        ):
            self._instructions[mode] += _instruction_count(job.program) if applies else 0
            if self._instructions[mode] > limit:
                raise LimitError(
                    f"'{job.name}' takes this run past {limit:,} instructions, the limit of {mode}. {remedy}"
                )

    def _stream(self, queue: deque[tuple[Job, TaskRecord, _Event | Meeting | None]]) -> Process:
        previous = None
        while queue:
            job, record, event = queue[0]
            record.released_by = previous
            if isinstance(job, KernelJob):
                yield from self._kernel(job, record)
            elif isinstance(job, CopyJob):
                yield from self._copy(job, record)
            elif isinstance(job, CollectiveJob) and isinstance(event, Meeting):
                yield from self._collective(job, event, record)
            elif isinstance(event, _Event):
                yield from self._signal(event, record)
            record.end_us, previous = self.now_us, record.index
            queue.popleft()
            if record in self._awaited:
                self._awaited.pop(record).succeed()

    def _signal(self, event: _Event, record: TaskRecord) -> Process:
        record.start_us = self.now_us
        if record is event.record:
            event.fired.succeed()
            return
        blocked = not event.fired.triggered
        if blocked:
            yield event.fired
            yield self.env.timeout(event_wait_us(self.chip))
        assert event.record is not None
        record.event_record = event.record.index
        record.released_by = event.record.index if blocked else record.released_by

    def _acquire(self, needed: Mapping[str, int], record: TaskRecord) -> Generator[simpy.Event, Any, Grant]:
        return self._pools.take(needed) or (yield self._pools.wait(needed, record))

    def _kernel(self, job: KernelJob, record: TaskRecord) -> Process:
        grant = yield from self._acquire(cores_needed(job.program, self.chip), record)
        record.cube_cores, record.vector_cores, record.aicpu_cores = grant["cube"], grant["vector"], grant["aicpu"]
        self._kernels_since_idle += 1
        yield self.env.timeout(gap_us(self._kernels_since_idle - 1, self.chip))
        record.start_us = self.now_us
        if job.on_start:
            job.on_start()
        residency = self._through_l2(job)
        record.program = job.program
        if self.fidelity == "exact":
            record.stats = yield from KernelRun(job.program, residency, self.chip, "exact", job.detail).run(self.fabric)
        elif self._may_overlap(job, record):
            record.stats = yield from KernelRun(job.program, residency, self.chip, "classes").run(self.fabric)
        else:
            record.stats = yield from self._play_back(job, residency)
        if job.on_end:
            job.on_end()
        self._pools.release(grant, record)

    def _may_overlap(self, job: KernelJob, record: TaskRecord) -> bool:
        """A short kernel's traffic comes in bursts, so beside another it must run live, not at its mean rate."""
        for stream, queue in self._streams.items() if not job.detail else ():
            if stream == record.stream or not queue:
                continue
            first, _, event = queue[0]
            blocked = isinstance(first, WaitJob) and isinstance(event, _Event) and not event.fired.triggered
            if not blocked and any(isinstance(each, KernelJob) for each, _, _ in queue):
                return _instruction_count(job.program, one_core_a_class=True) <= MOST_LIVE_INSTRUCTIONS
        return False

    def _play_back(self, job: KernelJob, residency: Residency) -> Generator[simpy.Event, Any, KernelStats]:
        """A rehearsed kernel is one flow at its mean rate, so other traffic still slows it, and it them."""
        if (rehearsal := self._rehearsals.get((job.program, residency))) is None:
            rehearsal = self._rehearsals[job.program, residency] = self.timer.rehearse(
                job.program, residency, self.chip
            )
        duration_us, stats, dram_cost, _ = rehearsal
        if job.detail:
            stats = replace(
                stats, instructions=rehearse(job.program, residency, self.chip, "exact", True).stats.instructions
            )
        start_us, delay_us = self.now_us, lead_us(job.program, 0, self.chip)
        if not stats.l2_bytes:
            yield self.env.timeout(duration_us)
            return stats
        nbytes = stats.l2_bytes / job.program.cores
        usage = ((L2, 1.0), (DRAM, stats.dram_bytes * dram_cost / stats.l2_bytes))[: 2 if stats.dram_bytes else 1]
        yield self.fabric.transfer(nbytes, nbytes / (duration_us - delay_us), usage, job.program.cores, delay_us)
        extra_us = self.now_us - start_us - duration_us
        return slowed(stats, extra_us, self.chip) if extra_us > 1e-6 else stats

    def _copy(self, job: CopyJob, record: TaskRecord) -> Process:
        direction, span = job.direction, job.source or job.destination
        grant = yield from self._acquire({direction: 1}, record)
        record.engine, record.nbytes = f"{direction}{grant[direction][0]}", span.nbytes if span else 0
        record.start_us = self.now_us
        if job.on_start:
            job.on_start()
        dram_share = self._copy_through_l2(job)
        usage: Usage = ((DRAM, dram_share),) if dram_share else ()
        path = (L2, 2.0) if direction == "d2d" else (H2D if direction == "h2d" else D2H, 1.0)
        price = copy_price(direction, job.pinned, self.chip)
        yield self.fabric.transfer(record.nbytes, price.bytes_per_us, (path, *usage), 1, price.latency_us)
        if job.on_end:
            job.on_end()
        self._pools.release(grant, record)

    def _collective(self, job: CollectiveJob, meeting: Meeting, record: TaskRecord) -> Process:
        """Engines are held only between the two meetings, so that ranks never wait for each other's."""
        assert self.port is not None
        system, task = self.port.system, RankTask(self.rank, record.index)
        program = lower(job.collective, system, self.chip, self.rank)
        expanding_us = record.issued_us + queue_gap_us(self.chip)
        if busy_us := expansion_us(program, system):
            expanding_us = max(expanding_us, self._expanded_us)
            self._expanded_us = expanding_us + busy_us
        yield self.env.timeout(queue_gap_us(self.chip))
        record.start_us, released_by = self.now_us, record.released_by
        if job.on_start:
            job.on_start()
        waited_for = yield from meeting.at("start", task)
        engine: Any = "vector" if program.vector_cores else "sdma"
        stats = CollectiveStats(job.collective, program.algorithm, engine, program.link_bytes, self.now_us, waited_for)
        grant = yield from self._acquire(engines_needed(program, system, self.chip), record)
        record.cube_cores, record.vector_cores = grant.get("cube", ()), grant.get("vector", ())
        record.collective, record.nbytes, record.released_by = stats, job.collective.nbytes, released_by
        self._copy_through_l2(job)
        yield from run_rounds(program, system, self.chip, self.fabric, self.fidelity == "exact", expanding_us)
        self._pools.release(grant, record)
        yield from meeting.at("end", task)
        if job.on_end:
            job.on_end()

    def _copy_through_l2(self, job: CopyJob | CollectiveJob) -> float:
        """DRAM bytes for each byte copied."""
        hit_shares, written_back = self._through_l2(job)
        return 1 - hit_shares[0] + written_back / max(1, job.source.nbytes) if job.source else 1.0


def _visit(job: KernelJob | CopyJob | CollectiveJob) -> Visit:
    if isinstance(job, KernelJob):
        return Visit(job.program.accesses, job.operands)
    return visit_of_copy(job.source, job.destination)


@lru_cache(maxsize=4096)
def _instruction_count(program: TileProgram, one_core_a_class: bool = False) -> int:
    bodies = (blocks for phase in program.phases for blocks in phase.blocks)
    return sum(
        times for blocks in bodies for _, times in instructions(blocks.body, 1 if one_core_a_class else blocks.count)
    )
