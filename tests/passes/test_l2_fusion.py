"""Slicing the batch so that a run of convolutions stays in L2."""

import pytest

from compiler.frontends.builder import Builder
from compiler.ir import symbol
from compiler.passes.l2_fusion import L2_SHARE
from compiler.target import load_chip
from tests.passes.support import checked_plan, kernels, nodes, refusals

IMAGE_BYTES = 16 * 8 * 8 * 2


def chip(images, name="310P3", **overrides):
    """Its share of L2 holds that many images, and a few small filters."""
    return load_chip(name, {"l2.size_bytes": int((images + 1.5) * IMAGE_BYTES / L2_SHARE), **overrides})


def residual_blocks(batch=8, between=lambda b, x: x):
    b = Builder()

    def conv(x):
        return b.op("Conv", x, b.weight((16, x.shape[1], 1, 1)))

    x = b.op("MaxPool", b.input("x", (batch, 16, 9, 9)), kernel=(2, 2))
    for _ in range(2):
        x = b.op("Relu", conv(between(b, b.op("Relu", conv(x)))) + x)
    b.output(b.op("ReduceMean", x, axes=(2, 3), keepdims=True))
    return b


@pytest.mark.parametrize(("images", "slices"), [(24, 1), (12, 2), (6, 4), (3, 8)])
def test_the_fewest_slices_that_fit_run_one_after_another(images, slices):
    """A block holds three images a sample: its input, the first convolution's result and its own."""
    plan = checked_plan(residual_blocks(), chip(images), 5e-3)
    assert {node.input(0).shape[0] for node in nodes(plan, "Conv")} == {8 // slices}
    assert [kernel for kernel in kernels(plan) if "Conv" in kernel] == ["Conv+Relu", "Conv+Add+Relu"] * 2 * slices
    assert not {"Split", "Concat"} & set(kernels(plan))
    assert len({node.input(1) for node in nodes(plan, "Conv")}) == 4


def test_what_is_left_whole():
    def convolutions(b, on, **options):
        return len(nodes(checked_plan(b, on, 5e-3, **options), "Conv"))

    assert convolutions(residual_blocks(), chip(3, "910B2")) == 4
    assert convolutions(residual_blocks(), chip(3), opt_level=1) == 4
    assert convolutions(residual_blocks(between=lambda b, x: b.op("Concat", x, -x, axis=1)), chip(3)) == 4
    assert convolutions(residual_blocks(between=lambda b, x: x * b.weight((8, 1, 1, 1))), chip(3)) == 4
    across_batch = residual_blocks(between=lambda b, x: x - b.op("ReduceMean", x, axes=(0,), keepdims=True))
    assert convolutions(across_batch, chip(3)) == 4
    assert "dynamic" in refusals(checked_plan(residual_blocks(symbol("n", 1, 8)), chip(3), 5e-3), "batch_slices")
