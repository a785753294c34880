"""What is made from a run of several ranks: its folder, traces, the profiler's files, diffs, advice and sweeps."""

import csv
import json

import pytest

import npusim
from npusim.export.msprof.clock import _without
from npusim.silicon.profiles.communication import _whole_group
from npusim.studies.sweeps import plot

SMALL = ("--param", "layers=2", "--param", "seq_len=32")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    plan = npusim.compile("gpt2", params={"layers": 2, "seq_len": 32}, tp=2, pp=2)
    return npusim.simulate(plan).save(tmp_path_factory.mktemp("ranks") / "run")


def table(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_the_trace_has_a_process_for_each_rank_and_flows_between_them(run, read_trace):
    data = (run / "trace.json").read_bytes()
    lanes = read_trace(data)
    assert {process for process, _ in lanes} == {"Rank 0 (and 1 like it)", "Rank 2 (and 1 like it)"}
    assert "wait for other ranks" in [event["name"] for event in lanes["Rank 2 (and 1 like it)", "Stream 0"]]
    ends = [
        event["pid"]
        for event in json.loads(data)["traceEvents"]
        if event.get("cat") == "collective" and event["ph"] in "sf"
    ]
    assert ends[:2] == [1, 2]


def test_a_loaded_run_keeps_its_ranks(run):
    result = npusim.load_run(run)
    assert (result.summary["chips"], result.system["name"], result.ranks) == (4, "Atlas800A2", [[0, 1], [2, 3]])
    assert set(result.of_rank(2).kernels["rank"]) == {2}
    assert result.tasks.task.is_unique
    with pytest.raises(npusim.OptionError, match="Rank 1 was not simulated"):
        result.of_rank(1)


def test_the_profilers_files_hold_the_communication_and_replay_to_the_same_times(run, cli, tmp_path):
    assert cli("export", run, "--format", "msprof", "-o", "out").status == 0
    folder, result = tmp_path / "out" / "ASCEND_PROFILER_OUTPUT", npusim.load_run(run)
    for row in table(folder / "step_trace_time.csv"):
        own = result.of_rank(int(row["Device_id"])).kernels
        assert float(row["Communication(Not Overlapped)"]) == pytest.approx(own.cause_link_us.sum(), abs=0.02)
    assert cli("replay", "out", "-o", "again.csv", "--no-plot").status == 0
    rows = [row for row in table(tmp_path / "again.csv") if row["Name"].startswith("hcom_")]
    assert {row["Type"] for row in rows} == {"hcom_allReduce_", "hcom_allGather_", "hcom_send_", "hcom_receive_"}
    assert [float(row["Predicted(us)"]) for row in rows] == pytest.approx(
        [float(row["Duration(us)"]) for row in rows], rel=0.01
    )
    listed = json.loads((folder / "communication.json").read_text())["step1"]
    assert {name.partition("@")[0] for kind in listed.values() for name in kind} == {
        row["Name"] for row in rows if row["Device_id"] == "0"
    }


def test_kernels_hide_the_communication_that_they_overlap():
    assert _without([(0, 10), (12, 20), (30, 31)], [(2, 4), (8, 14), (25, 40)]) == [(0, 2), (4, 8), (14, 20)]


PROFILE = """Name,Type,Accelerator Core,Duration(us),Input Shapes,Input Data Types,Output Shapes,Output Data Types
hcom_allReduce__1_0_1,hcom_allReduce_,HCCL,9000,N/A,N/A,N/A,N/A
hcom_allReduce__1_1_1,hcom_allReduce_,HCCL,50,N/A,N/A,N/A,N/A
hcom_allGather__1_2_1,hcom_allGather_,HCCL,50,"512,1024",FLOAT16,"1024,1024",FLOAT16
"""


def collective_us(op, nbytes, ranks):
    return npusim.simulate(npusim.compile("collective", params={"op": op, "bytes": nbytes, "ranks": ranks})).latency_us


@pytest.mark.parametrize(("flags", "ranks"), [((), 4), (("--ranks", 8), 8)])
def test_replay_finds_sizes_in_shapes_and_in_communication_json(cli, tmp_path, flags, ranks):
    moved = {"Transit Size(MB)": 2 * (ranks - 1) / ranks * 16}  # a reduce-scatter and an all-gather of 16 MB
    operation = {"Communication Bandwidth Info": {"HCCS": moved, "SDMA": moved, "RDMA": {"Transit Size(MB)": 0}}}
    steps = {"step1": {"p2p": {}, "collective": {"hcom_allReduce__1_0_1@77": operation, "Total Op Info": operation}}}
    (tmp_path / "communication.json").write_text("\ufeff" + json.dumps(steps), encoding="utf-8")
    (tmp_path / "profiler_info_0.json").write_text('{"distributed_info": {"world_size": 4}}')
    (tmp_path / "kernel_details.csv").write_text(PROFILE)
    finished = cli("replay", "kernel_details.csv", "-o", "out.csv", "--no-plot", "--json", *flags)
    sized, unsized, shaped = table(tmp_path / "out.csv")
    assert float(sized["Predicted(us)"]) == pytest.approx(collective_us("all_reduce", 16_000_000, ranks), rel=0.01)
    assert float(shaped["Predicted(us)"]) == pytest.approx(collective_us("all_gather", 2**21, 2), rel=0.01)
    assert "neither in the profile nor in a communication.json" in unsized["Note"]
    assert finished.json["slow"] == []


@pytest.mark.parametrize(
    "text", ["[1]", '{"step": 3}', '{"s": {"p2p": {"x": {"Communication Bandwidth Info": 1}}}}', "{"]
)
def test_a_damaged_communication_json_is_named(cli, tmp_path, text):
    (tmp_path / "communication.json").write_text(text)
    (tmp_path / "kernel_details.csv").write_text(PROFILE)
    finished = cli("replay", "kernel_details.csv")
    assert finished.status == 2 and "communication.json" in finished.err


def test_a_sweep_varies_the_layout_and_the_links(cli, monkeypatch):
    monkeypatch.setattr(plot, "plot_png", lambda *_: b"")
    varied = ("--vary", "tp=1,2", "--vary", "system.server.gb_s=1,100")
    rows = cli("sweep", "gpt2", *SMALL, *varied, "--workers", 0, "--json").json["results"]
    assert [row["chips"] for row in rows] == [1, 1, 2, 2]
    assert rows[0]["latency_us"] == rows[1]["latency_us"] and rows[2]["latency_us"] > rows[3]["latency_us"]


def test_a_diff_names_the_link_and_the_systems_value():
    slow, fast = (
        npusim.simulate(npusim.compile("collective", overrides={"system.server.gb_s": gb_s})) for gb_s in (10, 20)
    )
    difference = npusim.diff(slow, fast)
    assert difference["settings"] == [{"name": "system.server.gb_s", "a": 10, "b": 20}]
    assert [row["cause"] for row in difference["causes"]] == ["link"]


def test_advice_tries_other_layouts_and_its_flags_give_its_times(cli):
    advice = cli("run", "gpt2", *SMALL, "--param", "batch=2", "--tp", 2, "--advise", "--json").json["advice"]
    tried = {row["kind"]: row for row in advice["suggestions"] + advice["no_gain"]}
    assert {"layout --dp 2", "layout --tp 4", "vector_collectives", "link_bandwidth"} <= tried.keys()
    assert advice["notes"] == []
    replicas = tried["layout --dp 2"]
    before, after = (
        cli("run", "gpt2", *SMALL, *flags.split(), "--json").json
        for flags in ("--tp 2 --param batch=2", replicas["how"])
    )
    assert replicas["gain_percent"] == pytest.approx(100 * (1 - after["latency_us"] / before["latency_us"]))


def test_only_collectives_like_measured_ones_have_a_range():
    plans = (npusim.compile("collective", params={"ranks": ranks}) for ranks in (8, 16))
    inside, across = (npusim.simulate(plan).summary for plan in plans)
    assert inside["latency_low_us"] < inside["latency_us"] < inside["latency_high_us"]
    assert (inside["validated_share"], across["validated_share"], across["latency_low_us"]) == (1, 0, None)


def replayed_all_reduce(cli, folder, **files):
    """The first row of `PROFILE`, which put 16.777 MB on the links."""
    operation = {"Communication Bandwidth Info": {"HCCS": {"Transit Size(MB)": 16.777}}}
    files["communication"] = {"step1": {"collective": {"hcom_allReduce__1_0_1@77": operation}}}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "kernel_details.csv").write_text(PROFILE)
    assert cli("replay", "kernel_details.csv", "-o", "out.csv", "--no-plot").status == 0
    return table(folder / "out.csv")[0]


