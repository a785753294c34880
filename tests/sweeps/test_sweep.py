import itertools

import numpy as np
import onnx
import onnx.parser
import pandas
import pytest

import npusim
from npusim.results.locks import claimed
from npusim.studies.sweeps import plot
from npusim.studies.sweeps.pareto import front

SMALL = ["--param=n=256", "--param=k=256", "--workers=0", "--out=out"]


@pytest.fixture
def sweep(cli, monkeypatch):
    """Without the plot, which takes longer than these sweeps."""
    monkeypatch.setattr(plot, "plot_png", lambda *_: b"")
    return lambda *arguments: cli("sweep", *arguments, "--json")


def test_rows_equal_single_runs(cli, tmp_path):
    vary = ["--vary=soc=310p3,910B2", "--vary=l2.size_bytes=64KiB,1MiB", "--vary=m=16,512", "--vary=cache=warm,cold"]
    ended = cli("sweep", "gemm", *vary, *SMALL)
    results = pandas.read_parquet(tmp_path / "out" / "results.parquet")
    grid = list(itertools.product(["Ascend310P3", "Ascend910B2"], [2**16, 2**20], [16, 512], ["warm", "cold"]))
    assert list(results[["soc", "l2.size_bytes", "m", "cache"]].itertuples(index=False, name=None)) == grid
    for (soc, size, m, cache), latency_us in zip(grid, results.latency_us):
        plan = npusim.compile("gemm", soc, overrides={"l2.size_bytes": size}, params={"m": m, "n": 256, "k": 256})
        assert latency_us == npusim.simulate(plan, cache=cache).latency_us
    assert results.groupby("m").pareto.any().all() and not results.pareto.all()
    assert ended.status == 0 and "64 KiB" in ended.out
    assert (tmp_path / "out" / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_a_failing_point_is_a_row_and_a_wider_grid_resumes(sweep):
    ended = sweep("gemm", "--vary=core.l1_bytes=0,64,512KiB", *SMALL)
    errors = [row["error"] for row in ended.json["results"]]
    assert ended.status == 1 and "at least" in errors[0] and errors[1] in ended.err and errors[2] is None
    assert [row["pareto"] for row in ended.json["results"]] == [False, False, True]
    wider = sweep("gemm", "--vary=core.l1_bytes=256KiB,512KiB", *SMALL)
    assert (wider.status, wider.json["resumed"], wider.json["points"]) == (0, 1, 2)
    assert sweep("gemm", "--vary=core.l1_bytes=256KiB,512KiB", *SMALL, "--launch=eager").json["resumed"] == 0


def test_multiples_are_of_each_chips_own_value(sweep):
    rows = sweep("gemm", "--vary=soc=310P3,910B2", "--vary=cores.cube=1x,0.5x", *SMALL).json["results"]
    assert [row["overridden"] for row in rows] == [[], ["cores.cube"]] * 2


def test_shapes_passes_and_a_changed_model(sweep, tmp_path):
    def save(op):
        text = f"""<ir_version: 10, opset_import: ["": 21]>
            net (float16[N, 8] x) => (float16[N, 8] y) {{ a = Abs(x)  y = {op}(a) }}"""
        onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")

    arguments = ["net.onnx", "--vary=input-shape=x:1,8|x:64,8", "--vary=disable-pass=none,ub_fusion+cse", "--workers=0"]
    for op, resumed in (("Exp", 0), ("Exp", 4), ("Sqrt", 0)):
        save(op)
        document = sweep(*arguments).json
        assert [(row["batch"], row["kernel_count"]) for row in document["results"]] == [
            (1, 1),
            (1, 2),
            (64, 1),
            (64, 2),
        ]
        assert document["resumed"] == resumed


def test_objectives_can_be_chosen(sweep):
    rows = sweep("gemm", "--vary=m=16,64,4096", *SMALL, "--maximise=m").json["results"]
    assert [row["pareto"] for row in rows] == [False, False, True]


@pytest.mark.parametrize("seed", range(12))
def test_the_front_agrees_with_comparing_every_pair(seed):
    costs = np.random.default_rng(seed).integers(0, 6, (40, 1 + seed % 4))
    unbeaten = [i for i, a in enumerate(costs) if not any((b <= a).all() and (b < a).any() for b in costs)]
    assert sorted(front(costs.tolist())) == unbeaten


def test_a_misspelt_parameter_of_a_config_is_refused_before_anything_runs(cli, tmp_path, tiny_config):
    ended = cli("sweep", "tiny", "--vary=seq_lem=8,16", "--out=out", "--workers=0")
    assert ended.status == 2 and "Did you mean 'seq_len'" in ended.err and not (tmp_path / "out").exists()
    assert cli("sweep", "tiny", "--vary=seq_len=8,16", "--out=out", "--workers=0").status == 0


@pytest.mark.parametrize("other", [["gemm", "--vary=m=64,128"], ["gemm", "--vary=cache=cold"], ["topk", "--vary=k=4"]])
def test_a_folder_holds_one_sweep(sweep, tmp_path, other):
    first = ["gemm", "--vary=m=16,32", "--workers=0"]
    folder = sweep(*first).json["out"]
    table = (tmp_path / folder / "results.parquet").read_bytes()
    refused = sweep(*other, "--workers=0", "--out", folder)
    assert refused.status == 2 and "another sweep, of gemm over m=[16, 32]" in refused.err
    assert sweep(*other, "--workers=0").json["out"] != folder
    assert (tmp_path / folder / "results.parquet").read_bytes() == table


def test_a_folder_takes_one_sweep_at_a_time(sweep, tmp_path):
    with claimed(tmp_path / "out"):
        ended = sweep("gemm", "--vary=m=16", *SMALL)
    assert ended.status == 2 and "Another command is writing" in ended.err
