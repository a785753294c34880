import subprocess
import sys

import numpy as np
import pandas
import pytest

import npusim
from npusim.studies.sweeps.axes import spelled

SMALL = {"m": 64, "n": 64, "k": 64}


def latency_us(soc=None, **options):
    return npusim.simulate(npusim.compile("gemm", soc, **options)).latency_us


def test_a_sweep_gives_what_each_point_gives_alone_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chip = npusim.load_chip("310P3", {"dram.bandwidth_gb_s": "0.5x"})
    table = npusim.sweep("gemm", chip, vary={"m": np.array([64, 512]), "disable_passes": [[], ["cse"]]}, params=SMALL)
    assert list(table.disable_passes) == ["none", "cse"] * 2
    assert list(table.latency_us[::2]) == [latency_us(chip, params=SMALL | {"m": m}) for m in (64, 512)]
    assert list(tmp_path.iterdir()) == []


def test_a_sweep_and_its_command_share_a_folder(tmp_path, cli):
    table = npusim.sweep("gemm", vary={"m": [64, -1]}, out=tmp_path / "out", maximise="m")
    assert list(table.error.notna()) == [False, True]
    assert (tmp_path / "out" / "sweep.png").exists()
    cli("sweep", "gemm", "--vary", "m=64,-1", "--maximise", "m", "-j", "0", "--out", tmp_path / "out")
    assert len((tmp_path / "out" / "points.jsonl").read_text().strip().splitlines()) == 1
    pandas.testing.assert_frame_equal(table, pandas.read_parquet(tmp_path / "out" / "results.parquet"))


def test_shapes_may_be_spelt_as_for_compile():
    shapes = [{"x": (1, (2, 8)), "scale": ()}, {"x": "2,-1"}, "x:3,4"]
    assert spelled("input_shapes", shapes)[1] == ["x:1,2~8;scale:", "x:2,-1", "x:3,4"]


def test_a_suite_names_its_run_folders_only_if_they_are_kept(tmp_path):
    (tmp_path / "mine.toml").write_text('[[workload]]\nmodel = "gemm"\nparams = { m = 64, n = 64, k = 64 }')
    kept = npusim.suite(tmp_path / "mine.toml", "310P3", out=tmp_path / "out")
    assert npusim.load_run(tmp_path / "out" / kept.run[0]).latency_us == latency_us("310P3", params=SMALL)
    pandas.testing.assert_frame_equal(npusim.suite(tmp_path / "mine.toml", "310P3"), kept.drop(columns="run"))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"vary": ["m=1,2"]}, "must be a dict"),
        ({"vary": {"m": 64}}, "one or more values"),
        ({"vary": {"soc": "310P3"}}, "one or more values"),
        ({"vary": {"soc": [npusim.load_chip()]}}, "not a Chip"),
        ({"vary": {"input_shapes": [{"x": 4}]}}, "sequence of sizes"),
        ({"vary": {"m": [1]}, "stream": 2}, "streams"),
        ({"vary": {"m": [1]}, "partition": len}, "in a loop"),
        ({"vary": {"m": [1]}, "inputs": {"a": 1}}, "npz"),
        ({"vary": {"m": [1]}, "workers": -1}, "workers must be"),
        ({"vary": {"m": [1]}, "model": object()}, "name or a file"),
    ],
)
def test_a_bad_sweep_is_refused(keywords, message):
    with pytest.raises(npusim.OptionError, match=message):
        npusim.sweep(**{"model": "gemm"} | keywords)


def test_plans_and_chips_are_public_but_not_loaded_by_the_import(environment):
    plan = npusim.compile("gemm", params=SMALL)
    assert isinstance(plan, npusim.Plan) and plan.chip == npusim.load_chip() and isinstance(plan.chip, npusim.Chip)
    code = "import npusim, sys; sys.exit(bool({'numpy', 'msgspec', 'pandas'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0
