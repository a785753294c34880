"""Where each tensor lived and for how long, and from that the memory in use over time."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.plan.plan import CollectiveTask, KernelTask, RankPlan, Region
from npusim.device.timeline import Timeline
from npusim.results.activity import finished, finished_kernels
from npusim.results.tables import MemoryRow, TensorRow


@dataclass(slots=True)
class _Usage:
    first_us: float = math.inf
    last_us: float = -math.inf
    reads: int = 0
    hits: float = 0.0
    producer: str | None = None


def tensor_rows(timeline: Timeline, plan: RankPlan) -> list[TensorRow]:
    usages = _usages(timeline, plan)
    rows: list[TensorRow] = []
    for tensor in plan.graph.tensors():
        address, usage = plan.addresses.get(tensor.name), usages[tensor.name]
        hit_share = usage.hits / usage.reads if usage.reads else None
        touched = usage.last_us >= 0
        rows.append(
            {
                "name": tensor.name,
                "shape": list(map(int, tensor.shape)),
                "dtype": str(tensor.dtype),
                "format": str(tensor.layout.format),
                "size_bytes": tensor.nbytes,
                "level": "on_chip" if address is None else "l2" if (hit_share or 0) >= 0.5 else "dram",
                "l2_hit_share": hit_share,
                "region": str(address.region) if address else None,
                "offset_bytes": address.offset if address else None,
                "producer": usage.producer,
                "first_us": usage.first_us if usage.first_us < math.inf else None,
                "last_us": usage.last_us if touched else None,
                "rank": plan.rank,
            }
        )
    return rows


def memory_rows(timeline: Timeline, plan: RankPlan, tensors: Sequence[TensorRow]) -> list[MemoryRow]:
    """An activation is in use from its kernel's start to its last reader's end; a workspace while its kernel runs."""
    spans = [
        (
            row["first_us"] or 0.0,
            row["last_us"] or 0.0,
            ("activations_bytes", row["offset_bytes"] or 0, row["size_bytes"]),
        )
        for row in tensors
        if row["region"] == Region.ACTIVATIONS and row["producer"] is not None
    ]
    for record, _, start_us, end_us in finished_kernels(timeline):
        if isinstance(record.tag, KernelTask) and (workspace := record.tag.workspace):
            spans.append((start_us, end_us, ("workspace_bytes", workspace.offset, workspace.nbytes)))
    changes = sorted([(start, 1, block) for start, _, block in spans] + [(end, -1, block) for _, end, block in spans])

    most = plan.memory
    in_use = {"activations_bytes": plan.region_bytes.get(Region.IO, 0), "workspace_bytes": 0}

    def sample(time_us: float) -> MemoryRow:
        return {
            "time_us": time_us,
            "weights_bytes": most.weights_bytes,
            "kv_cache_bytes": most.kv_cache_bytes,
            "activations_bytes": min(in_use["activations_bytes"], most.activations_bytes),
            "workspace_bytes": min(in_use["workspace_bytes"], most.workspace_bytes),
            "hccl_bytes": most.hccl_bytes,
            "rank": plan.rank,
        }

    samples = {0.0: sample(0.0)}
    holders: Counter[tuple[str, int, int]] = Counter()  # an in-place result shares its input's block
    for time_us, step, block in changes:
        holders[block] += step
        if holders[block] == max(step, 0):
            column, _, nbytes = block
            in_use[column] += step * nbytes
            samples[time_us] = sample(time_us)
    return list(samples.values())


def _usages(timeline: Timeline, plan: RankPlan) -> dict[str, _Usage]:
    usages: dict[str, _Usage] = defaultdict(_Usage)
    nodes = {node.name: node for node in plan.graph.nodes}
    for record, start_us, end_us in finished(timeline):
        if not isinstance(task := record.tag, KernelTask | CollectiveTask):
            continue
        for name, share in zip(task.inputs, record.stats.hit_shares if record.stats else ()):
            usages[name].reads += 1
            usages[name].hits += share
        written = [tensor.name for name in task.nodes for tensor in nodes.pop(name).outputs]
        for name in written:
            usages[name].producer = task.name
        for name in (*task.inputs, *written):
            usage = usages[name]
            usage.first_us, usage.last_us = min(usage.first_us, start_us), max(usage.last_us, end_us)
    # The nodes left over have no task: reading their results is reading their inputs.
    for node in reversed(nodes.values()):
        for source in (usages[tensor.name] for tensor in node.operands):
            for view in (usages[tensor.name] for tensor in node.outputs):
                source.first_us, source.last_us = min(source.first_us, view.first_us), max(source.last_us, view.last_us)
                source.reads += view.reads
                source.hits += view.hits
    return usages
