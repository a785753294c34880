import json
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from compiler.ir.program import Pipe
from compiler.target import load_chip
from npusim.device.timeline import BandwidthSample, CoreActivity, HostRecord, KernelStats, TaskRecord, Timeline
from npusim.export.chrome.trace import chrome_trace
from npusim.runs.result import result_of

CHIP = load_chip()
SMALL_GEMM = {"m": 512, "n": 512, "k": 512}


def kernel(index, start_us, end_us, name="kernel", stream=0, cores=2):
    activity = (CoreActivity(0, cores, False, 0.25, 1.0, {Pipe.CUBE: 0.5}),)
    stats = KernelStats({"cube": end_us - start_us}, {}, 0, 0, (), activity)
    times = {"start_us": start_us, "end_us": end_us}
    return TaskRecord(index, name, "kernel", stream, 0.0, 0, **times, cube_cores=tuple(range(cores)), stats=stats)


def events_of(trace, phase):
    return [event for event in json.loads(trace)["traceEvents"] if event["ph"] == phase]


def test_a_bare_timeline_worked_out_by_hand(read_trace):
    tasks = [
        kernel(0, 10.0, 18.0, 'a "b"\n</script>'),
        TaskRecord(1, "record", "record", 0, 0.0, 0, start_us=18.0, end_us=18.0),
        TaskRecord(2, "wait", "wait", 1, 0.0, 0, start_us=10.0, end_us=18.0, event_record=1),
        TaskRecord(3, "out", "copy", 1, 0.0, 0, start_us=18.0, end_us=20.0, engine="d2h0", nbytes=64),
        TaskRecord(4, "never ran", "kernel", 2, 0.0, 0),
    ]
    bandwidth = [BandwidthSample(10.0, 5.0, 7.0, 0, 0), BandwidthSample(18.0, 0, 0, 0, 0)]
    trace = chrome_trace(result_of(Timeline([HostRecord("launch", 0.0, 10.0)], tasks, bandwidth), CHIP))
    spans = {lane: [(item["ts"], item["dur"]) for item in items] for lane, items in read_trace(trace).items()}
    assert spans == {
        ("Host", "Host thread"): [(0, 10)],
        ("Streams", "Stream 0"): [(10, 8), (18, 0.001)],
        ("Streams", "Stream 1"): [(10, 8.001), (18.001, 1.999)],
        ("DMA", "d2h0"): [(18, 2)],
        ("AI Cores", "AIC 00 Cube"): [(12, 4)],
        ("AI Cores", "AIC 01 Cube"): [(12, 4)],
    }
    assert read_trace(trace)["Streams", "Stream 0"][0]["name"] == 'a "b"\n</script>'
    assert Counter(event["name"] for event in events_of(trace, "s")) == {"launch": 2, "event": 1}
    dram = [(event["ts"], event["args"]) for event in events_of(trace, "C") if event["name"] == "DRAM bandwidth"]
    assert dram == [(10, {"GB/s": 5}), (18, {"GB/s": 0})]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.floats(0, 0.01), st.floats(0, 0.01), st.integers(0, 2), st.text(max_size=5)), max_size=20))
def test_rounding_never_makes_slices_overlap(read_trace, steps):
    tasks, now_us = [], 1.0
    for gap_us, duration_us, stream, name in steps:
        tasks.append(kernel(len(tasks), now_us + gap_us, now_us := now_us + gap_us + duration_us, name, stream))
    lanes = read_trace(chrome_trace(result_of(Timeline([HostRecord("launch", 0.0, 1.0)], tasks), CHIP)))
    assert sum(len(items) for (process, _), items in lanes.items() if process == "Streams") == len(steps)


