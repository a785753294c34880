"""Which stream runs each action, and the fewest events that order them."""

from collections.abc import Callable, Sequence
from functools import cache

from compiler.errors import LimitError
from compiler.ir import Node
from compiler.ir.program import TileProgram
from compiler.plan.actions import Action
from compiler.target import Chip
from compiler.timing.estimate import CostModel
from compiler.timing.l2 import Residency
from compiler.timing.schedule import Demand, Placed, Schedule, cores_held
from compiler.timing.traffic import Traffic

MAX_STREAMS = 256


def assign_streams(
    actions: Sequence[Action], compute_streams: int, chip: Chip, link_us: Callable[[Node], float]
) -> list[Action]:
    """Give each action a stream, and return the actions in the order in which the host should issue them.

    A partitioner's choice comes first, then a label, which has a stream to itself. Any other kernel goes to the
    compute stream on which it could start soonest, so a chain stays where it is and a branch moves aside. A collective
    takes `link_us`, as if its peers were ready.
    """
    fixed = _fixed_streams(actions, compute_streams)
    if compute_streams == 1 and not fixed:
        return list(actions)
    kept = chip.l2_surviving_share(sum(x.nbytes for x in {x for action in actions for x in action.reads if x.constant}))
    demand_of, schedule = cache(lambda program, hits: _demand(program, hits, chip)), Schedule(chip)
    ends: dict[Action, Placed] = {}
    start_us: dict[Action, float] = {}
    for action in actions:
        after = [ends[need] for need in action.needs]
        if action.subgraph is None:
            ends[action] = max(after, key=lambda placed: placed.end_us, default=Placed(0, 0.0))
            action.stream, start_us[action] = ends[action]
            continue
        hits = tuple(kept if x.constant else 1.0 for x in action.reads)
        if action.kernel:
            demand = demand_of(action.kernel.program, hits)
        else:
            demand = Demand(link_us(action.subgraph.nodes[0]), 0.0, (0, 0, 0))
        action.stream = fixed[action] if action in fixed else schedule.soonest_stream(compute_streams, demand, after)
        start_us[action] = schedule.start_us(action.stream, demand, after)
        ends[action] = schedule.place(action.stream, demand, after)
    numbers = {stream: number for number, stream in enumerate(sorted({0, *(action.stream for action in actions)}))}
    if not any(action.subgraph and action.subgraph.stream is not None for action in actions):
        for action in actions:
            action.stream = numbers[action.stream]
    return sorted(actions, key=lambda action: (not action.writes and action.kernel is None, start_us[action]))


def place_events(actions: Sequence[Action]) -> None:
    """Fill in each action's `waits`, dropping every wait that stream order and the other waits already imply."""
    count = max((action.stream for action in actions), default=0) + 1
    clocks = [[0] * count for _ in range(count)]
    issued = {action: index for index, action in enumerate(actions)}
    for action in actions:
        clock = clocks[action.stream]
        for need in sorted(action.needs, key=issued.__getitem__, reverse=True):  # only a later one can imply another
            if need.position > clock[need.stream]:
                action.waits.append(need)
                clock[:] = map(max, clock, need.seen)
                clock[need.stream] = need.position
        action.seen = tuple(clock)
        action.position = clock[action.stream] = clock[action.stream] + 1


def _fixed_streams(actions: Sequence[Action], compute_streams: int) -> dict[Action, int]:
    fixed = {
        action: action.subgraph.stream for action in actions if action.subgraph and action.subgraph.stream is not None
    }
    first_free = max(compute_streams, max(fixed.values(), default=0) + 1)
    labels: dict[str, int] = {}
    for action in actions:
        if action.subgraph and action not in fixed:
            label = next((node.stream_label for node in action.subgraph.nodes if node.stream_label is not None), None)
            if label is not None:
                fixed[action] = labels.setdefault(label, first_free + len(labels))
    if not all(0 <= stream < MAX_STREAMS for stream in fixed.values()):
        raise LimitError(f"A plan can have {MAX_STREAMS} streams, numbered from 0. Use fewer stream labels.")
    return fixed


def _demand(program: TileProgram, hit_shares: tuple[float, ...], chip: Chip) -> Demand:
    """Tensors have no addresses yet, so activations are taken to hit L2, and weights if all of them fit."""
    hit_shares += (1.0,) * (len(program.accesses) - len(hit_shares))
    traffic = Traffic.of(program, Residency(hit_shares, 0.0), chip)
    return Demand(CostModel(chip).kernel_us(program, traffic), traffic.dram_us(chip), cores_held([program], chip))
