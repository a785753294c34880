import random
from itertools import pairwise

import numpy as np
import pytest
import simpy

import npusim
from compiler.target import load_chip
from compiler.timing.l2 import Span
from npusim import ge
from npusim.device import Cluster
from npusim.device.jobs import CopyJob, KernelJob, RecordJob, WaitJob
from npusim.host.host import Host
from npusim.results.attribution import by_cause, slowest_layers
from npusim.results.path import critical_path
from npusim.results.schema import CAUSE_COLUMNS, PATH_COLUMNS, TABLES
from npusim.runs.result import result_of
from npusim.runtime import Session
from tests.analysis.runs import run_model


def assert_accounted_for(result):
    steps = result.rows("critical_path")
    assert all(before["end_us"] == pytest.approx(after["start_us"]) for before, after in pairwise(steps))
    for step in steps:
        times = [step[column] for column in PATH_COLUMNS.values()]
        assert min(times) >= 0 and sum(times) == pytest.approx(step["end_us"] - step["start_us"])
    assert steps[-1]["end_us"] - steps[0]["start_us"] == pytest.approx(result.end_to_end_us)
    assert sum(result.attribution.values()) == pytest.approx(result.latency_us)
    assert sum(row["critical_us"] for row in result.rows("layers")) == pytest.approx(result.latency_us)


def test_a_path_worked_out_by_hand():
    """Stream 0 runs `a`, then `side`. Stream 1 waits for `a` and runs `b`. The host is late in launching `c`."""

    def task(number, name, kind, issued, start, end, call, released_by=None, event_record=None):
        times = {"issued_us": issued, "start_us": start, "end_us": end}
        links = {"host_call": call, "released_by": released_by, "event_record": event_record, "rank": 0}
        return {"task": number, "name": name, "kind": kind, **times, **links}

    def kernel(number, **causes):
        times = {column: causes.get(cause, 0) for cause, column in CAUSE_COLUMNS.items()}
        return {"task": number, "start_us": tasks[number]["start_us"], **times}

    calls = [("launch", 0, 2, False), ("wait for b", 2, 34, True), ("launch c", 34, 40, False)]
    host = [dict(zip(TABLES["host"], (number, *call, 0))) for number, call in enumerate(calls)]
    tasks = [
        task(0, "a", "kernel", 2, 3, 13, 0),
        task(1, "record", "record", 2, 13, 13, 0, released_by=0),
        task(2, "side", "kernel", 2, 14, 30, 0, released_by=1),
        task(3, "wait", "wait", 2, 2, 15, 0, released_by=1, event_record=1),
        task(4, "b", "kernel", 2, 16, 34, 0, released_by=3),
        task(5, "c", "kernel", 40, 41, 45, 2),
    ]
    kernels = [kernel(0, cube=7, launch=3), kernel(2, scalar=16), kernel(4, dram=18), kernel(5, vector=4)]
    path = critical_path(kernels, tasks, host)
    assert [step.name for step in path.latency if step.kind != "gap"] == ["a", "wait", "b", "launch c", "c"]
    spent = {cause: time_us for cause, time_us in by_cause(path.latency).items() if time_us}
    assert spent == {"cube": 7, "launch": 3 + 1 + 1, "event_wait": 2, "dram": 18, "host": 6, "vector": 4}
    assert [(step.kind, step.end_us) for step in path.before] == [("host", 2), ("gap", 3)]


@pytest.mark.parametrize(
    ("bound", "model", "settings"),
    [
        ("cube", "gemm", {"params": {"m": 4096, "n": 4096, "k": 4096}}),
        ("dram", "gemm", {"params": {"m": 1, "n": 32768, "k": 16384}}),
        ("dram", "elementwise", {"params": {"rows": 32768, "columns": 8192}}),
        (
            "host",
            "squeezenet",
            {"params": {"image_size": 64}, "launch": "eager", "overrides": {"host.kernel_launch_us": 50}},
        ),
        ("aicpu", "topk", {"params": {"dtype": "int32"}}),
    ],
)
def test_a_workload_built_to_be_bound_is_diagnosed_so(bound, model, settings):
    _, result = run_model(model, settings)
    assert_accounted_for(result)
    assert result.summary["bound"] == next(iter(result.attribution)) == bound
    assert result.attribution[bound] > 0.6 * result.latency_us


