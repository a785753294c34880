"""What `train` costs."""

from benchmarks.bench import Bench, Report
from benchmarks.costs import Budget, of_commands

_LARGE = "`train`: `llama3_70b` on 1,024 chips"
_STEP = "train llama3_70b --chips 1024 --tp 8 --pp 8 --num-layers-per-virtual-pipeline-stage 2"
_WORK = {
    _LARGE: (f"{_STEP} --global-batch-size 2048", Budget(4, 500)),
    "The same with ten times the micro-batches": (f"{_STEP} --global-batch-size 20480", Budget(times=(2, _LARGE))),
    "`train --search`: `qwen3_32b` on 64 chips": ("train qwen3_32b --chips 64 --search -j 0", Budget(30)),
}


def costs(bench: Bench) -> Report:
    return of_commands(bench, _WORK)
