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
