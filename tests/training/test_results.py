"""A step's folder, and the commands that take it."""

import json

import pytest

import npusim
from npusim.training.result import TrainingResult


def test_a_folder_has_the_tables_and_a_trace_of_the_pipeline(cli, dense, tmp_path):
    result = npusim.train(dense, chips=4, pp=2, global_batch_size=8, out=tmp_path / "step")
    saved = TrainingResult.load(tmp_path / "step")
    assert saved.summary == result.summary and saved.passes.equals(result.passes)
    assert saved.passes.groupby("kind").size()[["forward", "backward"]].tolist() == [8, 8]
    assert {"FlashAttentionScoreGrad", "RmsNormGrad", "SwiGluGrad"} <= set(saved.kernels.type)
    assert cli("export", "step", "--format", "chrome", "-o", "trace.json").status == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "backward 3" for event in events) == 2


def test_diff_splits_the_change_by_cause(cli, dense):
    a, b = npusim.train(dense, out="a"), npusim.train(dense, recompute_granularity="full", out="b")
    difference = npusim.diff("a", b)
    assert sum(row["change_us"] for row in difference["causes"]) == pytest.approx(b["latency_us"] - a["latency_us"])
    assert [row["name"] for row in difference["settings"]] == ["recompute_granularity"]
    assert [cli("diff", *pair, "--fail-above", "mfu=1").status for pair in ("ab", "ba")] == [1, 0]
    with pytest.raises(npusim.OptionError, match="another training step"):
        npusim.diff(npusim.simulate(npusim.compile("softmax")), a)


def test_a_sweep_has_a_step_for_each_point(cli, dense):
    varied = ("--vary", "tp=2,8", "--vary", "framework.host.launch_us=10", "--vary", "soc=910B4")
    rows = cli("sweep", dense, "--train", "--chips", 8, "--lr", 1, *varied, "--workers", 0, "--json").json["results"]
    alone = npusim.train(dense, "910B4", chips=8, tp=2, overrides={"framework.host.launch_us": 10})
    assert rows[0]["step_ms"] == alone["step_ms"] and "KV heads" in rows[1]["error"]


def test_a_suite_holds_training_beside_runs(cli, dense, tmp_path):
    entry = f'[[workload]]\nname = "step"\nmodel = "{dense}"\noptions = {{ train = true, chips = 2, pp = [1, 2] }}\n'
    (tmp_path / "mine.toml").write_text(entry + '[[workload]]\nmodel = "softmax"')
    rows = cli("suite", "mine.toml", "--workers", 0, "--out", "suite", "--json").json["results"]
    assert [row["step_ms"] for row in rows] == [
        *(npusim.train(dense, chips=2, pp=pp)["step_ms"] for pp in (1, 2)),
        None,
    ]
    assert cli("export", "suite", "--format", "csv", "-o", "baseline.csv").status == 0
    assert cli("diff", "baseline.csv", "suite", "--fail-above", "step_ms=0").status == 0