def test_replay_finds_a_group_in_the_matrix_and_aligns_its_size(cli, tmp_path):
    links = {"allreduce-total@77": {"0-0": {}, "0-1": {}}, "allgather-total@5": {f"0-{rank}": {} for rank in range(4)}}
    job = {"distributed_args": {"tensor_model_parallel_size": 4, "data_parallel_size": 2, "world_size": 8}}
    row = replayed_all_reduce(
        cli, tmp_path, communication_matrix={"step1": {"collective": links}}, profiler_metadata=job
    )
    assert float(row["Predicted(us)"]) == pytest.approx(collective_us("all_reduce", 2**24, 2), rel=0.01)


@pytest.mark.parametrize(
    ("links", "ranks"), [(["0-1", "7-0"], 8), (["0-1", "0-2", "0-4"], 8), (["0-2", "0-4", "0-6"], 4)]
)
def test_a_group_is_whole_though_a_rank_has_links_to_only_some_of_it(links, ranks):
    ends = sorted({int(rank) for link in links for rank in link.split("-")})
    assert len(_whole_group(ends, [])) == ranks


@pytest.mark.parametrize("job", [{}, {"tensor_model_parallel_size": 2, "world_size": 8}])
def test_replay_guesses_no_group(cli, tmp_path, job):
    row = replayed_all_reduce(cli, tmp_path, profiler_metadata={"distributed_args": job})
    assert row["Predicted(us)"] == "" and "--ranks" in row["Note"]
