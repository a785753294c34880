"""The TopK table, row by row and refusal by refusal. Values are checked against a plain numpy sort."""

import msgspec
import numpy as np
import pytest

from compiler.driver import compile_graph
from compiler.ir import Constant, DType, Graph, symbol
from compiler.ops import add_node
from compiler.ops.constants import materialise
from compiler.options import Log, Options
from compiler.passes import optimise
from compiler.passes.topk_table import ALREADY_REWRITTEN, Query, has_long_assist, refusal
from compiler.target import load_chip
from npusim.host import run_plan
from tests.passes.support import nodes, ops, refusals

ORIGIN = Options(precision="origin")
HALF, BOTH, FLOATS = {"fp16"}, {"fp16", "fp32"}, {"fp16", "fp32", "bf16"}
ELEVEN = FLOATS | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
TABLE = [  # family, architecture, a preset if there is one, dtypes with a constant k, dtypes with a dynamic k
    ("Ascend950", 3510, "950PR", ELEVEN, ELEVEN),
    ("Ascend350", 3510, None, ELEVEN, ELEVEN),
    ("MC62", 5102, None, ELEVEN, ELEVEN),
    ("Ascend910B", 2201, "910B2", FLOATS, FLOATS),
    ("Ascend910_93", 2201, "910_9392", FLOATS, FLOATS),
    ("Ascend910", 1001, "910A", HALF, HALF),
    ("Ascend310B", 3002, "310B4", HALF, BOTH),
    ("Ascend310P", 2002, "310P3", BOTH, BOTH),
    ("Ascend610", 3102, None, BOTH, BOTH),
    ("Ascend031", 3004, None, HALF, set()),
    ("Ascend035", 0, None, set(), set()),
]


def model(shape=(3, 20), dtype="fp16", k=8, dynamic=False, k_dtype="int32", op="TopK", returned=2, **attributes):
    graph = Graph()
    x = graph.add_input("x", DType(dtype), shape)
    second = (
        graph.add_input("k", DType(k_dtype), ()) if dynamic else graph.add_constant("k", Constant.of(k, DType(k_dtype)))
    )
    attributes = {"axis": len(shape) - 1, "k": symbol("k", 1, k) if dynamic else k, **attributes}
    graph.outputs = dict(zip(("values", "indices")[:returned], add_node(graph, op, [x, second], attributes).outputs))
    return graph


def checked(graph, chip):
    plan = compile_graph(graph, load_chip(chip), ORIGIN)
    (node,), x = graph.nodes, graph.inputs["x"]
    axis, k, largest = node.attributes["axis"], int(node.attributes["k"]), node.attributes["largest"]
    data = np.random.default_rng(0).integers(0, 12, tuple(map(int, x.shape)))  # many ties
    inputs = {"x": data.astype(x.dtype.numpy)}
    if "k" in graph.inputs:
        inputs["k"] = np.array(k, graph.inputs["k"].dtype.numpy)
    indices = np.argsort(-data if largest else data, axis, kind="stable").take(range(k), axis)
    expected = {"values": np.take_along_axis(data, indices, axis), "indices": indices}
    outputs = run_plan(plan, inputs=inputs).outputs
    for name, promised in graph.outputs.items():
        assert outputs[name].dtype == promised.dtype.numpy
        np.testing.assert_array_equal(outputs[name].astype(np.int64), expected[name])
    return plan


def on_aicpu(plan):
    return [task.kernel.type for task in plan.kernel_tasks if task.kernel.engine == "AI_CPU"] == ["TopK"]


def query(family="Ascend910B", architecture=2201, **changes):
    return Query(family, architecture, "TopK", DType.FP16, (3, 20), 1, 8, DType.INT32, True)._replace(**changes)


@pytest.mark.parametrize(("family", "architecture", "preset", "constant", "dynamic"), TABLE)
def test_dtypes_of_each_family(family, architecture, preset, constant, dynamic):
    for k, allowed in ((8, constant), (None, dynamic)):
        assert {dtype for dtype in DType if not refusal(query(family, architecture, dtype=dtype, k=k))} == allowed


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(("family", "architecture", "preset", "constant", "dynamic"), [row for row in TABLE if row[2]])
def test_each_preset_rewrites_or_falls_back(family, architecture, preset, constant, dynamic, is_dynamic):
    for dtype in ("fp16", "fp32", "int32"):
        plan = checked(model(dtype=dtype, dynamic=is_dynamic), preset)
        if dtype not in (dynamic if is_dynamic else constant):
            assert on_aicpu(plan)
            assert f"no TopK kernel for {dtype}" in refusals(plan, "topk")
        else:
            assert ops(plan) == (["TopKV2"] if architecture == 3510 else ["TopKV2" if is_dynamic else "TopKD", "Cast"])


