"""A benchmark's energy. While a device works, it draws the power of its pool's typical prefill or decode step."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from compiler.timing.energy import Joules, summed
from npusim.serving.deployment import Deployment
from npusim.serving.server import Benchmark
from npusim.serving.steps import PARTS, StepSeries, typical_of

_ON_DEVICE = [number for number, part in enumerate(PARTS) if part != "host"]


def work_joules(deployment: Deployment, benchmark: Benchmark) -> Joules:
    """Of all chips, above what they draw when idle."""
    return summed(_of_kinds(deployment, benchmark)) if deployment.chip.energy.max_w else {}


def _of_kinds(deployment: Deployment, benchmark: Benchmark) -> Iterator[tuple[Joules, float]]:
    kinds = defaultdict[tuple[str, bool], list[StepSeries]](list)
    for steps in benchmark.history.steps:
        kinds[benchmark.replicas[steps.replica][0], bool(steps.prefilling)].append(steps)
    replicas = Counter(name for name, _ in benchmark.replicas)
    for (name, _), history in kinds.items():
        pool = deployment.pools[name]
        evidence, joules = pool.timer.model.outcome(typical_of(history).cost.batch)
        busy_us = sum(steps.part_us(part) for steps in history for part in _ON_DEVICE)
        chips_in_a_stage = pool.own_chips / replicas[name] / pool.layout.pp
        yield joules, chips_in_a_stage * busy_us / evidence.total_us
