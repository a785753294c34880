"""Trying coefficients on one workload: whole plans against the simulator, and small graphs against their best."""

import random
from collections.abc import Mapping
from itertools import islice
from typing import Any

from compiler.plan.estimates import add_estimates
from compiler.target import Chip
from compiler.timing.estimate import CostModel
from compiler.timing.formula import Coefficients
from npusim.calibration.partition.small_graphs import every_partition, small_graphs
from npusim.calibration.partition.subjects import Subject, latency_us, simulated

_MOST_TRIED = 4


def trial(workload: Mapping[str, Any], chip: Chip) -> dict[str, Any]:
    """`workload["models"]` holds coefficients by name. The plans are the rules' and the one that "after" chooses."""
    subject = Subject.of(workload, chip)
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
    return {"plans": plans, "small_graphs": list(islice(solved, wanted))}


def _solved(small: Subject, models: Mapping[str, CostModel]) -> dict[str, Any] | None:
    if (plans := every_partition(small, models["after"])) is None:
        return None
    times = [latency_us(simulated(plan)) for plan in plans]
    chosen = {f"{name}_us": latency_us(simulated(small.by_cost(each))) for name, each in models.items()}
    ops = "+".join(node.op for node in small.flow.nodes)
    return {"ops": ops, "partitions": len(times), "best_us": min(*times, *chosen.values()), **chosen}
