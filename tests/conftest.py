import json
import os
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

REPOSITORY = Path(__file__).resolve().parents[1]
AWKWARD_NAMES = [
    "<script>window.attacked = 1</script>",
    "=1+1",
    "<img src=x onerror=window.attacked=1>",
    "<b>$title</b> 层",
]


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def repository():
    return REPOSITORY


@pytest.fixture(scope="session")
def shared():
    """The folder of measurements and tools beside the checkout."""
    folder = REPOSITORY.parent / "shared"
    if not folder.is_dir():
        pytest.skip("there is no ../shared beside the checkout")
    return folder


@pytest.fixture(scope="session")
def environment():
    """For a child process that must import this checkout from any folder."""
    return {**os.environ, "PYTHONPATH": str(REPOSITORY)}


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs `npusim ARGUMENTS...` in this process, in `tmp_path`."""
    from npusim.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Finished(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def read_trace():
    """Checks a Chrome trace against the rules that Perfetto enforces; returns its slices by (process, lane)."""

    def nanoseconds(time_us):
        assert time_us >= 0 and abs(time_us * 1000 - round(time_us * 1000)) < 1e-3
        return round(time_us * 1000)

    def read(data):
        by_phase = defaultdict(list)
        for event in json.loads(data)["traceEvents"]:
            by_phase[event["ph"]].append(event)
        assert set(by_phase) <= set("MXsfC")
        names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in by_phase["M"] if e["name"].endswith("_name")}
        lanes = defaultdict(list)
        for event in by_phase["X"]:
            assert event["tid"] > 0 and event["dur"] > 0
            start = nanoseconds(event["ts"])
            lanes[event["pid"], event["tid"]].append((start, start + nanoseconds(event["dur"]), event))
        for slices in lanes.values():
            slices.sort(key=lambda item: item[:2])
            assert all(before[1] <= after[0] for before, after in pairwise(slices))
        starts, ends = ({event["id"]: event for event in by_phase[phase]} for phase in "sf")
        assert starts.keys() == ends.keys() and len(starts) == len(by_phase["s"]) == len(by_phase["f"])
        assert all(starts[number]["ts"] <= end["ts"] and end["bp"] == "e" for number, end in ends.items())
        for event in (*starts.values(), *ends.values()):
            assert any(start <= nanoseconds(event["ts"]) < end for start, end, _ in lanes[event["pid"], event["tid"]])
        assert all(isinstance(value, int | float) for event in by_phase["C"] for value in event["args"].values())
        return {(names[pid, None], names[pid, tid]): [item[2] for item in items] for (pid, tid), items in lanes.items()}

    return read


@pytest.fixture(scope="session")
def awkward_names():
    return AWKWARD_NAMES


@pytest.fixture(scope="session")
def dense_model():
    """Saves an ONNX chain of named matmuls, each followed by a Relu, with a free batch axis."""
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper, save

    def saved(path, names=AWKWARD_NAMES, width=256):
        nodes, weights, value = [], [], "x"
        for number, name in enumerate(names):
            weights.append(numpy_helper.from_array(np.full((width, width), number + 1, np.float32), f"w{number}"))
            nodes.append(helper.make_node("MatMul", [value, f"w{number}"], [f"p{number}"], name))
            nodes.append(helper.make_node("Relu", [f"p{number}"], [value := f"r{number}"], f"relu{number}"))
        ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width])] for name in ("x", value)]
        graph = helper.make_graph(nodes, "dense", *ends, weights)
        save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
        return path

    return saved
