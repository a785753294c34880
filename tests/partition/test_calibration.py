from itertools import product

import onnx
import pandas
import pytest

import npusim
from compiler.kernels import Lowering
from compiler.timing.cost_file import coefficients_for, read_cost_file
from compiler.timing.estimate import CostModel
from compiler.timing.formula import Coefficients
from npusim import ge
from npusim.calibration.partition import calibrate
from npusim.calibration.partition.small_graphs import every_partition
from npusim.calibration.partition.subjects import Subject, latency_us, simulated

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


def test_a_suite_is_read_as_the_suite_command_reads_it(cli, tmp_path):
    text = '<ir_version: 10, opset_import: ["": 18]> block (float[n, 64] x) => (float[n, 64] y) { y = Softmax(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "block.onnx")
    (tmp_path / "suite.toml").write_text(
        """options = { soc = "310P3", set = { dram.bandwidth_gb_s = 100 } }
        workload = [
            { model = "block.onnx", options = { input_shape = "x:512,64" } },
            { model = "gemm" },
            { name = "other", model = "softmax", options = { soc = "910B4" } },
        ]"""
    )
    done = cli("calibrate", "partition", "suite.toml", *QUICK, "--small-graphs", 0)
    chip = read_cost_file(tmp_path / "cost.toml").chip
    assert done.status == 0 and (chip["name"], chip["dram.bandwidth_gb_s"]) == ("Ascend310P3", 100)
    assert len(done.json["cuts"]) == 3 and "not for their own: other" in done.err


def test_profiles_of_a_hidden_chip_give_its_estimates_its_barrier_and_its_cuts(cli, tmp_path):
    hidden = {"timing.barrier_us": 4, "timing.dram_efficiency": 0.55, "timing.l2_efficiency": "0.6x"}
    hidden |= {"timing.kernel_start_us": "2x", "timing.vector_port_efficiency": "0.7x"}
    models = {"resnet18": {"batch": 4}, "bert_base": {"layers": 1}, "squeezenet": {}}
    profiles = []
    for (model, params), partition in product(models.items(), ("rules", "cost")):
        plan = npusim.compile(model, params=params, overrides=hidden, partition=partition)
        npusim.simulate(plan).save(tmp_path / "run")
        cli("export", "run", "--format", "msprof", "-o", f"{model}-{partition}")
        profiles += ["--profile", f"{model}-{partition}/ASCEND_PROFILER_OUTPUT/kernel_details.csv"]
    (tmp_path / "suite.toml").write_text(SUITE)
    report = cli("calibrate", "partition", "suite.toml", *profiles, *QUICK, "--small-graphs", 0).json
    measured = report["measured"]
    assert measured["held_out"] and measured["after"]["median_percent"] < 5 < measured["before"]["median_percent"]
    assert measured["barrier_us"]["after"] == pytest.approx(4, rel=0.2)
    assert any(row["added"] or row["removed"] for row in report["cuts"])

    true, fitted = npusim.load_chip("910B2", hidden), npusim.load_chip(tmp_path / report["chip_file"])
    for model in ("mobilenet_v2", "googlenet"):
        subject = Subject(npusim.compile(model, true).graph, Lowering(true))
        beliefs = (true, coefficients_for(true)[0]), (fitted, read_cost_file(tmp_path / "cost.toml").coefficients)
        best_us, chosen_us = (latency_us(simulated(subject.by_cost(CostModel(*own)))) for own in beliefs)
        assert chosen_us < 1.02 * best_us


def test_a_chips_own_exported_profile_leaves_nothing_to_fit(cli):
    """The 310P's profiler adds 6 us to a kernel on the Cube, and none ran here."""
    cli("run", "squeezenet", "--soc", "310P3", "--out", "run")
    cli("export", "run", "--format", "msprof", "-o", "profile")
    profile = "profile/ASCEND_PROFILER_OUTPUT/kernel_details.csv"
    report = cli("calibrate", "device", profile, "--soc", "310P3", "-o", "chip.toml", "--json").json
    assert report["errors"]["all"]["before"]["p90_percent"] < 0.1
    assert npusim.load_chip("chip.toml").timing == npusim.load_chip("310P3").timing


def test_a_fit_that_is_worse_than_its_start_is_not_written(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrate, "fit", lambda samples, chip: Coefficients(overlap=1, sharing=1))
    (tmp_path / "suite.toml").write_text(SUITE)
    report = cli("calibrate", "partition", "suite.toml", *QUICK, "--small-graphs", 0).json
    assert report["kept_start"] and report["after"] == report["before"]
    assert read_cost_file(tmp_path / "cost.toml").coefficients == Coefficients()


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
