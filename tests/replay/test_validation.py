import pytest

from compiler.target import load_chip
from npusim.results.evidence import Checked, validate, write_record


def test_the_share_and_the_error_are_weighted_by_time(tmp_path):
    checks = [Checked(2201, "matmul", "fp16", predicted, 100) for predicted in (90, 105, 120)]
    checks += [Checked(2201, "conv", "fp16", 140, 100)] * 3
    checks += [Checked(2201, "topk", "fp16", 100, 100)] * 2
    write_record(checks, record := tmp_path / "record.toml")
    kernels = [("matmul", "fp16", 30), ("conv", "fp16", 10), ("matmul", "int8", 50), ("topk", "fp16", 10)]
    found = validate(load_chip("910B3"), kernels, record)
    assert found == pytest.approx((0.4, (30 * 10 + 10 * 40) / 40, (30 * 18 + 10 * 40) / 40))
    assert validate(load_chip("310P3"), kernels, record) == (0, None, None)
    assert validate(load_chip("910B3"), [], record) == (0, None, None)
