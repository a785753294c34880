"""Other simulators on the same work, each installed from PyPI into a virtual environment of its own."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import Bench, Cost, module, table, verdict

LEAST_SPEED_UP = 50
"""Over SCALE-Sim, on the GEMM."""


class Peer(NamedTuple):
    name: str
    requirements: tuple[str, ...]
    program: str
    """Run with the folder from `benchmarks.peer_inputs` as its working directory."""


SCALESIM = Peer(
    "SCALE-Sim 3.0.0",
    ("scalesim==3.0.0", "numpy<2.4"),
    """
from scalesim.scale_sim import scalesim
files = {"config": "scalesim.cfg", "topology": "topology.csv", "layout": "layout.csv"}
scalesim(save_disk_space=True, verbose=False, **files).run_scale(top_path="scalesim")
""",
)
ZIGZAG = Peer(
    "ZigZag 3.10.0",
    ("zigzag-dse==3.10.0",),
    """
from importlib.resources import files
from zigzag.api import get_hardware_performance_zigzag
chip, mapping = (str(files("zigzag") / "inputs" / kind / "ascend_like.yaml") for kind in ("hardware", "mapping"))
get_hardware_performance_zigzag("model.onnx", chip, mapping, dump_folder="zigzag", loma_show_progress_bar=False)
""",
)


def report(bench: Bench, work: Mapping[str, tuple[str, Cost]]) -> str:
    """`work` gives, by label, an ONNX file and what npusim took for the same work. The first is the GEMM."""
    rows: list[list[str]] = []
    for label, (path, ours) in work.items():
        folder = f"{Path(path).stem}_for_peers"
        bench.run(module("benchmarks.peer_inputs", path, folder))
        for peer in (SCALESIM, ZIGZAG):
            cost = bench.run([_python(bench, peer), "-c", f"import os; os.chdir({folder!r}){peer.program}"])
            ratio = cost.cpu_s / ours.cpu_s
            goal = ["", ""] if rows else [f"{LEAST_SPEED_UP}×", verdict(ratio >= LEAST_SPEED_UP)]
            rows.append([label, peer.name, f"{cost.cpu_s:,.1f}", f"{cost.peak_mb:,.0f}", f"{ratio:,.0f}×", *goal])
    return table("Work|Simulator|>CPU (s)|>Peak (MB)|>npusim is faster by|>Goal|Met", rows)


def _python(bench: Bench, peer: Peer) -> Path:
    home = bench.scratch / peer.name.replace(" ", "-")
    python, installed = home / "bin" / "python", home / "installed"
    if not installed.exists():
        bench.run([sys.executable, "-m", "venv", home])
        bench.run([python, "-m", "pip", "install", "--quiet", *peer.requirements])
        installed.touch()
    return python
