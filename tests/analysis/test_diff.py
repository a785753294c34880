import pytest

import npusim
from tests.analysis.runs import run_model

SMALL = ("resnet18", "--param", "image_size=64")


def assert_sums(difference):
    for rows in (difference["causes"], difference["layers"]):
        for key in ("a_us", "b_us", "change_us"):
            assert sum(row[key] for row in rows) == pytest.approx(difference[key], abs=1e-3)


def test_layers_that_one_run_fuses_are_compared_as_one(dense_model, tmp_path):
    model, shapes = dense_model(tmp_path / "dense.onnx", ["first", "second", "third"]), {"input_shapes": "x:8,256"}
    fused, apart = (run_model(model, {**shapes, "disable_passes": off})[1] for off in ([], ["ub_fusion"]))
    difference = npusim.diff(fused, apart)
    assert_sums(difference)
    second = next(row for row in difference["layers"] if "second" in row["layers"])
    assert second["layers"] == ["second", "relu1"]
    assert (second["a_kernel_count"], second["b_kernel_count"], second["only_in"]) == (1, 2, None)
    assert second["change_us"] == pytest.approx(sum(second["changes_us"].values())) and second["change_us"] > 0
    assert difference["settings"] == [{"name": "disable_passes", "a": [], "b": ["ub_fusion"]}]


def test_added_layers_and_the_cause_are_named():
    one, two = (run_model("bert_base", {"params": {"layers": count}})[1] for count in (1, 2))
    difference = npusim.diff(one, two)
    assert_sums(difference)
    assert {row["only_in"] for row in difference["layers"]} == {None, "b"}
    slow, slower = (
        run_model("softmax", {"cache": "cold", "overrides": {"dram.bandwidth_gb_s": n}})[1] for n in (80, 40)
    )
    difference = npusim.diff(slow, slower)
    assert difference["causes"][0]["cause"] == "dram"
    assert difference["settings"] == [{"name": "dram.bandwidth_gb_s", "a": 80, "b": 40}]


def test_fail_above_sets_the_exit_status(cli):
    before = cli("run", *SMALL, "--out", "a", "--json").json["latency_us"]
    after = cli("run", *SMALL, "--disable-pass", "ub_fusion", "--out", "b", "--json").json["latency_us"]
    percent = 100 * (after / before - 1)
    assert cli("diff", "a", "b").status == 0
    assert cli("diff", "a", "b", "--fail-above", f"{percent + 0.01}%").status == 0
    failed = cli("diff", "a", "b", "--fail-above", percent - 0.01, "--json")
    assert (failed.status, failed.json["failed"]) == (1, True) and "above the limit" in failed.err
    assert failed.json["change_percent"] == pytest.approx(percent)
    assert cli("diff", "b", "a", "--fail-above", 0).status == 0
    same = cli("diff", "a", "a", "--fail-above", 0)
    assert same.status == 0 and "No layer's time has changed" in same.out


@pytest.mark.parametrize("arguments", [("a", "nothing"), ("a", "."), ("a", "a", "--fail-above", "nan")])
def test_bad_input_exits_2(cli, arguments):
    cli("run", "softmax", "--out", "a")
    assert cli("diff", *arguments).status == 2


def test_suites_are_compared_by_workload(cli, tmp_path):
    (tmp_path / "both.toml").write_text('[[workload]]\nmodel = "softmax"\n[[workload]]\nmodel = "gemm"\n')
    (tmp_path / "one.toml").write_text('[[workload]]\nmodel = "gemm"\n')
    for suite, soc, out in (("both", "910B2", "a"), ("both", "310P3", "b"), ("one", "910B2", "c")):
        cli("suite", f"{suite}.toml", "--soc", soc, "--out", out, "--workers", 0)
    slower = cli("diff", "a", "b", "--fail-above", 5)
    assert slower.status == 1 and slower.err.count("above the limit") == 2
    assert cli("diff", "b", "a", "--fail-above", 5).status == 0
    lost = cli("diff", "a", "c", "--fail-above", 5, "--json")
    assert (lost.status, lost.json["only_in_a"]) == (1, ["softmax"])
