"""Which stream runs each step, and the fewest events that order them."""

from collections.abc import Sequence
from functools import cache

from compiler.errors import LimitError
from compiler.ir.program import TileProgram
from compiler.plan.steps import Step
from compiler.target import Chip
from compiler.timing.estimate import CostModel
from compiler.timing.l2 import Residency
from compiler.timing.schedule import Demand, Placed, Schedule, cores_held
from compiler.timing.traffic import Traffic

MAX_STREAMS = 256
_COLLECTIVE = Demand(0.0, 0.0, (0, 0, 0))
"""Its time hangs on the other ranks, so it does not steer the streams."""


def assign_streams(steps: Sequence[Step], compute_streams: int, chip: Chip) -> list[Step]:
    """Give each step a stream, and return the steps in the order in which the host should issue them.

    A partitioner's choice comes first, then a label, which has a stream to itself. Any other kernel goes to the
    compute stream on which it could start soonest, so a chain stays where it is and a branch moves aside.
    """
    fixed = _fixed_streams(steps, compute_streams)
    if compute_streams == 1 and not fixed:
        return list(steps)
    kept = chip.l2_surviving_share(sum(x.nbytes for x in {x for step in steps for x in step.reads if x.constant}))
    demand_of, schedule = cache(lambda program, hits: _demand(program, hits, chip)), Schedule(chip)
    ends: dict[Step, Placed] = {}
    start_us: dict[Step, float] = {}
    for step in steps:
        after = [ends[need] for need in step.needs]
        if step.subgraph is None:
            ends[step] = max(after, key=lambda placed: placed.end_us, default=Placed(0, 0.0))
            step.stream, start_us[step] = ends[step]
            continue
        hits = tuple(kept if x.constant else 1.0 for x in step.reads)
        demand = demand_of(step.kernel.program, hits) if step.kernel else _COLLECTIVE
        step.stream = fixed[step] if step in fixed else schedule.soonest_stream(compute_streams, demand, after)
        start_us[step] = schedule.start_us(step.stream, demand, after)
        ends[step] = schedule.place(step.stream, demand, after)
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


def _demand(program: TileProgram, hit_shares: tuple[float, ...], chip: Chip) -> Demand:
    """Tensors have no addresses yet, so activations are taken to hit L2, and weights if all of them fit."""
    hit_shares += (1.0,) * (len(program.accesses) - len(hit_shares))
    traffic = Traffic.of(program, Residency(hit_shares, 0.0), chip)
    return Demand(CostModel(chip).kernel_us(program, traffic), traffic.dram_us(chip), cores_held([program], chip))
