"""What is set aside reaches no fit, and is all that the score sees."""

import csv
import zlib

import pytest
from click.testing import CliRunner

import npusim
from npusim.calibration.device import presets
from npusim.calibration.device.measurements import PROFILES, kernel_cases, latencies

COLUMNS = ("Type", "Input Shapes", "Input Data Types", "Output Shapes", "Output Data Types", "Group", "Duration(us)")
SIZES = range(1000, 1012)
ASIDE = [size for size in SIZES if zlib.crc32(f"Add{size};;{size}".encode()) % 4 == 0]


@pytest.fixture
def folder(tmp_path):
    """Rows that are set aside took 100 times as long as the others."""
    for name in ("kernels", "models"):
        (tmp_path / name).mkdir()
    rows = [
        ("Add", f'"{size};;{size}"', "FLOAT;;FLOAT", size, "FLOAT", "elementwise", 200 if size in ASIDE else 2)
        for size in SIZES
    ]
    for name in PROFILES:
        with (tmp_path / "kernels" / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *rows])
    return tmp_path


def test_only_the_later_sets_lose_rows_to_it(folder):
    cases = kernel_cases(folder)
    assert 0 < len(ASIDE) < len(SIZES)
    assert [case.measured_us for case in cases if case.source == "w8a8-910b"] == [2] * (len(SIZES) - len(ASIDE))
    assert sum(case.source == "gemm-910b" for case in cases) == len(SIZES)


def test_the_score_is_written_into_the_page(folder, monkeypatch):
    monkeypatch.setattr("npusim.calibration.device.measurements.SET_ASIDE_NETWORKS", ("squeezenet",))
    latency_ms = npusim.simulate(npusim.compile("squeezenet", "310P3")).latency_us / 1.1e3
    listed = f"model,soc,latency_ms\nsqueezenet,310P3,{latency_ms}\nresnet18,310P3,99\n"
    (folder / "models" / "latencies.csv").write_text(listed)
    assert [row.name for row in latencies(folder)] == ["resnet18"]
    (folder / "tpu-v3.csv").write_text("workload,kind,shape,time_us\ngemm_8x8x8,gemm,,1\n")
    (page := folder / "page.md").write_text("Before\n<!-- set aside -->\nstale\n<!-- end -->\nAfter\n")
    assert (
        CliRunner().invoke(presets.main, [str(folder), "--score", "--chips-only", "--docs", str(page)]).exit_code == 0
    )
    text = page.read_text()
    assert text.startswith("Before\n") and text.endswith("After\n") and "stale" not in text
    assert "| whole models (310P3) | 1 | 10.0 | 10.0 | 10.0 | 100% |" in text
    assert f"| elementwise | {8 * len(ASIDE)} | 99." in text
