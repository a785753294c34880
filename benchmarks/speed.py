"""Everyday commands against their goals, in seconds and in yardsticks."""

import shlex
from typing import NamedTuple

from benchmarks.bench import Bench, Command, Cost, module, npusim_run, table, verdict

RESNET, GEMM = "ResNet-50 from ONNX, batch 1", "1024³ GEMM"
_LARGE_BATCH, _BERT = "The same at batch 256", "BERT-base"
_FEW_DIES, _MANY_DIES = "`deepseek_v3` decode on 16 dies", "The same on 256 dies"
_EXPERTS = "deepseek_v3 --soc 910_9382 --ep --param phase=decode --param batch=16 --param quant=w8a8"
_VALUES_GOAL = 15
"""Times onnxruntime."""


class Goal(NamedTuple):
    yardsticks: float
    peak_mb: float | None = None


class Measured(NamedTuple):
    yardstick_s: float
    costs: dict[str, Cost]
    markdown: str


def measure(bench: Bench, resnet: str, input_name: str) -> Measured:
    shape, bert = f"{input_name}:1,3,224,224", bench.model("bert_base")
    one = shlex.join([resnet, "--input-shape", shape])
    timed: dict[str, tuple[Command, Goal | None]] = {
        RESNET: (npusim_run(one), Goal(1.4, 300)),
        _LARGE_BATCH: (npusim_run(shlex.join([resnet, "--input-shape", f"{input_name}:256,3,224,224"])), None),
        "The same at batch 1, with no bytecode on disk": (bench.without_bytecode(npusim_run(one)), Goal(1.4, 300)),
        "The same at batch 1, `--fidelity exact`": (npusim_run(f"{one} --fidelity exact"), Goal(4)),
        GEMM: (npusim_run(_gemm(1024)), Goal(1)),
        "16384³ GEMM": (npusim_run(_gemm(16384)), Goal(1)),
        "`qwen3_32b`, 4,096-token prefill": (
            npusim_run("qwen3_32b --param seq_len=4096 --allow-oversize"),
            Goal(3, 500),
        ),
        "`deepseek_v3`, one decode step": (
            npusim_run("deepseek_v3 --param phase=decode --allow-oversize"),
            Goal(2, 500),
        ),
        _FEW_DIES: (npusim_run(f"{_EXPERTS} --dp 16"), Goal(4, 600)),
        _MANY_DIES: (npusim_run(f"{_EXPERTS} --dp 256"), Goal(4, 600)),
        "`npusim --help`": (module("npusim", "--help"), Goal(0.2)),
    }
    commands = {label: command for label, (command, _) in timed.items()} | {
        "yardstick": module("benchmarks.probes", "yardstick"),
        _BERT: npusim_run(bert),
        f"{_BERT} values": npusim_run(f"{bert} --values"),
        f"{RESNET} values": npusim_run(f"{one} --values"),
    }
    costs = bench.least(commands)
    yardstick_s = float(costs["yardstick"].output)

    def row(label: str, cpu_s: float, peak_mb: float | None, goal: str, met: bool) -> list[str]:
        peak = f"{peak_mb:.0f}" if peak_mb else ""
        return [label, f"{cpu_s:.2f}", f"{cpu_s / yardstick_s:.2f}", peak, goal, verdict(met)]

    def against(label: str, cpu_s: float, peak_mb: float | None, goal: Goal) -> list[str]:
        text, met = f"{goal.yardsticks:g} Y", cpu_s <= goal.yardsticks * yardstick_s
        if goal.peak_mb and peak_mb:
            text, met = f"{text} and {goal.peak_mb} MB", met and peak_mb <= goal.peak_mb
        return row(label, cpu_s, peak_mb, text, met)

    rows = []
    for label, (_, goal) in timed.items():
        cpu_s, peak_mb, _ = costs[label]
        if goal:
            rows.append(against(label, cpu_s, peak_mb, goal))
        else:
            ratio = cpu_s / costs[RESNET].cpu_s
            rows.append(row(label, cpu_s, peak_mb, f"1.5× batch 1; it is {ratio:.2f}×", ratio <= 1.5))
    ratio = costs[_MANY_DIES].cpu_s / costs[_FEW_DIES].cpu_s
    rows.append(row("256 dies against 16", costs[_MANY_DIES].cpu_s, None, f"2×; it is {ratio:.2f}×", ratio <= 2))
    point_s = bench.probe("sweep_point", resnet, shape)
    rows.append(against("One more sweep point of ResNet-50", point_s, None, Goal(0.2)))
    for name, label, path in (("ResNet-50", RESNET, resnet), (_BERT, _BERT, bert)):
        with_values, reference_s = costs[f"{label} values"], bench.probe("onnxruntime", path)
        extra_s = with_values.cpu_s - costs[label].cpu_s
        text = f"{_VALUES_GOAL}× onnxruntime's {reference_s:.2f} s; it is {extra_s / reference_s:.1f}×"
        met = extra_s <= _VALUES_GOAL * reference_s
        rows.append(row(f"Values for {name}, beyond timing", extra_s, with_values.peak_mb, text, met))
    return Measured(yardstick_s, costs, table("Work|>CPU (s)|>In Y|>Peak (MB)|At most|Met", rows))


def _gemm(size: int) -> str:
    return "gemm " + " ".join(f"--param {axis}={size}" for axis in "mnk")
