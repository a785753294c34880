"""What --check-precision costs, as a multiple of a run with values."""

import time
from typing import Any

import numpy as np

import npusim
from benchmarks.bench import Bench, Report, table
from npusim import ge
from npusim.device.timer import SHARED_TIMER

ROWS, WIDTH, LAYERS = 256, 512, 20
CHECK_LIMIT, SEARCH_LIMIT = 3, 15
_FAULTS = {
    "sound": lambda x: ge.Neg(ge.Abs(x)),
    "overflowing": lambda x: ge.Log(ge.Exp(x * 60.0)),
    "cancelling": lambda x: x + 3000.0 - 3000.0,
}


def _chain(fault: str) -> ge.Graph:
    """Matmuls and Tanh in turn, with the fault in the middle."""
    with ge.Graph() as graph:
        x, reach = graph.input("x", (ROWS, WIDTH), "fp32"), float(np.sqrt(6 / WIDTH))
        for pair in range(LAYERS // 2):
            weight = graph.weight((WIDTH, WIDTH), "fp32", values=(-reach, reach))
            x = _FAULTS[fault](x) if pair == LAYERS // 4 else ge.Tanh(x @ weight)
        graph.output(x)
    return graph


def _cpu_s(model: Any, check: bool, rounds: int) -> tuple[float, npusim.Result]:
    """Of the simulation alone, which is the stricter measure."""
    plan, times = npusim.compile(model, "310P3", precision="fp16", check_precision=check), []
    for _ in range(rounds):
        SHARED_TIMER.rehearse.cache_clear()
        start = time.process_time()
        result = npusim.simulate(plan, values=True)
        times.append(time.process_time() - start)
    return min(times), result


def report(bench: Bench) -> Report:
    rows, faults = [], []
    for label, model in {"ResNet-50": "resnet50", **{f"{LAYERS} layers, {f}": _chain(f) for f in _FAULTS}}.items():
        (plain_s, _), (checked_s, result) = (_cpu_s(model, check, bench.rounds) for check in (False, True))
        kept, ratio = len(result.summary["keep_dtype"] or ()), checked_s / plain_s
        rows.append([label, str(kept), f"{plain_s:.2f}", f"{ratio:.1f}×"])
        if ratio > (limit := SEARCH_LIMIT if kept else CHECK_LIMIT):
            faults.append(f"{label}: {ratio:.1f}× is over its budget of {limit}×.")
    return Report(table("Model|>Layers kept|>Values, CPU (s)|>With the check", rows), faults)
