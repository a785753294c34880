"""A host that launches work and a device that runs it, as two clocks. It is the closed form of `npusim.host`."""

from dataclasses import dataclass


@dataclass(slots=True)
class Clocks:
    """When the host is next free, and when the device will have run all that was launched."""

    host_us: float = 0.0
    device_us: float = 0.0

    def work(self, host_us: float) -> None:
        self.host_us += host_us

    def wait(self) -> None:
        """The host blocks until the device is idle."""
        self.host_us = max(self.host_us, self.device_us)

    def launch(self, count: float, host_us: float, device_us: float) -> None:
        """So many launches, which take these times in all. Each kernel runs once it is launched and its turn comes."""
        if not count:
            return
        first_starts_us = max(self.device_us, self.host_us + host_us / count)
        self.host_us += host_us
        self.device_us = max(first_starts_us + device_us, self.host_us + device_us / count)

    def skip(self, time_us: float) -> None:
        """Further rounds of a loop that has settled."""
        self.host_us += time_us
        self.device_us += time_us
