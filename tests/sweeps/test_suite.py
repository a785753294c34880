import os
import shutil

import pandas
import pytest

import npusim

SUITE = """
[options]
soc = "310P3"
[[workload]]
model = "gemm"
params = { m = [16, 32], n = 64, k = 64 }
[[workload]]
model = "absent.onnx"
[[workload]]
name = "../[bold]half"
model = "softmax"
options = { set = { cores.cube = 4 }, launch = "eager" }
"""


def test_a_suite_survives_a_failing_workload(cli, tmp_path):
    (tmp_path / "mine.toml").write_text(SUITE)
    ended = cli("suite", "mine.toml", "--param=rows=8", "--out=out", "--workers=0")
    assert ended.status == 1 and "no file 'absent.onnx'" in ended.err and "../[bold]half" in ended.out
    results = pandas.read_parquet(tmp_path / "out" / "results.parquet")
    assert list(results.error.notna()) == list(results.run.isna()) == [False, False, True, False]
    runs = [npusim.load_run(tmp_path / "out" / folder) for folder in results.run.dropna()]
    assert [run.latency_us for run in runs] == list(results.latency_us.dropna())
    assert len(list((tmp_path / "out" / "runs").iterdir())) == 3
    assert [run.summary["macs"] for run in runs] == [16 * 64 * 64, 32 * 64 * 64, 0]
    assert (runs[2].chip["cores"]["cube"], runs[2].options["launch"], runs[2].source["params"]) == (
        4,
        "eager",
        {"rows": "8"},
    )


def test_a_rerun_makes_only_what_is_missing_and_the_command_line_wins(cli, tmp_path):
    (tmp_path / "mine.toml").write_text(SUITE.replace("absent.onnx", "reduce"))
    arguments = ["suite", "mine.toml", "--soc=910B4", "--out=out", "--workers=0", "--json"]
    first = cli(*arguments)
    assert first.status == 0 and {row["soc"] for row in first.json["results"]} == {"Ascend910B4"}
    shutil.rmtree(lost := tmp_path / "out" / first.json["results"][0]["run"])
    second = cli(*arguments)
    assert second.json == first.json and "3 of 4 kept" in second.err and lost.is_dir()


@pytest.mark.parametrize("flags", [[], ["--fresh"]])
def test_damaged_points_run_again(cli, tmp_path, flags):
    (tmp_path / "mine.toml").write_text(SUITE.replace("absent.onnx", "reduce"))
    arguments = ["suite", "mine.toml", "--out=out", "--workers=0", "--json"]
    first = cli(*arguments)
    runs = [tmp_path / "out" / row["run"] for row in first.json["results"]]
    damaged = [run / name for run, name in zip(runs, ["run.json", "kernels.parquet", "trace.json"])]
    whole = [path.read_bytes() for path in damaged]
    for path, size in zip(damaged, [5, 100, 100]):
        os.truncate(path, size)
    assert cli(*arguments, *flags).json == first.json and [path.read_bytes() for path in damaged] == whole


def test_a_misspelt_option_stops_the_suite_before_it_starts(cli, tmp_path):
    (tmp_path / "mine.toml").write_text(SUITE.replace("launch", "lunch"))
    ended = cli("suite", "mine.toml", "--out=out")
    assert ended.status == 2 and "Did you mean 'launch'" in ended.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("model", ["tiny", "tiny/config.json"])
def test_a_config_gets_the_parameters_that_it_has_and_no_others(cli, tmp_path, tiny_config, model):
    (tmp_path / "mine.toml").write_text(f'[[workload]]\nmodel = "{model}"\n[[workload]]\nmodel = "softmax"')
    ended = cli("suite", "mine.toml", "--param=seq_len=8", "--param=rows=4", "--out=out", "--workers=0", "--json")
    assert ended.status == 0
    runs = [npusim.load_run(tmp_path / "out" / row["run"]) for row in ended.json["results"]]
    assert [run.source["params"] for run in runs] == [{"seq_len": "8"}, {"rows": "4"}]
