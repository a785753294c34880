"""What a job of pictures or video costs."""

from benchmarks.bench import Bench, Report
from benchmarks.costs import Budget, of_commands

_WORK = {
    "`hunyuan_video`: 50 steps of 720p and 129 frames on 8 chips": (
        "run hunyuan_video --ulysses-degree 8",
        Budget(4, 600),
    ),
    "`flux_dev`: 28 steps of 1024 x 1024": ("run flux_dev", Budget(4, 600)),
}


def costs(bench: Bench) -> Report:
    return of_commands(bench, _WORK)
