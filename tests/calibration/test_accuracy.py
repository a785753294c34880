"""The shipped presets against silicon where the measurements are at hand, and against pinned figures everywhere."""

import pytest

import npusim
from npusim.calibration.device.cases import simulate
from npusim.calibration.device.presets import PROFILES, measured_cases
from npusim.calibration.device.report import errors_by_group
from npusim.silicon.profiles import read_profile

# Median and p90 error in percent: about a tenth above what the presets reach on the rows that they were fitted to.
LIMITS = {
    "attention": (9.8, 18),
    "conv": (13.7, 43),
    "elementwise": (12.3, 52),
    "layout": (18.1, 55),
    "matmul": (9.1, 36),
    "reduction": (22.2, 64),
    "topk": (16.4, 43),
    "whole models": (7.5, 18),
}
PINNED_US = [
    ("gemm", "910B1", {}, 444.1),
    ("gemm", "910B1", {"m": 16}, 16.72),
    ("attention", "910B1", {}, 404.4),
    ("attention", "950PR", {}, 139.4),
    ("conv2d", "910B-gen1", {}, 36.23),
    ("elementwise", "910B2", {}, 54.3),
    ("softmax", "950PR", {}, 29.41),
    ("layer_norm", "910A", {}, 153.6),
    ("transpose", "910B4", {}, 82.08),
    ("topk", "910B2", {}, 30.28),
    ("resnet50", "310P3", {"batch": 8}, 2338.0),
    ("bert_base", "310P3", {}, 2352.0),
    ("mobilenet_v2", "310B1", {}, 845.6),
]


def test_accuracy_against_silicon_has_not_regressed(shared):
    cases = list(measured_cases(shared / "silicon"))
    pairs = []
    for timing in {case.chip.timing for case in cases}:
        own = [case for case in cases if case.chip.timing == timing]
        pairs += zip(own, simulate(own, timing))
    errors = errors_by_group(pairs)
    assert errors.keys() == LIMITS.keys()
    worse = {name: found for name, found in errors.items() if found[1] > LIMITS[name][0] or found[2] > LIMITS[name][1]}
    assert worse == {}
    for name in PROFILES:
        rows = read_profile(shared / "silicon" / "kernels" / f"{name}.csv").rows
        assert sum(case.source == name for case in cases) == len(set(rows))


@pytest.mark.parametrize(("model", "soc", "params", "latency_us"), PINNED_US)
def test_predictions_have_not_moved(model, soc, params, latency_us):
    """After a deliberate change to the device or its kernels, refit the presets and then update these."""
    assert npusim.simulate(npusim.compile(model, soc, params=params)).latency_us == pytest.approx(latency_us, rel=0.01)
