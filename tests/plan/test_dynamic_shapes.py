import numpy as np
import pytest

from compiler.driver import compile_graph
from compiler.errors import OptionError, ShapeError
from compiler.ir import Constant, DType, Graph, symbol
from compiler.ir.constant import Dims
from compiler.options import Options
from compiler.plan.binding import bind_plan
from compiler.plan.checker import check_plan
from compiler.shapes import parse_shapes
from npusim.host import run_plan
from tests.plan.plans import CHIP, constant, data, op, plan_of, start

WEIGHTS = data((64, 32), 1)


def network(shape):
    """The rows of relu(x W), each times their number, in one vector."""
    graph, x = start(shape)
    count = graph.add_constant("count", Constant(DType.FP32, (), Dims((shape[0],))))
    y = op(graph, "Mul", op(graph, "Relu", op(graph, "MatMul", x, constant(graph, WEIGHTS))), count)
    graph.outputs["y"] = op(graph, "Reshape", y, shape=(shape[0] * 32,))
    return graph


def check_values(plan, rows):
    x = data((rows, 64))
    execution = run_plan(plan, inputs={"x": x})
    np.testing.assert_allclose(execution.outputs["y"], (np.maximum(x @ WEIGHTS, 0) * rows).ravel(), atol=1e-3 * rows)
    return execution


def test_atc_syntax():
    shapes, gears = parse_shapes(" input:0:1, 3,224;scale: ;ids:1~8,16;")
    assert shapes == {"input:0": (1, 3, 224), "scale": (), "ids": (symbol("ids.0", 1, 8), 16)}
    assert gears == ()
    assert (
        parse_shapes({"ids": [(1, 8), np.int64(16)]})[0] == parse_shapes('"ids：1～8，16"')[0] == {"ids": shapes["ids"]}
    )


@pytest.mark.parametrize(
    ("text", "flag", "gears"),
    [
        ("x:-1,3;y:-1", {"dynamic_batch_size": "1,4"}, [(1,), (4,)]),
        ("x:1,3,-1,-1", {"dynamic_image_size": "32,48;64,16"}, [(32, 48), (64, 16)]),
        ("x:-1,2;y:3,-1", {"dynamic_dims": [(1, 2), (3, 4)]}, [(1, 2), (3, 4)]),
    ],
)
def test_gear_flags(text, flag, gears):
    assert [tuple(gear.values()) for gear in parse_shapes(text, **flag)[1]] == gears


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("1,3", {}, "lacks its input's name"),
        ("x:1;x:2", {}, "two shapes"),
        ("x:1,,3", {}, "dimension ''"),
        ("x:1.5", {}, "dimension '1.5'"),
        ("x:8~1", {}, "lower first"),
        ("x:1~-1", {}, "both of its bounds"),
        ("x:-1", {}, "no upper bound"),
        ("x:1", {"dynamic_batch_size": "1,2"}, "needs a -1"),
        ("x:1,-1", {"dynamic_batch_size": "1,2"}, "first position"),
        ("x:-1", {"dynamic_batch_size": "1"}, "2 to 100"),
        ("x:-1", {"dynamic_batch_size": "2,2"}, "twice"),
        ("x:-1,1~4", {"dynamic_batch_size": "1,2"}, "range"),
        ("x:-1,-1", {"dynamic_dims": "1,2;3"}, "positive size for each"),
        ("x:-1,-1", {"dynamic_image_size": "1,2;3,4"}, "NCHW"),
        ("x:-1", {"dynamic_batch_size": "1,2", "dynamic_dims": "1;2"}, "exclude"),
    ],
)
def test_wrong_shapes_are_explained(text, flags, message):
    with pytest.raises(OptionError, match=message):
        parse_shapes(text, **flags)


@pytest.mark.parametrize("rows", [0, 1, 17, 300])
def test_a_range_is_bound_to_real_sizes_at_the_same_offsets(rows):
    plan = compile_graph(network((symbol("rows", 0, 300), 64)), CHIP)
    bound = check_values(plan, rows).plan
    check_plan(bound)
    assert all(bound.addresses[name][:2] == address[:2] for name, address in plan.addresses.items())
    assert sum(task.kernel.macs for task in bound.kernel_tasks) == rows * 64 * 32


def test_a_range_pays_for_host_tiling_and_a_gear_does_not():
    shapes, gears = parse_shapes("x:-1,64", dynamic_batch_size="2,16,8")
    ranged, geared = (compile_graph(network(shapes["x"]), CHIP, Options(gears=g)) for g in ((), gears))
    runs = [check_values(plan, 8) for plan in (ranged, geared)]
    tiling_us = [sum(c.end_us - c.start_us for c in run.timeline.host if c.name.startswith("tile")) for run in runs]
    assert tiling_us == pytest.approx([len(ranged.kernel_tasks) * CHIP.host.tiling_us, 0])
    assert run_plan(geared).plan.graph.inputs["x"].shape == run_plan(ranged).plan.graph.inputs["x"].shape == (16, 64)
    with pytest.raises(ShapeError, match=r"No gear matches x: \[3, 64\].*\[2, 64\]; \[16, 64\]"):
        bind_plan(geared, {"x": (3, 64)})


@pytest.mark.parametrize("shape", [(9, 64), (1, 64), (4, 63), (4,)])
def test_a_shape_outside_the_range_is_refused(shape):
    with pytest.raises(ShapeError, match=r"compiled for \[2~8, 64\]"):
        bind_plan(compile_graph(network((symbol("rows", 2, 8), 64)), CHIP), {"x": shape})


@pytest.mark.parametrize(("names", "message"), [("nn", "tied to others"), ("nm", "do not suit node 'Concat'")])
def test_sizes_that_disagree_are_refused(names, message):
    graph = Graph()
    a, b = (graph.add_input(x, DType.FP32, (symbol(name, 2, 8), 4)) for x, name in zip("ab", names))
    graph.outputs["y"] = op(graph, "Concat", a, b, axis=1)
    with pytest.raises(ShapeError, match=message):
        bind_plan(plan_of(graph), {"a": (3, 4), "b": (5, 4)})


def test_a_size_that_depends_on_data_reaches_later_kernels_and_the_output():
    graph, x = start((symbol("rows", 1, 4), 10))
    k = symbol("#k", 0, 10)
    top, _ = op(graph, "TopK", x, graph.add_input("k", DType.INT64, ()), axis=1, k=k)
    graph.outputs["y"] = op(graph, "Neg", op(graph, "Reshape", top, shape=(x.shape[0] * k,)))
    plan, values = plan_of(graph), data((3, 10))
    runs = [run_plan(plan, inputs={"x": values, "k": size}) for size in (2, 7)]
    for run, size in zip(runs, (2, 7)):
        np.testing.assert_array_equal(run.outputs["y"], np.sort(-values)[:, :size].ravel())
    assert runs[0].timeline.tasks[-1].end_us == runs[1].timeline.tasks[-1].end_us
