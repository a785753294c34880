"""One rank's plan for a part of a model, run by itself. At each collective it finds its peers ready."""

from collections.abc import Sequence
from functools import lru_cache

import simpy

from compiler.kernels import Lowering
from compiler.plan.plan import CopyTask, RankPlan, Region, Task
from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.l2 import Span
from compiler.timing.overheads import queued_us
from npusim.device import Cluster, Device, Process
from npusim.device.jobs import CopyJob, Job
from npusim.device.timeline import TaskRecord
from npusim.host.jobs import make_job, region_bases, tensor_spans

_MOST_EARLIER_LAYERS = 4


def run_alone(plan: RankPlan, system: System, chips: int, fits_in_l2: bool = False) -> list[TaskRecord]:
    """L2 starts as earlier layers leave it, which have the same activations, and other weights and state."""
    cluster = Cluster(simpy.Environment(), plan.chip, system, [range(chips)])
    (device,), bases = cluster.devices, region_bases(plan)
    spans = tensor_spans(plan, bases)
    own = {name for name, place in plan.addresses.items() if place.region in (Region.WEIGHTS, Region.STATE)}
    own_bytes = max(1, sum(plan.region_bytes.get(region, 0) for region in (Region.WEIGHTS, Region.STATE)))
    tasks = [task for task in plan.tasks if not isinstance(task, CopyTask)]
    for earlier in range(1, 2 + min(_MOST_EARLIER_LAYERS, int(plan.chip.l2_capacity_bytes / own_bytes))):
        shift = 0 if fits_in_l2 else earlier * 2**48
        moved = spans | {name: Span(spans[name].address + shift, spans[name].nbytes) for name in own}
        device.warm(make_job(task, moved, bases) for task in tasks)
    fresh = [spans[name] for name, x in plan.graph.inputs.items() if not x.is_state]
    device.warm(CopyJob("", span, span) for span in fresh)  # the layer before has just written them
    cluster.run(_whole(device, [(task, make_job(task, spans, bases)) for task in tasks]))
    return device.timeline.tasks


def timed(records: Sequence[TaskRecord], chip: Chip) -> list[tuple[TaskRecord, float]]:
    """Kernels and collectives, each with the gap before it."""
    working = (each for each in records if each.kind in ("kernel", "collective"))
    return [(each, queued_us((each.end_us or 0) - (each.start_us or 0), chip)) for each in working]


@lru_cache(4)
def shared_lowering(chip: Chip) -> Lowering:
    """Layouts of one model have many kernels in common."""
    return Lowering(chip)


def _whole(device: Device, jobs: Sequence[tuple[Task, Job]]) -> Process:
    records = [device.submit(task.stream, job) for task, job in jobs]
    for record in records:
        if record.end_us is None:
            yield device.ended(record)
