"""The two phases of a launch, and what each costs the host. Plans and single ops both go through them."""

from collections.abc import Hashable, Iterable

from compiler.target import Chip
from npusim.device import Device
from npusim.device.jobs import CopyJob, Job, KernelJob, RecordJob
from npusim.device.timeline import TaskRecord


class Launcher:
    def __init__(self, device: Device, chip: Chip) -> None:
        self.device = device
        self.costs = chip.host
        self.cache: set[Hashable] = set()
        """The launch cache: the calls whose tiling the host remembers."""

    def prepare(self, name: str, key: Hashable | None, kernels: int = 1) -> bool:
        """Phase one: tile the kernels, unless the cache has the call. True if it has. None is never cached."""
        if key in self.cache:
            return True
        if kernels:
            self.device.host(f"tile {name}", kernels * self.costs.tiling_us)
        if key is not None:
            self.cache.add(key)
        return False

    def launch(self, stream: int, job: Job) -> TaskRecord:
        """Phase two: one call into the driver for one job."""
        if isinstance(job, KernelJob):
            self.device.host(f"launch {job.name}", self.costs.kernel_launch_us)
        elif isinstance(job, CopyJob):
            self.device.host(f"copy {job.name}", self.costs.copy_launch_us)
        else:
            verb = "record" if isinstance(job, RecordJob) else "wait for"
            self.device.host(f"{verb} event {job.event}", self.costs.event_us)
        return self.device.submit(stream, job)

    def launch_graph(self, name: str, jobs: Iterable[tuple[int, Job]]) -> list[TaskRecord]:
        """One call into the driver for jobs that were prepared when their plan was loaded."""
        self.device.host(f"launch {name}", self.costs.graph_launch_us)
        return [self.device.submit(stream, job) for stream, job in jobs]

    def synchronize(self, stream: int | None = None) -> None:
        self.device.synchronize(stream)
        self.device.host("synchronize", self.costs.synchronize_us)
