"""Which stream runs each step, and the fewest events that order them."""

from collections.abc import Sequence
from functools import cache

from compiler.errors import LimitError
from compiler.ir.program import Engine
from compiler.kernels.kernel import Kernel
from compiler.plan.steps import Step
from compiler.target import Chip

MAX_STREAMS = 256
# Rough weights that only steer the assignment. They are nominal, so that fitting a chip never changes a stream.
_START_US = 2.0
_AICPU_START_US = 50.0
_EVENT_US = 1.0


def assign_streams(steps: Sequence[Step], compute_streams: int, chip: Chip) -> list[Step]:
    """Give each step a stream, and return the steps in the order in which the host should issue them.

    A partitioner's choice comes first, then a label, which has a stream to itself. Any other kernel goes to the
    compute stream on which it could start soonest, so a chain stays where it is and a branch moves aside.
    """
    fixed = _fixed_streams(steps, compute_streams)
    if compute_streams == 1 and not fixed:
        return list(steps)
    weight = cache(lambda kernel: _weight_us(kernel, chip))
    free_us = [0.0] * max(compute_streams, max(fixed.values(), default=0) + 1)
    start_us: dict[Step, float] = {}
    end_us: dict[Step, float] = {}
    for step in steps:
        ready: dict[int, float] = {}
        for need in step.needs:
            ready[need.stream] = max(ready.get(need.stream, 0.0), end_us[need])

        def start_on(stream: int, ready: dict[int, float] = ready) -> float:
            return max([free_us[stream], *(time + _EVENT_US * (other != stream) for other, time in ready.items())])

        if step.kernel is None:
            step.stream = max(ready, key=ready.__getitem__, default=0)
        elif step in fixed:
            step.stream = fixed[step]
        else:  # leaving its inputs' streams also costs an event on the way back
            step.stream = min(range(compute_streams), key=lambda s: start_on(s) + _EVENT_US * (s not in ready))
        start_us[step] = start_on(step.stream)
        free_us[step.stream] = end_us[step] = start_us[step] + (weight(step.kernel) if step.kernel else 0.0)
    numbers = {stream: number for number, stream in enumerate(sorted({0, *(step.stream for step in steps)}))}
    if not any(step.subgraph and step.subgraph.stream is not None for step in steps):
        for step in steps:
            step.stream = numbers[step.stream]
    return sorted(steps, key=lambda step: (not step.writes and step.kernel is None, start_us[step]))


def place_events(steps: Sequence[Step]) -> None:
    """Fill in each step's `waits`, dropping every wait that stream order and the other waits already imply."""
    count = max((step.stream for step in steps), default=0) + 1
    clocks = [[0] * count for _ in range(count)]
    issued = {step: index for index, step in enumerate(steps)}
    for step in steps:
        clock = clocks[step.stream]
        for need in sorted(step.needs, key=issued.__getitem__, reverse=True):  # only a later one can imply another
            if need.position > clock[need.stream]:
                step.waits.append(need)
                clock[:] = map(max, clock, need.seen)
                clock[need.stream] = need.position
        step.seen = tuple(clock)
        step.position = clock[step.stream] = clock[step.stream] + 1


def _fixed_streams(steps: Sequence[Step], compute_streams: int) -> dict[Step, int]:
    fixed = {step: step.subgraph.stream for step in steps if step.subgraph and step.subgraph.stream is not None}
    first_free = max(compute_streams, max(fixed.values(), default=0) + 1)
    labels: dict[str, int] = {}
    for step in steps:
        if step.subgraph and step not in fixed:
            label = next((node.stream_label for node in step.subgraph.nodes if node.stream_label is not None), None)
            if label is not None:
                fixed[step] = labels.setdefault(label, first_free + len(labels))
    if not all(0 <= stream < MAX_STREAMS for stream in fixed.values()):
        raise LimitError(f"A plan can have {MAX_STREAMS} streams, numbered from 0. Use fewer stream labels.")
    return fixed


def _weight_us(kernel: Kernel, chip: Chip) -> float:
    nbytes = sum(access.read_bytes + access.written_bytes for access in kernel.program.accesses)
    start_us = _AICPU_START_US if kernel.engine is Engine.AI_CPU else _START_US
    return start_us + max(kernel.macs / chip.peak_macs_per_us(), nbytes / (chip.dram.bandwidth_gb_s * 1e3))
