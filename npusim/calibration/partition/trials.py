"""Trying coefficients on one workload: whole plans against the simulator, and small graphs against their best."""

import random
from collections.abc import Mapping
from itertools import islice
from typing import Any

from msgspec.structs import replace

from compiler.plan.estimates import add_estimates
from compiler.target.chip import Timing
from compiler.timing.cost_file import coefficients_for
from compiler.timing.estimate import CostModel
from compiler.timing.formula import Coefficients
from npusim.batch.shipping import Parcel
from npusim.calibration.partition.small_graphs import every_partition, small_graphs
from npusim.calibration.partition.subjects import Subject, latency_us, simulated

_MOST_TRIED = 4


def trial(workload: Any, parcel: Parcel) -> dict[str, Any]:
    """`workload["models"]` holds coefficients by name. The plans are the rules' and the one that "after" chooses."""
    subject = Subject.of(workload, parcel)
    chip = subject.chip
    models = {name: CostModel(chip, Coefficients(**values)) for name, values in workload["models"].items()}
    plans = []
    for label, plan in (
        ("rules", subject.plan(subject.flow.by_rules)),
        ("cost", subject.by_cost(models["after"])),
    ):
        row: dict[str, Any] = {"partition": label, "simulated_us": latency_us(simulated(plan))}
        for name, model in models.items():
            add_estimates(plan, model)
            row[f"{name}_us"] = plan.estimated_us
        plans.append(row)
    wanted = workload["small_graphs"]
    candidates = islice(small_graphs(subject, random.Random(workload["name"])), wanted * _MOST_TRIED)
    solved = filter(None, (_solved(small, models) for small in candidates))
    return {"plans": plans, "small_graphs": list(islice(solved, wanted)), "cuts": _cuts(subject, workload)}


def _cuts(subject: Subject, workload: Mapping[str, Any]) -> dict[str, Any]:
    """How the written files change what `--partition cost` does. Both plans run on the chip as it is now."""
    earlier = replace(subject.chip, timing=Timing(**workload["earlier_timing"]))
    beliefs = (
        CostModel(earlier, coefficients_for(earlier)[0]),
        CostModel(subject.chip, Coefficients(**workload["written"])),
    )
    before, after = plans = [subject.by_cost(model) for model in beliefs]
    layers = {node.name: (node.layers or (node.name,))[-1] for node in subject.graph.nodes}
    ends = [dict.fromkeys(layers[task.nodes[-1]] for task in plan.kernel_tasks) for plan in plans]
    return {
        "before_us": latency_us(simulated(before)),
        "after_us": latency_us(simulated(after)),
        "added": [layer for layer in ends[1] if layer not in ends[0]],
        "removed": [layer for layer in ends[0] if layer not in ends[1]],
    }


def _solved(small: Subject, models: Mapping[str, CostModel]) -> dict[str, Any] | None:
    if (plans := every_partition(small, models["after"])) is None:
        return None
    times = [latency_us(simulated(plan)) for plan in plans]
    chosen = {f"{name}_us": latency_us(simulated(small.by_cost(each))) for name, each in models.items()}
    ops = "+".join(node.op for node in small.flow.nodes)
    return {"ops": ops, "partitions": len(times), "best_us": min(*times, *chosen.values()), **chosen}