@pytest.mark.parametrize(
    ("chip", "arguments", "reason"),
    [
        ("910B2", {"sorted": False}, "always sorts"),
        ("950PR", {"k_dtype": "int16"}, "int32 or int64"),
        ("910B2", {"dynamic": True, "k_dtype": "int64"}, "cannot be int64"),
        ("910B2", {"shape": (3, 1), "k": 1}, "length 1"),
        ("910_9392", {"shape": (2, 16385), "k": 7}, "more than 32768"),
        ("310P3", {"shape": (2, 16385), "k": 1}, "more than 32768"),
        ("910B2", {"op": "TopKV2", "dtype": "int32"}, "no TopK kernel"),
    ],
)
def test_refusals_run_on_the_aicpu(chip, arguments, reason):
    plan = checked(model(**arguments), chip)
    assert on_aicpu(plan)
    assert reason in refusals(plan, "topk")


@pytest.mark.parametrize(
    ("chip", "arguments"),
    [
        ("950PR", {"sorted": False}),
        ("950PR", {"dynamic": True, "k_dtype": "int64"}),
        ("910B2", {"k_dtype": "int64"}),
        ("950PR", {"shape": (3, 1), "k": 1}),
        ("910B2", {"shape": (2, 16385), "k": 7}),
        ("310P3", {"shape": (2, 16385), "k": 8}),
        ("310P3", {"shape": (2, 16384), "k": 7}),
        ("310P3", {"shape": (symbol("n", 1, 2), 16385), "k": 7}),
        ("910B2", {"op": "TopKV2", "largest": False}),
    ],
)
def test_cases_just_beside_a_refusal_are_rewritten(chip, arguments):
    assert ops(checked(model(**arguments), chip))[0] == ("TopKV2" if chip == "950PR" else "TopKD")


def test_refusals_that_no_valid_graph_reaches():
    assert "scalar" in refusal(query(shape=(), axis=0))
    assert "out of range" in refusal(query(axis=2))
    assert "out of range" in refusal(query(axis=-3))
    assert refusal(query(axis=-2, k=2)) is None


@pytest.mark.parametrize(
    ("chip", "transpose", "kernel"), [("910B2", "TransposeD", "TopKD"), ("950PR", "Transpose", "TopKV2")]
)
def test_another_axis_is_swapped_with_the_last(chip, transpose, kernel):
    plan = checked(model((9, 2, 3, 4), axis=0, indices_dtype=DType.INT32), chip)
    assert ops(plan) == [transpose, kernel, transpose, transpose]
    assert {node.attributes["perm"] for node in nodes(plan, transpose)} == {(3, 1, 2, 0)}
    assert nodes(plan, kernel)[0].attributes["axis"] == 3


@pytest.mark.parametrize(("chip", "transposes"), [("910B2", 2), ("950PR", 3)])
def test_only_regbase_transposes_an_unused_output(chip, transposes):
    graph = model((9, 4), axis=0, returned=1)
    checked(graph, chip)
    optimise(graph, load_chip(chip), Options(precision="origin", disable_passes=("pruning",)), Log())
    assert sum(node.op.startswith("Transpose") for node in graph.nodes) == transposes


@pytest.mark.parametrize(("chip", "dynamic"), [("950PR", False), ("910B2", True), ("910B2", False)])
def test_a_second_run_changes_nothing(chip, dynamic):
    graph, log = model((9, 4), axis=0, dynamic=dynamic), Log()
    optimise(graph, load_chip(chip), ORIGIN, Log())
    once = graph.nodes
    optimise(graph, load_chip(chip), ORIGIN, log)
    assert graph.nodes == once
    expected = [ALREADY_REWRITTEN] if chip == "950PR" or dynamic else []
    assert [decision.detail for decision in log.decisions if decision.stage == "topk"] == expected
    plan = checked(model(op="TopKV2", dynamic=dynamic), chip)
    assert refusals(plan, "topk") == "".join(expected)


def test_the_assist_sequence():
    def assist(chip, rows):
        (node,) = nodes(checked(model((rows, 20)), chip), "TopKD")
        assert node.input(1).dtype is DType.FP16
        return materialise(node.input(1).constant).astype(np.int64)

    np.testing.assert_array_equal(assist("310B4", 3), np.arange(2048))
    np.testing.assert_array_equal(assist("310P3", symbol("n", 1, 3)), np.arange(2048))
    long = assist("310B4", symbol("n", 1, 3))
    np.testing.assert_array_equal(long[:4096] + long[4096:], np.arange(4096))
    assert (long[2049], long[2051], long[4096 + 2051]) == (2048, 2052, -1)
    assert has_long_assist(query("Ascend031", 3004, shape=(symbol("n", 1, 3), 20)))


def test_a_chip_of_an_unknown_family_declines():
    assert on_aicpu(checked(model(), msgspec.structs.replace(load_chip("910B2"), family="Ascend035", architecture=0)))


@pytest.mark.parametrize("precision", ["auto", "fp16", "origin"])
def test_the_table_sees_the_models_dtype_at_any_precision(precision):
    assert on_aicpu(compile_graph(model(dtype="bf16"), load_chip("310P3"), Options(precision=precision)))
