"""Calibration recovers the parameters behind a noisy profile that the simulator itself made."""

import csv
import math
import random

import pytest

import npusim
from compiler.target import load_chip
from npusim.silicon.profiles import read_profile
from npusim.silicon.replay.prediction import predict

HIDDEN = {"dram_efficiency": 0.55, "core_start_us": 0.2, "cube_start_us": 7.0}
COLUMNS = ("Type", "Input Shapes", "Input Data Types", "Output Shapes", "Output Data Types", "Cache", "Duration(us)")


def write(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([COLUMNS, *rows])
    return path


@pytest.fixture
def profile(tmp_path):
    generator, rows = random.Random(0), []
    for _ in range(60):
        m, n, k = (2 ** generator.randint(4, 13) for _ in range(3))
        size, cache = 2 ** generator.randint(8, 28), generator.choice(("cold", "warm", ""))
        rows.append(["MatMulV2", f"{m},{k};{k},{n}", "FLOAT16;FLOAT16", f"{m},{n}", "FLOAT16", cache, ""])
        rows.append(["Add", f"{size};{size}", "FLOAT16;FLOAT16", size, "FLOAT16", cache, ""])
    chip = load_chip("910B2", {f"timing.{name}": value for name, value in HIDDEN.items()})
    for row, prediction in zip(rows, predict(read_profile(write(tmp_path / "shapes.csv", rows)).rows, chip)):
        slow_path = 6 if generator.random() < 0.05 else 1
        row[-1] = f"{prediction.duration_us * math.exp(generator.gauss(0, 0.03)) * slow_path:.3f}"
    return write(tmp_path / "profile.csv", rows)


def test_known_parameters_are_recovered(cli, profile, tmp_path):
    report = cli("calibrate", "device", profile, "--soc", "910B2", "-o", "chip.toml", "--json").json
    timing = load_chip(tmp_path / "chip.toml").timing
    assert {name: getattr(timing, name) for name in HIDDEN} == pytest.approx(HIDDEN, rel=0.12)
    errors = report["errors"]["all"]
    assert errors["before"]["median_percent"] > 25
    assert errors["after"]["median_percent"] < errors["held_out"]["median_percent"] + 1 < 6
    assert {"sort_cycles", "aicpu_operation_ns"} <= set(report["undetermined"])
    assert "core_start_us" not in report["undetermined"]


def test_a_list_of_latencies_is_fitted_for_its_own_chip_only(cli, tmp_path):
    rows = "model,soc,latency_ms\nsqueezenet,310P3,0.9\nresnet18,310P3,1.3\nresnet18,310B1,9\n"
    (tmp_path / "latencies.csv").write_text(rows)
    done = cli("calibrate", "device", "latencies.csv", "--soc", "310P3", "-o", "chip.toml", "--folds", "0")
    assert done.status == 0 and "left out 1 rows" in done.err
    assert cli("run", "resnet18", "--soc", "chip.toml", "--json").json["latency_us"] == pytest.approx(1300, rel=0.2)


def test_a_profile_without_durations_is_refused(cli, tmp_path):
    path = write(tmp_path / "shapes.csv", [["Relu", 4096, "FLOAT16", 4096, "FLOAT16", "", ""]])
    done = cli("calibrate", "device", path, "-o", "chip.toml")
    assert done.status == 2 and "duration" in done.err
    assert not (tmp_path / "chip.toml").exists()


def test_values_that_describe_measuring_load_under_their_older_keys(tmp_path):
    (tmp_path / "chip.toml").write_text('base = "910B2"\n[timing]\nprofiler_us = 3\nin_model_hit_share = 0.5\n')
    chip = load_chip(tmp_path / "chip.toml", {"measurement.timer_gap_us": 7})
    own = chip.measurement
    assert (own.profiler_us, own.in_model_hit_share, own.timer_gap_us) == (3, 0.5, 7)
    assert chip.timing == load_chip("910B2").timing


def test_a_graph_pays_for_its_start_once_and_a_lone_kernel_not_at_all():
    def added_us(model):
        chips = (load_chip("310P3", {"timing.graph_start_us": start_us}) for start_us in (0, 300))
        before, after = (npusim.simulate(npusim.compile(model, chip)).latency_us for chip in chips)
        return after - before

    assert added_us("squeezenet") == pytest.approx(300)
    assert added_us("softmax") == pytest.approx(0, abs=1e-6)
