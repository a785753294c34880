"""The shipped presets against silicon where the measurements are at hand, and against pinned figures everywhere."""

import pytest

import npusim
from compiler.target import load_chip
from npusim.calibration.device.cases import of_latency, simulate
from npusim.calibration.device.measurements import kernel_cases, latencies, profiles
from npusim.calibration.device.report import errors_by_group

# Median and p90 error in percent: about a tenth above what the presets reach on the rows that they were fitted to.
LIMITS = {
    "attention": (9.8, 27),
    "conv": (13, 38),
    "elementwise": (12.5, 53),
    "gather": (15, 80),
    "layout": (18.5, 58),
    "matmul": (8.5, 37),
    "moe": (11, 33),
    "pool": (20, 39),
    "quant_matmul": (8.5, 23),
    "reduction": (15.5, 54),
    "topk": (16, 44),
}
PINNED_US = [
    ("gemm", "910B1", {}, 467.6),
    ("gemm", "910B1", {"m": 16}, 18.34),
    ("attention", "910B1", {}, 377.8),
    ("attention", "950PR", {}, 179.5),
    ("conv2d", "910B-gen1", {}, 34.90),
    ("elementwise", "910B2", {}, 51.23),
    ("softmax", "950PR", {}, 30.10),
    ("layer_norm", "910A", {}, 301.9),
    ("transpose", "910B4", {}, 86.36),
    ("topk", "910B2", {}, 33.04),
    ("resnet50", "310P3", {"batch": 8}, 2222.0),
    ("bert_base", "310P3", {}, 2006.0),
    ("mobilenet_v2", "310B1", {}, 838.9),
]


def test_every_fitted_kernel_is_predicted_as_well_as_before(shared):
    cases = kernel_cases(shared / "silicon")
    assert len(cases) == sum(len(set(profile.rows)) for _, _, profile in profiles(shared / "silicon"))
    errors = errors_by_group(zip(cases, simulate(cases)))
    assert errors.keys() == LIMITS.keys()
    worse = {name: found for name, found in errors.items() if found[1] > LIMITS[name][0] or found[2] > LIMITS[name][1]}
    assert worse == {}


def test_fitted_networks_are_predicted_as_well_as_before(shared):
    """At batch 4, which is cheap to compile and which nearly every network has."""
    listed = [row for row in latencies(shared / "silicon") if row.input_shape.split(":")[1].startswith("4,")]
    cases = [of_latency(row, "", load_chip(row.soc)) for row in listed]
    (errors,) = errors_by_group(zip(cases, simulate(cases))).values()
    assert errors.rows > 35 and errors.median_percent < 9.5 and errors.mean_percent < 13


@pytest.mark.parametrize(("model", "soc", "params", "latency_us"), PINNED_US)
def test_predictions_have_not_moved(model, soc, params, latency_us):
    """After a deliberate change to the device or its kernels, refit the presets and then update these."""
    assert npusim.simulate(npusim.compile(model, soc, params=params)).latency_us == pytest.approx(latency_us, rel=0.01)
