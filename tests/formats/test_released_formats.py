"""Files saved in each released format still open, whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import npusim
from compiler.timing.cost_file import read_cost_file
from compiler.timing.formula import Coefficients
from npusim.studies.folder import read_batch
from npusim.training.result import TrainingResult

VERSION_1 = Path(__file__).with_name("version_1")
X = np.array([[1, 1], [2, -1]], np.float32)
Y = np.maximum(X @ np.array([[1, -2], [3, 4]], np.float32), 0)
LOGITS = [0.5151, -1.7197]
"""What the release that saved decoder.plan computed from it."""


def test_a_plan_runs_with_its_weights_and_its_range():
    result = npusim.simulate(npusim.load_plan(VERSION_1 / "layer.plan"), inputs={"x": X})
    np.testing.assert_array_equal(result.outputs["y"], Y)


def test_a_plan_of_two_ranks_runs_on_its_own_system():
    result = npusim.simulate(VERSION_1.with_name("version_2") / "ranks.plan", inputs={"x": X})
    np.testing.assert_array_equal(result.outputs["y"], 5 * np.maximum(X, 0))
    np.testing.assert_array_equal(result.outputs["negated"], -5 * np.maximum(X, 0))
    assert (result.summary["chips"], result.system["server"]["gb_s"]) == (2, 10)


@pytest.mark.parametrize("version", ["version_2", "version_3"])
def test_a_sharded_language_model_keeps_its_step_its_caches_and_its_values(version):
    """Its caches and noise may be left out, and its two sequences given back to back."""
    result = npusim.simulate(VERSION_1.with_name(version) / "decoder.plan", inputs={"input_ids": [[3, 5]]})
    assert (result.summary["chips"], result.summary["batch"], result.summary["context_tokens"]) == (2, 2, 8)
    assert result.summary["model"] == "decoder" and result.summary["tpot_us"] and result.summary["kv_cache_bytes"]
    np.testing.assert_allclose(result.outputs["logits"][:, 0].astype(float), LOGITS, atol=1e-3)


def test_a_run_folder_loads_and_exports(cli, tmp_path, read_trace):
    result = npusim.load_run(VERSION_1 / "run")
    np.testing.assert_array_equal(result.outputs["y"], Y)
    assert "MatMulV2" in set(result.kernels.type)
    assert (result.summary["chips"], result.summary["cause_link_us"], set(result.kernels["rank"])) == (1, 0, {0})
    assert result.latency_us >= result.kernels.duration_us.sum() > 0
    assert cli("export", VERSION_1 / "run", "--format", "chrome", "-o", "trace.json").status == 0
    assert read_trace((tmp_path / "trace.json").read_bytes())


def test_a_cost_file_of_six_coefficients_reads_whole():
    coefficients, chip = read_cost_file(VERSION_1.with_name("version_2") / "cost.toml")
    assert coefficients == Coefficients(20, 40, 0.75, 1.25, 1.5, 0.5) and chip == {"name": "Ascend910B2"}


def test_a_chip_file_and_its_cost_model_compile_without_a_warning():
    plan = npusim.compile("gemm", VERSION_1 / "chip.toml", partition="cost", cost_model=VERSION_1 / "cost.toml")
    assert plan.chip.cores.cube == 4
    assert plan.warnings == []


def test_an_early_chip_file_is_converted_and_not_called_calibrated():
    chip = npusim.load_chip(VERSION_1 / "chip.toml")
    assert (chip.l2.bandwidth_gb_s, chip.timing.l2_efficiency) == (2 * 967, 1.5 / 2)
    assert chip.timing.core_dram_gb_s == pytest.approx(204 / 9.662)
    assert (chip.timing.cube_start_us, chip.measurement.profiler_us) == (2.263, 0.1291)
    assert chip.features.decoder_attention
    for result in (npusim.simulate(npusim.compile("gemm", chip)), npusim.simulate(VERSION_1 / "layer.plan")):
        assert "calibrate device" in result.summary["no_range_reason"] and "not calibrated" in result.warnings[0]


def test_a_later_chip_file_of_version_1_is_the_chip_that_it_was():
    chip = npusim.load_chip(VERSION_1.with_name("chip_version_1_late") / "chip.toml")
    assert (chip.cores.cube, chip.l2.bandwidth_gb_s, chip.stale_fit) == (4, 1934, False)
    assert npusim.load_chip(VERSION_1.with_name("chip_version_2") / "chip.toml") == chip


def test_older_keys_hold_in_older_files_alone(tmp_path):
    (tmp_path / "old.toml").write_text('base = "910B2"\ndram.bandwidth_gb_s = 400\ntiming.cores_to_fill_dram = 8')
    assert npusim.load_chip(tmp_path / "old.toml").timing.core_dram_gb_s == 50
    for key in ("timing.cores_to_fill_dram", "timing.profiler_us"):
        with pytest.raises(npusim.ChipError, match="has no value"):
            npusim.load_chip("910B2", {key: 1})


def test_diff_says_when_runs_come_from_different_releases(cli):
    assert cli("run", VERSION_1 / "layer.plan", "--out", "now").status == 0
    assert (
        f"A is from npusim 0.1.0, early, and B from {npusim.__version__}" in cli("diff", VERSION_1 / "run", "now").err
    )
    assert not cli("diff", "now", "now").err


def test_a_suite_and_a_sweep_open_and_take_a_rerun(cli, tmp_path):
    shutil.copytree(VERSION_1.with_name("batches_version_1"), tmp_path, dirs_exist_ok=True)
    about, rows = read_batch(tmp_path / "sweep", "sweep")
    assert (about["vary"], [row["macs"] for row in rows]) == ({"m": [16, 32]}, [16 * 256, 32 * 256])
    assert [item["name"] for item in cli("diff", "suite", "suite", "--json").json["workloads"]] == ["small"]
    assert cli("export", "suite", "--format", "html", "--no-advice", "-o", "suite.html").status == 0
    assert cli("suite", "small.toml", "--out", "suite", "--workers", 0).status == 0
    assert [row["chips"] for row in read_batch(tmp_path / "suite", "suite")[1]] == [1]


def test_a_training_folder_opens(cli):
    folder = VERSION_1.with_name("training_version_1")
    result = TrainingResult.load(folder)
    assert (result["pp"], len(result.stages), result.passes.kind[0]) == (2, 2, "forward")
    assert cli("export", folder, "--format", "html", "-o", "train.html").status == 0
