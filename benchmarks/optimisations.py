"""What each compiler optimisation saves, as the Markdown table of docs/optimisations.md.

Run from the repository's root: python benchmarks/optimisations.py
"""

import json
import shlex
import subprocess
import sys
import tempfile
from typing import Any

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


def run(arguments: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "npusim", "run", *shlex.split(arguments), "--json", "--out", f"{folder}/run"]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def table() -> str:
    lines = [
        "| Optimisation | `npusim run ...` | Add this to go without | Kernels with, without |"
        " With (µs) | Without (µs) | Saves |",
        "|---|---|---|--:|--:|--:|--:|",
    ]
    for name, model, without in CASES:
        runs = run(model), run(f"{model} {without}")
        kernels = ", ".join(str(len(result["kernels"])) for result in runs)
        fast, slow = (result["latency_us"] for result in runs)
        lines.append(
            f"| {name} | `{model}` | `{without}` | {kernels} | {fast:,.0f} | {slow:,.0f} | {1 - fast / slow:.1%} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
