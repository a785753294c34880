"""How far `fast` is from `exact`. `python -m benchmarks.agreement` is `python -m benchmarks agreement`."""

import itertools
import statistics
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import npusim
from benchmarks.bench import Bench, Report, table

Cases = tuple[tuple[str, dict[str, Any]], ...]
"""Built-in workloads with their parameters."""

CHIPS = ("910B2", "310P3", "950PR")
_DECODE = {"phase": "decode", "layers": 2}
ONE_STREAM: Cases = (
    ("resnet50", {}),
    ("bert_base", {}),
    ("resnet50", {"batch": 16}),
    ("bert_base", {"batch": 8, "layers": 2}),
    ("mobilenet_v2", {}),
    ("mobilenet_v2", {"batch": 16}),
    ("vit_b_16", {"layers": 2}),
    ("unet", {}),
    ("qwen3_0_6b", {"seq_len": 1000, "layers": 2}),
    ("llama2_7b", _DECODE),
    ("qwen3_30b_a3b", _DECODE | {"batch": 16}),
)
FOUR_STREAMS: Cases = (
    ("googlenet", {}),
    ("googlenet", {"batch": 16}),
    ("resnet50", {}),
    ("squeezenet", {"batch": 8}),
    ("bert_base", {"layers": 2}),
    ("llama2_7b", _DECODE),
)
_NOTABLE = 0.05


class Gap(NamedTuple):
    where: str
    share: float
    """By which `fast` is longer than `exact`."""


def compare(model: str, params: dict[str, Any], chip: str, streams: int) -> tuple[Gap, list[Gap]]:
    """For the whole model, and for each kernel."""
    plan = npusim.compile(model, chip, params=params, streams=streams)
    fast, exact = npusim.simulate(plan), npusim.simulate(plan, fidelity="exact")
    flags = [f"--param {key}={value}" for key, value in params.items()] + [f"--streams {streams}"] * (streams > 1)
    command = " ".join([model, "--soc", chip, *flags])
    exact_us = {row["name"]: row["duration_us"] for row in exact.rows("kernels")}
    kernels = [
        Gap(f"{command}: {row['name']} ({row['type']})", row["duration_us"] / exact_us[row["name"]] - 1)
        for row in fast.rows("kernels")
    ]
    return Gap(command, fast.latency_us / exact.latency_us - 1), kernels


def report(bench: Bench) -> Report:
    rows, over, notable = [], [], []
    for label, cases, streams, limit in (("One stream", ONE_STREAM, 1, 0.02), ("Four streams", FOUR_STREAMS, 4, 0.03)):
        chosen = itertools.product(cases[:2] if bench.quick else cases, CHIPS)
        models, kernel_lists = zip(*(compare(model, params, chip, streams) for (model, params), chip in chosen))
        kernels = list(itertools.chain(*kernel_lists))
        worst = max(models, key=lambda gap: abs(gap.share))
        far = [gap for gap in kernels if abs(gap.share) > _NOTABLE]
        over += [gap for gap in models if abs(gap.share) > limit]
        notable += far if bench.kernels else []
        rows.append([f"{label}: whole models", *_spread(models), f"`{worst.where}`"])
        rows.append([f"{label}: each kernel", *_spread(kernels), f"over {_NOTABLE:.0%}: {len(far):,} of them"])
    faults, notes = ([f"{gap.share:+.1%} npusim run {gap.where}" for gap in gaps] for gaps in (over, notable))
    return Report(table("Compared|>Count|>Median gap|>Worst gap|Where", rows), faults, notes)


def _spread(gaps: Sequence[Gap]) -> list[str]:
    sizes = [abs(gap.share) for gap in gaps]
    return [f"{len(sizes):,}", f"{statistics.median(sizes):.2%}", f"{max(sizes):.1%}"]


if __name__ == "__main__":
    from benchmarks.__main__ import main

    main(["agreement", *sys.argv[1:]])
