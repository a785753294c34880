"""What `--partition cost` gains over `rules` on some built-in workloads, and which choices the gain comes from."""

import sys
from itertools import accumulate, pairwise
from operator import or_
from typing import Any

from benchmarks.bench import Bench, Report, table
from compiler.kernels import Lowering
from compiler.partition.cost import Moves
from compiler.target import load_chip
from compiler.timing.cost_file import coefficients_for
from compiler.timing.estimate import CostModel
from npusim.batch.points import Point, make_point
from npusim.batch.schedule import Pool, run_all
from npusim.batch.shipping import Parcel
from npusim.calibration.partition.subjects import Subject, latency_us, simulated
from npusim.options.settings import Settings

WORKLOADS: dict[str, tuple[str, dict[str, Any]]] = {
    "ResNet-50": ("resnet50", {}),
    "ResNet-50, batch 32": ("resnet50", {"batch": 32}),
    "GoogLeNet": ("googlenet", {}),
    "BERT-base": ("bert_base", {}),
    "Qwen3 0.6B, decode": ("qwen3_0_6b", {"phase": "decode"}),
}
CAUSES = {
    Moves.SHARE_TILES: "Sharing tiles",
    Moves.FEWER_CORES: "Fewer cores",
    Moves.SIDE_BY_SIDE: "Side by side",
    Moves.SHARE_LAUNCHES: "Sharing launches",
    Moves.STREAMS: "Streams",
}
BARRIERS_US = (0.75, 6.0)
"""No measurement gives a barrier's time. These are half and four times the presets' estimate."""


def latencies(workload: Point, parcel: Parcel) -> dict[str, list[float]]:
    """By the rules, then with one more kind of choice at a time; and the whole speed-up at each of `BARRIERS_US`."""
    subject, allowed = Subject.of(workload, parcel), list(accumulate(CAUSES, or_))
    chips = (load_chip(subject.chip, {"timing.barrier_us": barrier_us}) for barrier_us in BARRIERS_US)
    others = (_latencies(Subject(subject.graph, Lowering(each)), [Moves.ALL]) for each in chips)
    return {"steps": _latencies(subject, allowed), "speed_ups": [rules_us / cost_us for rules_us, cost_us in others]}


def _latencies(subject: Subject, allowed: list[Moves]) -> list[float]:
    model = CostModel(subject.chip, coefficients_for(subject.chip)[0])
    plans = [subject.flow.plan_by_rules, *(subject.by_cost(model, moves) for moves in allowed)]
    return [latency_us(simulated(plan)) for plan in plans]


def report(bench: Bench) -> Report:
    headers = ("Speed-up", f"With barriers of {BARRIERS_US[1]:g} to {BARRIERS_US[0]:g} µs", *CAUSES.values())
    rows = []
    for chip in map(load_chip, bench.chips or ["Ascend910B2", "Ascend310P3"]):
        points = [make_point(model, Settings.of(soc=chip, params=params)) for model, params in WORKLOADS.values()]
        outcomes = run_all(latencies, points, Pool(), shared=Parcel(()), description=chip.name)
        for name, outcome in zip(WORKLOADS, outcomes):
            if outcome.error:
                sys.exit(f"{name} fails on {chip.name}: {outcome.error}")
            times, (high, low) = outcome.value["steps"], outcome.value["speed_ups"]
            steps = [f"{before / after:.2f}" for before, after in pairwise(times)]
            rows.append([chip.name, name, f"**{times[0] / times[-1]:.2f}**", f"{low:.2f} to {high:.2f}", *steps])
    return Report(table("|>".join(["Chip|Workload", *headers]), rows))
