"""Storage formats, TransData, AIPP and UB fusion."""

import numpy as np
import pytest

from compiler.frontends.builder import Builder
from compiler.ir import ND, Format, Layout, symbol
from compiler.target import load_chip
from tests.passes.support import COUPLED, SPLIT, checked_plan, counts, kernels, nodes, ops, refusals

HALF = 5e-3


def conv(b, x, width, size=1):
    return b.op("Conv", x, b.weight((width, x.shape[1], size, size), x.dtype), pads=(size // 2,) * 4)


def convolutions(between, width=32, batch=2):
    b = Builder()
    b.output(conv(b, between(b, conv(b, b.input("x", (batch, 3, 6, 6)), width, 3)), 5))
    return b


def test_padding_costs_real_bytes():
    (first, _) = nodes(checked_plan(convolutions(lambda b, x: x), COUPLED, HALF), "Conv")
    x, weight = first.operands
    assert (x.storage_shape, x.nbytes) == ((2, 1, 6, 6, 16), 2 * 36 * 16 * 2)
    assert (weight.layout.format, weight.storage_shape, weight.producer) == (Format.FRACTAL_Z, (9, 2, 16, 16), None)


@pytest.mark.parametrize(
    ("between", "width", "conversions"),
    [
        (lambda b, x: b.op("MaxPool", b.op("Relu", x), kernel=(2, 2)), 17, 2),
        (lambda b, x: x * b.op("Sigmoid", conv(b, b.op("ReduceMean", x, axes=(2, 3), keepdims=True), 17)), 17, 2),
        (lambda b, x: b.op("Concat", x, -x, axis=1), 32, 2),
        (lambda b, x: b.op("Concat", x, -x, axis=1), 17, 5),
        (lambda b, x: b.op("Split", x, axis=1, sizes=(16, 1))[1], 17, 2),
        (lambda b, x: b.op("Split", x, axis=1, sizes=(1, 16))[1], 17, 4),
        (lambda b, x: b.op("Slice", x, starts=(0, 16, 1, 0), sizes=(2, 16, 4, 6)), 32, 2),
        (lambda b, x: b.op("Resize", x, sizes=(2, 17, 12, 12)), 17, 2),
        (lambda b, x: b.op("Softmax", x, axes=(1,)), 32, 4),
    ],
)
def test_nc1hwc0_spreads_through_ops_that_keep_blocks_whole(between, width, conversions):
    assert counts(checked_plan(convolutions(between, width), COUPLED, HALF))["TransData"] == conversions


def test_formats_spread_with_a_symbolic_batch_but_not_when_switched_off():
    b = convolutions(lambda b, x: b.op("Relu", x), batch=symbol("n", 1, 4))
    assert counts(checked_plan(b, COUPLED, HALF))["TransData"] == 2
    assert counts(checked_plan(b, COUPLED, HALF, disable_passes=("format_propagation",)))["TransData"] == 4


def test_c0_follows_the_dtype():
    for dtype, op, c0 in (("fp16", "Conv", 16), ("fp32", "Conv", 8), ("int8", "QuantConv", 32)):
        b = Builder()
        b.output(b.op(op, b.input("x", (1, 3, 4, 4), dtype), b.weight((5, 3, 1, 1), dtype, values=(-2, 2))))
        assert nodes(checked_plan(b, SPLIT, HALF), op)[0].input(0).layout == Layout(Format.NC1HWC0, c0)


def heads(length):
    b = Builder()
    x = b.input("x", (2, length, 32))
    q, k = (b.op("Reshape", x @ b.weight((32, 32)), shape=(2, length, 2, 16)) for _ in range(2))
    scores = b.op("Transpose", q, perm=(0, 2, 1, 3)) @ b.op("Transpose", k, perm=(0, 2, 3, 1))
    b.output(b.op("Softmax", scores * 0.25, axes=(3,)))
    return b


def test_fractals_last_from_matmul_to_matmul_where_rows_are_whole():
    expected = ["TransData", *["MatMul", "ConfusionTranspose"] * 2, "MatMul+Mul", "Softmax", "TransData"]
    assert kernels(checked_plan(heads(16), COUPLED, HALF)) == expected
    assert counts(checked_plan(heads(16), COUPLED, HALF, disable_passes=("transdata_removal",)))["TransData"] == 7
    ragged = checked_plan(heads(5), COUPLED, HALF)
    assert [counts(ragged)[op] for op in ("Transpose", "ConfusionTranspose", "TransData")] == [2, 0, 6]
    assert "TransData" not in ops(checked_plan(heads(16), SPLIT, HALF))


def test_a_conversion_and_its_inverse_cancel():
    b = Builder()
    there = b.op("TransData", -b.input("x", (1, 3, 4, 4)))
    there.tensor.layout = Layout(Format.NC1HWC0, 16)
    b.output(-b.op("TransData", there))
    assert ops(checked_plan(b)) == ["Neg", "Neg"]


def test_aipp_and_small_channel_change_the_first_convolution_only():
    b = convolutions(lambda b, x: x)
    pixels = {"x": np.random.default_rng(0).integers(0, 256, (2, 3, 6, 6)).astype(np.float16)}
    plan = checked_plan(b, COUPLED, HALF, pixels, aipp=True, small_channel=True)
    assert ops(plan) == ["Conv", "Conv", "TransData"]
    first, second = nodes(plan, "Conv")
    assert (first.input(0).dtype, first.input(0).layout) == ("uint8", ND)
    assert (first.input(1).layout.c0, second.input(1).layout.c0) == (4, 16)
    assert nodes(checked_plan(b, COUPLED, HALF, small_channel=True), "Conv")[0].input(0).nbytes == 2 * 36 * 4 * 2


def test_aipp_without_an_image_warns():
    assert any("--aipp" in warning for warning in checked_plan(heads(16), COUPLED, HALF, aipp=True).warnings)


def epilogue():
    b = Builder()
    y = b.op("Relu", b.input("x", (16, 16)) @ b.weight((16, 16)))
    b.output(b.op("Tanh", y + b.input("residual", (16, 16))))
    return b


def test_a_cube_op_takes_its_followers_but_only_fixpipe_ones_without_ub_fusion():
    assert kernels(checked_plan(epilogue(), SPLIT, HALF)) == ["MatMul+Relu+Add+Tanh"]
    assert kernels(checked_plan(epilogue(), load_chip("950PR"), HALF)) == ["MatMul+Relu", "Add", "Tanh"]
    assert kernels(checked_plan(epilogue(), SPLIT, HALF, opt_level=1)) == ["MatMul", "Relu", "Add", "Tanh"]


def test_elementwise_ops_do_not_join_around_an_op_that_cannot():
    b = Builder()
    y = -b.input("x", (4, 16))
    b.output(b.op("Tanh", y + b.op("Softmax", y, axes=(1,))))
    assert kernels(checked_plan(b, SPLIT, HALF)) == ["Neg", "Softmax", "Add+Tanh"]


def test_the_limits_of_28_ops_and_6_readers():
    b = Builder()
    y = b.input("x", (4, 16))
    for _ in range(30):
        y = -y
    b.output(y)
    assert [kernel.count("Neg") for kernel in kernels(checked_plan(b))] == [2, 28]
    b = Builder()
    y = -b.input("x", (4, 16))
    b.output(sum((y * factor for factor in range(2, 8)), y))
    plan = checked_plan(b, SPLIT, HALF)
    assert kernels(plan)[0] == "Neg"
    assert "more than 6" in refusals(plan, "elementwise")


def test_a_group_whose_tiles_do_not_fit_is_cut():
    b = Builder()
    b.output(sum((b.input(f"x{index}", (64, 1024)) for index in range(24)), b.input("x", (64, 1024))))
    assert len(kernels(checked_plan(b, SPLIT, HALF))) == 1
    plan = checked_plan(b, load_chip("910B2", {"core.ub_bytes": 96}), HALF)
    assert len(kernels(plan)) > 1
    assert refusals(plan, "elementwise")
