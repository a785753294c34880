"""Shared bandwidth. Every transfer is a flow, and flows share a chip's L2, DRAM, PCIe and links max-min fairly."""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial

import simpy

from compiler.target import Chip
from compiler.timing.bandwidth import D2H, DRAM, H2D, L2, RESOURCES, Usage, capacities
from npusim.device.timeline import BandwidthSample

_SAME_MOMENT_US = 1e-9


class Flow:
    """`members` equal transfers that move together. Sizes and rates are each member's, in bytes and bytes per µs."""

    __slots__ = ("done", "limit", "members", "rate", "remaining", "usage")

    def __init__(self, nbytes: float, limit: float, usage: Usage, members: float, done: Callable[[], object]) -> None:
        self.remaining, self.limit, self.usage, self.members, self.done = nbytes, limit, usage, members, done
        self.rate = 0.0


class Fabric:
    """One SimPy timeout at a time stands for the next start or end of any flow."""

    def __init__(self, env: simpy.Environment, chip: Chip) -> None:
        self.env, self.capacities = env, list(capacities(chip))
        self.resources = {name: number for number, name in enumerate(RESOURCES)}
        self.samples: list[BandwidthSample] | None = None
        self._active: list[Flow] = []
        self._waiting: list[tuple[float, int, Flow]] = []
        self._started = 0
        self._updated_us = 0.0
        self._alarm_us = math.inf
        self._alarms = 0

    def link(self, name: str, gb_s: float) -> int:
        """The number by which flows use one of the chip's links. A link joins the resources on its first use."""
        if name not in self.resources:
            self.resources[name] = len(self.capacities)
            self.capacities.append(1000.0 * gb_s)
        return self.resources[name]

    def transfer(self, nbytes: float, limit: float, usage: Usage, members: float, delay_us: float) -> simpy.Event:
        """Start a flow after a delay. The event fires when it ends."""
        done = self.env.event()
        self.start(Flow(nbytes, limit, usage, members, done.succeed), self.env.now + delay_us)
        return done

    def start(self, flow: Flow, at_us: float) -> None:
        self._started += 1
        heapq.heappush(self._waiting, (at_us, self._started, flow))
        if at_us < self._alarm_us:
            self._set_alarm(at_us)

    def _set_alarm(self, at_us: float) -> None:
        self._alarm_us = at_us
        self._alarms += 1
        self.env.timeout(max(0.0, at_us - self.env.now)).callbacks.append(partial(self._wake, self._alarms))

    def _wake(self, alarm: int, _: object) -> None:
        if alarm != self._alarms:
            return
        now, waiting = self.env.now, self._waiting
        elapsed, self._updated_us = now - self._updated_us, now
        self._alarm_us = -math.inf  # flows that the callbacks below start are picked up in this same step
        moment = _SAME_MOMENT_US + now * 1e-14
        active: list[Flow] = []
        finished: list[Flow] = []
        for flow in self._active:
            flow.remaining -= flow.rate * elapsed
            (active if flow.remaining > flow.rate * moment else finished).append(flow)
        for flow in finished:
            flow.done()
        while waiting and waiting[0][0] <= now + moment:
            active.append(heapq.heappop(waiting)[2])
        self._active = active
        loads = share(active, self.capacities)
        if self.samples is not None:
            self._sample(now, loads)
        next_us = waiting[0][0] if waiting else math.inf
        for flow in active:
            if (end_us := now + flow.remaining / flow.rate) < next_us:
                next_us = end_us
        self._alarm_us = math.inf
        if next_us < math.inf:
            self._set_alarm(next_us)

    def _sample(self, now: float, loads: list[float]) -> None:
        assert self.samples is not None
        sample = BandwidthSample(now, loads[DRAM] / 1000, loads[L2] / 1000, loads[H2D] / 1000, loads[D2H] / 1000)
        if self.samples and self.samples[-1].time_us == now:
            self.samples.pop()
        if not self.samples or self.samples[-1][1:] != sample[1:]:
            self.samples.append(sample)


def share(flows: list[Flow], capacities: Sequence[float]) -> list[float]:
    """Set each flow's rate, and return each resource's load.

    Rates rise together. A flow stops rising at its own limit, or when a resource that it uses is full.
    """
    loads = [0.0] * len(capacities)
    for flow in flows:
        flow.rate = flow.limit
        for resource, amount in flow.usage:
            loads[resource] += flow.limit * flow.members * amount
    if all(map(float.__le__, loads, capacities)):
        return loads
    loads = [0.0] * len(capacities)
    rising = flows
    while rising:
        demands = [0.0] * len(capacities)
        for flow in rising:
            for resource, amount in flow.usage:
                demands[resource] += flow.members * amount
        level, full = min(
            (((capacities[r] - loads[r]) / demand, r) for r, demand in enumerate(demands) if demand),
            default=(math.inf, -1),
        )
        stopped = [flow for flow in rising if flow.limit <= level]
        stopped = stopped or [flow for flow in rising if any(resource == full for resource, _ in flow.usage)]
        for flow in stopped:
            flow.rate = min(flow.limit, level)
            for resource, amount in flow.usage:
                loads[resource] += flow.rate * flow.members * amount
        settled = set(stopped)
        rising = [flow for flow in rising if flow not in settled]
    return loads