@pytest.mark.parametrize("settings", [{"streams": 4}, {"streams": 3, "launch": "eager"}, {"soc": "310P3"}], ids=str)
def test_causes_sum_to_the_latency(settings):
    assert_accounted_for(run_model("googlenet", {"params": {"image_size": 64}, **settings})[1])


@pytest.mark.parametrize("seed", range(25))
def test_any_mix_of_streams_copies_and_waits_is_accounted_for(seed):
    chance, chip = random.Random(seed), load_chip()
    cluster, records, events = Cluster(simpy.Environment(), chip), [], 0
    (device,) = cluster.devices
    host = Host(device)
    program = (
        npusim.compile("elementwise", params={"rows": 8 << seed % 8, "columns": 512}).kernel_tasks[0].kernel.program
    )
    operands = tuple(Span(number << 24, 1 << 22) for number in range(len(program.accesses)))
    for action in ["kernel", *chance.choices(["kernel", "kernel", "copy", "record", "wait", "host", "block"], k=40)]:
        stream = chance.randrange(3)
        if action == "host":
            cluster.run(host.work("work", chance.choice([0, 1, 20])))
        elif action == "block":
            cluster.run(host.wait_for(chance.choice(records)))
        elif action == "kernel":
            records.append(device.submit(stream, KernelJob("kernel", program, operands)))
        elif action == "copy":
            ends = chance.choice([(None, operands[0]), (operands[0], None), operands[:2]])
            records.append(device.submit(stream, CopyJob("copy", *ends)))
        elif action == "record" or not events:
            records.append(device.submit(stream, RecordJob(events := events + 1)))
        else:
            records.append(device.submit(stream, WaitJob(chance.randint(1, events))))
    cluster.run(host.drain())
    assert_accounted_for(result_of(device.timeline, chip))


def test_a_session_charges_the_hosts_own_work_to_the_host():
    session = Session()
    x, stream = session.device_tensor(np.ones(64, np.float32)), session.stream()
    for _ in range(2):
        executor = session.executor()
        executor.op("Neg", x, out=x)
        executor.run(stream)
        stream.synchronize()
        session.host_work("think", 5000)
    result = session.result()
    assert_accounted_for(result)
    assert 5000 < result.attribution["host"] < 5500


def test_padding_separates_a_busy_cube_from_useful_work():
    summary = run_model("gemm", {"params": {"m": 1, "n": 4096, "k": 4096}})[1].summary
    assert summary["issued_macs"] >= 16 * summary["macs"] == 16 * 4096**2
    assert summary["cube_busy_share"] > 15 * summary["cube_utilisation"]


def test_time_goes_to_the_users_own_layers():
    with ge.Graph("two") as graph:
        x = graph.input("x", (2048, 64))
        for name, depth, width in (("narrow", 64, 1024), ("wide", 1024, 8192)):
            with graph.scope(name):
                x = ge.Relu(x @ graph.weight((depth, width)))
        graph.output(x)
    layers = npusim.simulate(npusim.compile(graph)).layers.set_index("layer")
    assert list(layers.index) == ["narrow", "wide"]
    assert list(layers.macs) == [2048 * 64 * 1024, 2048 * 1024 * 8192]
    assert layers.critical_us["wide"] > 3 * layers.critical_us["narrow"]


def test_repeated_layers_are_listed_together():
    times = {"blocks.0.mlp": 2, "blocks.11.mlp": 2, "head": 3, "conv1": 1, "conv2": 1}
    rows = [{"layer": layer, "critical_us": us, "cause_cube_us": us} for layer, us in times.items()]
    listed = [(row["name"], row["causes"]["cube"]) for row in slowest_layers(rows, 3)]
    assert listed == [("blocks.*.mlp x2", 4), ("head", 3), ("conv1", 1)]


def test_the_command_line_and_the_folder_show_it(cli):
    assert "Critical path" in cli("run", "softmax", "--out", "run").out
    printed = cli("run", "softmax", "--out", "run", "--json").json
    assert sum(printed[column] for column in PATH_COLUMNS.values()) == pytest.approx(printed["latency_us"])
    assert_accounted_for(npusim.load_run("run"))
