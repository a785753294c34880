"""What everyday commands cost, in seconds and in yardsticks."""

import shlex

from benchmarks.bench import Bench, Command, Report, module, npusim_run
from benchmarks.costs import Budget, Costs

_RESNET, _BERT, _LARGE_BATCH = "ResNet-50 from ONNX, batch 1", "BERT-base", "The same at batch 256"
_FEW_DIES, _MANY_DIES = "`deepseek_v3` decode on 16 dies", "The same on 256 dies"
_EXPERTS = "deepseek_v3 --soc 910_9382 --ep --param phase=decode --param batch=16 --param quant=w8a8"
_VALUES_BUDGET = 15
"""Times onnxruntime."""


def report(bench: Bench) -> Report:
    resnet, bert, one = bench.resnet_file(), bench.model("bert_base"), resnet_arguments(bench)
    timed: dict[str, tuple[Command, Budget]] = {
        _RESNET: (npusim_run(one), Budget(1.4, 300)),
        _LARGE_BATCH: (npusim_run(resnet_arguments(bench, 256)), Budget(times=(1.5, _RESNET))),
        "The same at batch 1, with no bytecode on disk": (bench.without_bytecode(npusim_run(one)), Budget(1.4, 300)),
        "The same at batch 1, `--fidelity exact`": (npusim_run(f"{one} --fidelity exact"), Budget(4)),
        "The same at batch 1, `--partition cost`": (npusim_run(f"{one} --partition cost"), Budget(2, 300)),
        "1024³ GEMM": (npusim_run(gemm_arguments(1024)), Budget(1)),
        "16384³ GEMM": (npusim_run(gemm_arguments(16384)), Budget(1)),
        "`qwen3_32b`, 4,096-token prefill": (
            npusim_run("qwen3_32b --param seq_len=4096 --allow-oversize"),
            Budget(3, 500),
        ),
        "`llama3_70b` on 4 chips, 4,096-token prefill": (
            npusim_run("llama3_70b --tp 4 --param seq_len=4096"),
            Budget(3, 500),
        ),
        "`deepseek_v3`, one decode step": (
            npusim_run("deepseek_v3 --param phase=decode --allow-oversize"),
            Budget(2, 500),
        ),
        _FEW_DIES: (npusim_run(f"{_EXPERTS} --dp 16"), Budget(4, 600)),
        _MANY_DIES: (npusim_run(f"{_EXPERTS} --dp 256"), Budget(4, 600, (2, _FEW_DIES))),
        "`npusim --help`": (module("npusim", "--help"), Budget(0.2)),
    }
    spent = bench.least(
        {label: command for label, (command, _) in timed.items()}
        | {
            "yardstick": module("benchmarks.probes", "yardstick"),
            _BERT: npusim_run(bert),
            f"{_BERT} values": npusim_run(f"{bert} --values"),
            f"{_RESNET} values": npusim_run(f"{one} --values"),
        }
    )
    costs = Costs(float(spent["yardstick"].output))
    for label, (_, budget) in timed.items():
        costs.add(label, spent[label].cpu_s, spent[label].peak_mb, budget)
    point_s = bench.probe("sweep_point", resnet, f"{bench.resnet_input}:1,3,224,224")
    costs.add("One more sweep point of ResNet-50", point_s, None, Budget(0.2))
    for name, label, path in (("ResNet-50", _RESNET, resnet), (_BERT, _BERT, bert)):
        with_values, reference = spent[f"{label} values"], f"{name} in onnxruntime, for comparison"
        costs.add(reference, bench.probe("onnxruntime", path), None, Budget())
        extra_s, budget = with_values.cpu_s - spent[label].cpu_s, Budget(times=(_VALUES_BUDGET, reference))
        costs.add(f"Values for {name}, beyond timing", extra_s, with_values.peak_mb, budget)
    return costs.report()


def resnet_arguments(bench: Bench, batch: int = 1) -> str:
    return shlex.join([bench.resnet_file(), "--input-shape", f"{bench.resnet_input}:{batch},3,224,224"])


def gemm_arguments(size: int) -> str:
    return "gemm " + " ".join(f"--param {axis}={size}" for axis in "mnk")
