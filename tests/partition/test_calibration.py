import pandas
import pytest

import npusim
from compiler.kernels import Lowering
from compiler.timing.cost_file import read_cost_file
from compiler.timing.estimate import CostModel
from npusim import ge
from npusim.calibration.partition.small_graphs import every_partition
from npusim.calibration.partition.subjects import Subject

SUITE = """
workload = [
    { model = "resnet18", params = { image_size = 64 } },
    { model = "bert_base", params = { layers = 1 } },
    { model = "vit_b_16", params = { layers = 1, image_size = 64 } },
]
"""
QUICK = ("--workers", 0, "--partitions", 3, "--json")


def test_calibration_starts_from_the_chips_own_prices_and_resumes(cli, tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE)
    chip = ("--set", "timing.barrier_us=9", "--set", "timing.kernel_gap_us=3")
    first = cli("calibrate", "partition", "suite.toml", *chip, *QUICK, "--small-graphs", 1)
    report = first.json
    assert first.status == 0 and report["held_out"] == "families" and report["small_graphs"] == 1
    assert report["before"]["kernel_error_median"] < 0.02
    assert report["after"]["kernel_error_median"] < 0.02

    folder = tmp_path / "cost-calibration"
    kernels, features = (pandas.read_parquet(folder / f"{name}.parquet") for name in ("kernels", "features"))
    assert len(features.groupby(["workload", "kernel"])) == len(kernels) == report["kernels"]
    errors = (kernels.after_us / kernels.simulated_us - 1).abs()
    assert errors.median() == pytest.approx(report["after"]["kernel_error_median"])
    assert (folder / "fit.png").read_bytes().startswith(b"\x89PNG")

    run = ("run", "resnet18", *chip, "--partition", "cost", "--json")
    fitted, usual = cli(*run, "--cost-model", "cost.toml").json, cli(*run[:2], *run[6:]).json
    assert not fitted["warnings"] and len(fitted["kernels"]) > len(usual["kernels"])  # dear barriers mean more cuts

    again = cli("calibrate", "partition", "suite.toml", *chip, *QUICK, "--small-graphs", 1)
    assert "3 of 3 kept" in again.err and again.json == report


def test_a_failed_workload_is_left_out(cli, tmp_path):
    (tmp_path / "suite.toml").write_text('workload = [{ model = "softmax" }, { model = "absent.onnx" }]')
    done = cli("calibrate", "partition", "suite.toml", *QUICK)
    assert done.status == 1 and list(done.json["failures"]) == ["absent.onnx"]
    assert "nothing can be held out" in done.err and read_cost_file(tmp_path / "cost.toml")


def test_another_kind_of_file_is_never_replaced(cli, tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE)
    done = cli("calibrate", "partition", "suite.toml", "-o", "suite.toml")
    assert done.status == 2 and "Choose another" in done.err and (tmp_path / "suite.toml").read_text() == SUITE


def test_every_partition_of_a_pair():
    """Shared tiles or a barrier, each on three core counts; or a cut, with three counts on either side."""
    with ge.Graph() as graph:
        graph.output(y=ge.Softmax(ge.Tanh(graph.input("x", (480, 512)))))
    plan = npusim.compile(graph)
    assert len(every_partition(Subject(plan.graph, Lowering(plan.chip)), CostModel(plan.chip))) == 3 + 3 + 3 * 3
