"""What each compiler optimisation saves."""

import io
import json
import shlex
from contextlib import redirect_stdout
from typing import Any

from benchmarks.bench import RUN_FOLDER, Bench, Report, table
from npusim.cli import main

_RESNET, _BERT = "resnet50 --soc 310P3", "bert_base --soc 310P3"
_DECODE = "qwen3_0_6b --param phase=decode --param batch=8"
_RUN_SHAPE = ";".join(f"{name}:1,128" for name in ("input_ids", "attention_mask", "token_type_ids"))


def _off(*passes: str) -> str:
    return " ".join(f"--disable-pass {name}" for name in passes)


CASES = (
    ("Everything at level 3", _RESNET, "--opt-level 1"),
    ("Conv+BatchNorm fusion", "resnet50 --soc 950PR", _off("conv_bn_fusion")),
    ("UB fusion", _RESNET, _off("ub_fusion")),
    ("L2 fusion", f"{_RESNET} --param batch=32", _off("l2_fusion")),
    ("Attention fusion", "bert_base --param batch=8 --param seq_len=512", _off("attention_fusion")),
    ("Format propagation", _RESNET, _off("format_propagation")),
    ("TransData removal", _BERT, _off("transdata_removal")),
    ("TopK rewriting", "topk", _off("topk")),
    ("Copy removal", _DECODE, _off("input_copy_removal", "tensor_move_removal")),
    ("Static shapes", "bert_base", f'--param seq_len=16~512 --run-shape "{_RUN_SHAPE}"'),
)


def report(bench: Bench) -> Report:
    rows = []
    for name, model, without in CASES:
        runs = _run(bench, model), _run(bench, f"{model} {without}")
        kernels = ", ".join(str(len(result["kernels"])) for result in runs)
        fast, slow = (result["latency_us"] for result in runs)
        rows.append(
            [name, f"`{model}`", f"`{without}`", kernels, f"{fast:,.0f}", f"{slow:,.0f}", f"{1 - fast / slow:.1%}"]
        )
    figures = ">Kernels with, without|>With (µs)|>Without (µs)|>Saves"
    return Report(table(f"Optimisation|`npusim run ...`|Add this to go without|{figures}", rows))


def _run(bench: Bench, arguments: str) -> dict[str, Any]:
    """Through the command line, so that the table quotes the very flags that were run."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            main(["run", *shlex.split(arguments), "--json", "--out", str(bench.scratch / RUN_FOLDER)])
        except SystemExit as ending:
            if ending.code:
                raise
    return json.loads(printed.getvalue())