@pytest.mark.parametrize(
    ("max_mb", "omitted"),
    [
        (50, []),
        (2, ["the pipes of all cores but the first"]),
        (0.55, ["the cores' pipes"]),
        (0.3, ["slice arguments", "arrows", "the cores' pipes"]),
        (0.1, ["single tasks", "arrows", "the cores' pipes"]),
    ],
)
def test_the_limit_holds_and_the_trace_says_what_it_cost(read_trace, max_mb, omitted):
    tasks = [kernel(index, 1.0 + index, 2.0 + index, f"层{index}", cores=12) for index in range(2000)]
    bandwidth = [BandwidthSample(float(index), index % 2 * 100.0, 0, 0, 0) for index in range(2001)]
    trace = chrome_trace(result_of(Timeline([HostRecord("launch", 0.0, 1.0)], tasks, bandwidth), CHIP), max_mb)
    assert len(trace) <= max_mb * 1e6
    assert [text.split(" (")[0] for text in json.loads(trace)["otherData"]["omitted"]] == omitted
    stream = read_trace(trace)["Streams", "Stream 0"]
    assert (stream[0]["ts"], stream[-1]["ts"] + stream[-1]["dur"]) == (1, 2001)
    dram = [(event["ts"], event["args"]["GB/s"]) for event in events_of(trace, "C") if "DRAM" in event["name"]]
    area = sum(rate * (after[0] - time) for (time, rate), after in pairwise(dram))
    assert area == pytest.approx(100 * 1000, rel=1e-3)


@pytest.mark.parametrize("soc", ["Ascend910B2", "Ascend310P3"])
def test_a_network_on_several_streams(read_trace, soc):
    result = npusim.simulate(npusim.compile("googlenet", soc, params={"image_size": 64}, streams=2), launch="eager")
    trace = chrome_trace(result)
    lanes = read_trace(trace)
    assert {"Host", "Streams", "DMA", "AI Cores"} <= {process for process, _ in lanes}
    drawn = {
        item["args"]["task"]: item for (process, _), items in lanes.items() if process == "Streams" for item in items
    }
    for row in result.rows("kernels"):
        assert drawn[row["task"]]["dur"] == pytest.approx(row["duration_us"], abs=0.01)
        assert drawn[row["task"]]["args"]["nodes"] == ", ".join(row["nodes"])
    waits = sum(task["kind"] == "wait" for task in result.rows("tasks"))
    assert Counter(event["name"] for event in events_of(trace, "s")) == {"launch": len(drawn), "event": waits}
    assert {"DRAM bandwidth", "L2 bandwidth", "Memory in use"} <= {event["name"] for event in events_of(trace, "C")}


def test_a_mixed_kernel_shows_on_cube_and_vector_cores(read_trace):
    result = npusim.simulate(npusim.compile("attention", params={"seq_len": 512}))
    lanes = read_trace(chrome_trace(result))
    assert sum(name.endswith(" Cube") for _, name in lanes) == CHIP.cores.cube
    assert sum(name.endswith(" Vector") for _, name in lanes) == CHIP.cores.vector


@pytest.mark.parametrize("fidelity", ["fast", "exact"])
def test_detail_shows_instructions_and_changes_no_time(read_trace, fidelity):
    plan = npusim.compile("gemm", params=SMALL_GEMM)
    plain, detailed = (npusim.simulate(plan, fidelity=fidelity, detail=detail) for detail in ((), "MatMul*"))
    slices = [item for items in read_trace(chrome_trace(detailed)).values() for item in items]
    assert sum(item["cat"] == "instruction" for item in slices) == len(detailed.rows("instructions")) > 0
    assert plain.rows("instructions") == []
    assert detailed.latency_us == pytest.approx(plain.latency_us, rel=0.02)


def test_too_much_detail_is_refused_before_it_runs():
    with pytest.raises(npusim.LimitError, match="Choose fewer"):
        npusim.simulate(npusim.compile("gemm", params=dict.fromkeys("mnk", 16384)), fidelity="exact", detail="*")


def test_export_gives_the_trace_of_the_folder(cli, tmp_path):
    cli("run", "gemm", "--out", "run")
    assert cli("export", "run", "--format", "chrome", "-o", "copy.json", "--json").json["warnings"] == []
    assert (tmp_path / "copy.json").read_bytes() == (tmp_path / "run" / "trace.json").read_bytes()


def test_the_committed_example_still_reads(read_trace, repository):
    folder = repository / "traces" / "example"
    lanes = read_trace((folder / "trace.json").read_bytes())
    kernels = [item for items in lanes.values() for item in items if item["cat"] == "kernel"]
    assert len(kernels) == len(npusim.load_run(folder).kernels) > 0
