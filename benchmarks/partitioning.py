"""What `--partition cost` gains over `rules` on the built-in suites, and which of its choices the gain comes from.

python benchmarks/partitioning.py [CHIP...] prints the tables of docs/partitioning.md.
"""

import sys
from itertools import accumulate
from operator import or_
from statistics import geometric_mean
from typing import Any

from compiler.partition.cost import Moves
from compiler.target import Chip, load_chip
from compiler.timing.cost_file import coefficients_for
from compiler.timing.estimate import CostModel
from npusim.batch import Pool, run_all
from npusim.calibration.partition.subjects import Subject, latency_us, simulated
from workloads.suites import SUITES, load_suite

CAUSES = {
    Moves.SHARE_TILES: "Sharing tiles",
    Moves.FEWER_CORES: "Fewer cores",
    Moves.SIDE_BY_SIDE: "Side by side",
    Moves.SHARE_LAUNCHES: "Sharing launches",
    Moves.STREAMS: "Streams",
}


def latencies(workload: dict[str, Any], chip: Chip) -> list[float]:
    """By the rules, then with one more kind of choice at a time. Above batch 1, only the first and the last."""
    subject, model = Subject.of(workload, chip), CostModel(chip, coefficients_for(chip)[0])
    allowed = list(accumulate(CAUSES, or_)) if at_batch_1(workload) else [Moves.ALL]
    plans = [subject.plan(subject.flow.by_rules), *(subject.by_cost(model, moves) for moves in allowed)]
    return [latency_us(simulated(plan)) for plan in plans]


def at_batch_1(workload: dict[str, Any]) -> bool:
    from workloads import WORKLOADS

    return {**WORKLOADS[workload["model"]].defaults, **workload["params"]}.get("batch", 1) == 1


def main() -> None:
    workloads = [entry._asdict() | {"suite": suite} for suite in SUITES for entry in load_suite(suite).entries]
    print(f"| Chip | Suite, at batch 1 | Speed-up | {' | '.join(CAUSES.values())} |\n{'|---' * (3 + len(CAUSES))}|")
    notes = []
    for chip in map(load_chip, sys.argv[1:] or ["Ascend910B2", "Ascend310P3"]):
        outcomes = run_all(latencies, workloads, Pool(), shared=chip, description=chip.name)
        results = [(workload, outcome.value) for workload, outcome in zip(workloads, outcomes) if not outcome.error]
        notes += [f"{w['name']} failed: {outcome.error}" for w, outcome in zip(workloads, outcomes) if outcome.error]
        for suite in (*SUITES, "all"):
            rows = [times for each, times in results if at_batch_1(each) and suite in (each["suite"], "all")]
            steps = [geometric_mean(times[at] / times[at + 1] for times in rows) for at in range(len(CAUSES))]
            total = geometric_mean(times[0] / times[-1] for times in rows)
            print(f"| {chip.name} | {suite} | **{total:.2f}** | {' | '.join(f'{step:.2f}' for step in steps)} |")
        worst, times = max(results, key=lambda result: result[1][-1] / result[1][0])
        notes.append(f"{chip.name}, the worst of {len(results)}: {worst['name']}, {times[-1] / times[0] - 1:+.2%} time")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
