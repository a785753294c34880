"""Other simulators on the same work, each installed from PyPI into a virtual environment of its own."""

import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import Bench, Report, module, npusim_run, table
from benchmarks.speed import gemm_arguments, resnet_arguments

LEAST_SPEED_UP = 50
"""Over SCALE-Sim."""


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


def report(bench: Bench) -> Report:
    work = {"1024³ GEMM": (bench.model("gemm", 1024), gemm_arguments(1024))}
    if bench.peers_on_resnet:
        work["ResNet-50"] = bench.resnet_file(), resnet_arguments(bench)
    rows, faults = [], []
    for label, (path, arguments) in work.items():
        ours = bench.least({label: npusim_run(arguments)})[label]
        folder = f"{Path(path).stem}_for_peers"
        bench.run(module("benchmarks.peer_inputs", path, folder))
        for peer in (SCALESIM, ZIGZAG):
            cost = bench.run([_python(bench, peer), "-c", f"import os; os.chdir({folder!r}){peer.program}"])
            ratio = cost.cpu_s / ours.cpu_s
            rows.append([label, peer.name, f"{cost.cpu_s:,.1f}", f"{cost.peak_mb:,.0f}", f"{ratio:,.0f}×"])
            if peer is SCALESIM and ratio < LEAST_SPEED_UP:
                faults.append(f"{label}: npusim is less than {LEAST_SPEED_UP} times as fast as {peer.name}.")
    return Report(table("Work|Simulator|>CPU (s)|>Peak (MB)|>npusim is faster by", rows), faults)


def _python(bench: Bench, peer: Peer) -> Path:
    home = bench.scratch / peer.name.replace(" ", "-")
    python, installed = home / "bin" / "python", home / "installed"
    if not installed.exists():
        bench.run([sys.executable, "-m", "venv", home])
        bench.run([python, "-m", "pip", "install", "--quiet", *peer.requirements])
        installed.touch()
    return python
