"""The quickest layout that fits. Workers take the choices that share their graphs together."""

from dataclasses import asdict

from compiler.errors import LimitError, OptionError
from npusim.batch.schedule import Pool, run_all
from npusim.training.framework import Framework
from npusim.training.job import Job
from npusim.training.options import Training
from npusim.training.space import Changes, Space
from npusim.training.step import Passes, simulate_step
from npusim.training.summary import TrainingSummary, summarise

_KEPT_SLOWNESS = 1.03
"""A pipeline is simulated if it may come this near the quickest that has the same graphs."""


def search(space: Space, framework: Framework, pool: Pool) -> list[tuple[Training, TrainingSummary]]:
    """The candidates, quickest first."""
    shapes = [shape for shape in space.shapes() if any(map(space.job, space.pipelines(shape)))]
    if not shapes:
        raise OptionError(f"No layout of these chips can run. {space.reason}")
    outcomes = run_all(_candidates, shapes, pool, shared=(space, framework), description="Layouts")
    found = [(Training(**values), summary) for outcome in outcomes for values, summary in outcome.value or ()]
    if not found and (error := next((outcome.error for outcome in outcomes if outcome.error), None)):
        raise OptionError(error)
    if not found:
        raise LimitError(
            f"{space.first.model.name} fits on {space.training.chips} chips in no layout, with any recomputation that "
            "you left open. Give more --chips."
        )
    return sorted(found, key=lambda own: own[1]["step_ms"])


def _candidates(shape: Changes, shared: tuple[Space, Framework]) -> list[tuple[Changes, TrainingSummary]]:
    space, framework = shared
    jobs = filter(None, map(space.fitting, space.pipelines(shape)))
    found: list[tuple[Changes, TrainingSummary]] = []
    for bound_us, job in sorted(((_least_us(job, framework), job) for job in jobs), key=lambda own: own[0]):
        if found and bound_us > _KEPT_SLOWNESS * min(summary["latency_us"] for _, summary in found):
            break
        found.append((asdict(job.training), summarise(simulate_step(job, framework), framework)))
    return found


def _least_us(job: Job, framework: Framework) -> float:
    """No stage starts before the first micro-batch has come through those before it."""
    passes = Passes.of(job, framework)
    return max(
        passes.total_us(job, stage) + sum(own.time_us for own in passes.forward[:stage]) for stage in range(job.mesh.pp)
    )
