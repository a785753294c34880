"""A device's host as a SimPy process: each method is a generator that takes the host's time, and the device runs on."""

from collections.abc import Hashable, Iterable

from npusim.device import Device, Process
from npusim.device.jobs import CopyJob, Job, RecordJob, WaitJob
from npusim.device.timeline import HostRecord, TaskRecord


class Host:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.costs = device.chip.host
        self.cache: set[Hashable] = set()
        """The launch cache: the calls whose tiling the host remembers."""

    def work(self, name: str, duration_us: float) -> Process:
        start_us = self.device.now_us
        yield self.device.env.timeout(duration_us)
        self.device.timeline.host.append(HostRecord(name, start_us, self.device.now_us))

    def prepare(self, name: str, key: Hashable | None, kernels: int = 1) -> Process:
        """Phase one: tile the kernels, unless the cache has the call. True if it has. None is never cached."""
        if key in self.cache:
            return True
        if kernels:
            yield from self.work(f"tile {name}", kernels * self.costs.tiling_us)
        if key is not None:
            self.cache.add(key)
        return False

    def launch(self, stream: int, job: Job) -> Process:
        """Phase two: one call into the driver for one job. Returns the task's record."""
        if isinstance(job, CopyJob):
            yield from self.work(f"copy {job.name}", self.costs.copy_launch_us)
        elif isinstance(job, RecordJob | WaitJob):
            verb = "record" if isinstance(job, RecordJob) else "wait for"
            yield from self.work(f"{verb} event {job.event}", self.costs.event_us)
        else:
            yield from self.work(f"launch {job.name}", self.costs.kernel_launch_us)
        return self.device.submit(stream, job)

    def launch_graph(self, name: str, jobs: Iterable[tuple[int, Job]]) -> Process:
        """One call into the driver for jobs that were prepared when their plan was loaded."""
        yield from self.work(f"launch {name}", self.costs.graph_launch_us)
        for stream, job in jobs:
            self.device.submit(stream, job)

    def wait_for(self, record: TaskRecord) -> Process:
        yield from self._block(f"wait for {record.name}", [record])

    def drain(self, stream: int | None = None) -> Process:
        """Block until a stream, or every stream, is empty."""
        yield from self._block("synchronize", [left[-1] for left in self.device.unfinished(stream)])

    def synchronize(self, stream: int | None = None) -> Process:
        yield from self.drain(stream)
        yield from self.work("synchronize", self.costs.synchronize_us)

    def _block(self, name: str, records: Iterable[TaskRecord]) -> Process:
        start_us = self.device.now_us
        for record in records:
            if record.end_us is None:
                yield self.device.ended(record)
        if self.device.now_us > start_us:
            self.device.timeline.host.append(HostRecord(name, start_us, self.device.now_us, waiting=True))
