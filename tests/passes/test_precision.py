"""Precision modes."""

import numpy as np
import pytest

from compiler.driver import compile_graph
from compiler.errors import UnsupportedError
from compiler.frontends.builder import Builder
from compiler.ops.constants import materialise
from compiler.options import Options
from tests.passes.support import COUPLED, SPLIT, checked_plan, nodes, ops


def network(dtype="fp32"):
    b = Builder()
    hidden = b.op("Relu", b.input("x", (4, 16), dtype) @ b.weight((16, 16), dtype))
    b.output(-b.op("Softmax", hidden, axes=(1,)))
    return b


def dtypes(plan):
    return [nodes(plan, op)[0].outputs[0].dtype for op in ("MatMul", "Relu", "Softmax", "Neg")]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("fp16", ["fp16"] * 4),
        ("bf16", ["bf16"] * 4),
        ("mixed", ["fp16", "fp16", "fp32", "fp32"]),
        ("origin", ["fp32"] * 4),
        ("auto", ["fp32"] * 4),
    ],
)
def test_each_mode_keeps_the_promised_inputs_and_outputs(mode, expected):
    plan = checked_plan(network(), tolerance=0.01, precision=mode)
    assert dtypes(plan) == expected
    assert plan.graph.inputs["x"].dtype == "fp32"
    assert ops(plan).count("Cast") == (0 if expected[0] == "fp32" else 2)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_auto_falls_back_to_fp16_and_says_so(dtype):
    plan = checked_plan(network(dtype), COUPLED, 0.01)
    assert dtypes(plan) == ["fp16"] * 4
    assert any(f"has no {dtype}" in warning for warning in plan.warnings)


def test_origin_sends_a_product_that_the_cube_lacks_to_the_aicpu():
    plan = checked_plan(network(), COUPLED, precision="origin")
    assert plan.kernel_tasks[0].kernel.engine == "AI_CPU"
    assert any("AICPU" in warning for warning in plan.warnings)


def test_asking_for_a_dtype_that_the_chip_lacks_is_an_error():
    with pytest.raises(UnsupportedError, match="Ascend310P3 has no bf16"):
        compile_graph(network().graph, COUPLED, Options(precision="bf16"))
    b = Builder()
    b.output(b.op("QuantMatMul", b.input("x", (16, 32), "fp8_e4m3"), b.weight((32, 16), "fp8_e4m3")))
    with pytest.raises(UnsupportedError, match=r"fp8_e4m3.*Ascend910B2 lacks"):
        compile_graph(b.graph, SPLIT, Options())


def test_narrowing_saturates_finite_constants_only():
    b = Builder()
    b.output(b.input("x", (3,), "fp32") + b.const([-3e38, -np.inf, 1], "fp32"))
    (add,) = nodes(compile_graph(b.graph, SPLIT, Options(precision="fp16")), "Add")
    assert materialise(add.input(1).constant).tolist() == [-65504, -np.inf, 1]


def test_quantisation_scales_stay_wide():
    b = Builder()
    x = b.input("x", (16, 32), "int8", values=(-100, 100))
    weight = b.weight((32, 16), "int8", values=(-100, 100))
    b.output(b.op("QuantMatMul", x, weight, b.const(3e-8, "fp32"), out_dtype="fp32"))
    (product,) = nodes(checked_plan(b, tolerance=1e-5, precision="fp16"), "QuantMatMul")
    assert [x.dtype for x in (*product.operands, *product.outputs)] == ["int8", "int8", "fp32", "fp16"]


@pytest.mark.parametrize(("state", "dtype"), [(True, "fp16"), (False, "fp32")])
def test_an_updated_input_is_narrowed_only_if_it_stays_on_the_device(state, dtype):
    b = Builder()
    cache = b.input("cache", (4, 8), "fp32", state=state)
    b.output(-b.op("ScatterUpdate", cache, np.array([1], np.int32), -b.input("x", (1, 8), "fp32")))
    plan = checked_plan(b, tolerance=2e-3, precision="fp16")
    assert nodes(plan, "ScatterUpdate")[0].input(0) is plan.graph.inputs["cache"]
    assert plan.graph.inputs["cache"].dtype == dtype
