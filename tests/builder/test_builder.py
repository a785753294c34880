import numpy as np
import pytest

import npusim
from compiler.ops.constants import materialise
from npusim import ge
from tests.workloads.reference import run_graph


@pytest.fixture
def graph():
    with ge.Graph() as graph:
        yield graph


def node_of(handle):
    return handle.tensor.producer


def test_ops_go_by_ir_or_cann_name_and_take_everyday_attributes(graph):
    x, w = graph.input("x", (1, 3, 8, 8)), graph.weight((4, 3, 3, 3))
    for y in (ge.Conv(x, w, strides=2, pads=1), ge.Conv2D(x, w, strides=[1, 1, 2, 2], pads=[1, 1])):
        assert (node_of(y).op, y.shape, node_of(y).attributes["pads"]) == ("Conv", (1, 4, 4, 4), (1, 1, 1, 1))
    assert node_of(ge.SoftmaxV2(x, axis=-3)).attributes["axes"] == (1,)
    assert ge.Reshape(x, [-1, 4]).shape == (48, 4)
    assert ge.ReduceSum(x, [-1, 0], keep_dims=True).shape == (1, 3, 8, 1)
    assert [y.shape for y in ge.TopKV2(x, 2)] == [(1, 3, 8, 2)] * 2
    assert ge.ConcatD([x, x], concat_dim=-1).shape == (1, 3, 8, 16)


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: (2 - x) * x / 3 + abs(-x) ** 2,
        lambda x: np.arange(4) + x @ np.ones((4, 4)),
        lambda x: (x > 0.2) & ~(x >= 0.7) | (x < -1),
        lambda x: x[1, ..., None, -3::2],
        lambda x: x[:, -100:100, -1],
        lambda x: x.transpose(2, 0, 1).reshape(-1, 3),
    ],
)
def test_operators_agree_with_numpy(graph, expression):
    x = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    graph.output(y=expression(graph.input("x", x.shape, "fp32")))
    np.testing.assert_allclose(run_graph(graph.graph, {"x": x})["y"], expression(x), 1e-5)


def test_const_dtypes_follow_torchair(graph):
    values = [1.0, [], [1.0], 3, True, np.zeros(2, np.int8)]
    assert [ge.Const(value).dtype for value in values] == ["fp32", "int32", "fp64", "int64", "bool", "int8"]
    for number in (0.1, -3.14159, 1 + 2**-8, 1 + 3 * 2**-8):
        assert materialise(ge.Const(number, "bf16").tensor.constant) == np.float32(number).astype(ge.DType.BF16.numpy)


def test_names_count_up_by_type_and_explicit_ones_are_never_adjusted(graph):
    x = graph.input("x", (4,))
    copies = [ge.Clone(x), ge.Clone(x, node_name="TensorMove_1"), ge.Clone(x)]
    assert [node_of(y).name for y in copies] == ["TensorMove", "TensorMove_1", "TensorMove_2"]
    with graph.scope("block"), graph.scope("act"):
        y = ge.Relu(x)
    assert (node_of(y).name, node_of(y).layers) == ("block.act/Relu", ("block.act",))


def test_cast_is_always_added_and_dependencies_are_control_edges(graph):
    x = graph.input("x", (4,))
    first = ge.Cast(x, dst_type="DT_FLOAT16")
    copy = ge.Clone(x, dependencies=[first, x])
    assert (node_of(first).op, list(node_of(copy).after)) == ("Cast", [node_of(first)])
    assert list(node_of(graph.wait(x, copy)).after) == [node_of(copy)]


def test_streams_waits_and_core_limits_reach_the_timeline(graph):
    x = graph.input("x", (1024, 1024))
    first = ge.Exp(x, node_name="first")
    with graph.stream("side"), graph.limit_cores(2, 4):
        graph.output(first, ge.Abs(graph.wait(x, first), node_name="second"))
    kernels = npusim.simulate(npusim.compile(graph)).kernels.set_index("name")
    assert kernels.stream["first"] != kernels.stream["second"]
    assert kernels.vector_cores["second"] <= 4 < kernels.vector_cores["first"]
    assert kernels.start_us["second"] >= kernels.start_us["first"] + kernels.duration_us["first"]


def test_an_in_place_op_gets_a_protective_copy_that_the_compiler_removes(graph):
    cache = graph.input("cache", (8, 16), state=True)
    ge.ScatterUpdate(cache, [5], graph.input("row", (1, 16)))
    graph.output(total=ge.ReduceSum(cache, 0))
    assert sorted(node.op for node in graph.graph.nodes) == ["Assign", "ReduceSum", "ScatterUpdate", "TensorMove"]
    result = npusim.simulate(npusim.compile(graph), {"cache": np.ones((8, 16)), "row": np.full((1, 16), 3)})
    assert list(result.kernels.type) == ["ScatterUpdate", "ReduceSumD"]
    assert (result.outputs["total"] == 10).all()


@pytest.mark.parametrize("streams", [1, 3])
def test_values_from_before_a_write_stay_as_they_were(graph, streams):
    a, b = (graph.input(name, (64, 64), state=True) for name in "ab")
    view, old_a = a.reshape(-1), a.alias()
    ge.Assign(a, b)
    ge.Assign(b, old_a)
    graph.output(late=view * 2, old=view, a=a, b=b)
    inputs = {"a": np.ones((64, 64)), "b": np.full((64, 64), 5)}
    outputs = npusim.simulate(npusim.compile(graph, streams=streams), inputs).outputs
    assert {name: set(y.flat) for name, y in outputs.items()} == {"late": {2}, "old": {1}, "a": {5}, "b": {1}}


def test_symbols_pass_through_reshape_and_slicing(graph):
    x = graph.input("x", (ge.symbol("n", 1, 8), 6), "fp32")
    graph.output(y=x.reshape(-1, 3)[1:])
    data = np.arange(18).reshape(3, 6)
    assert (npusim.simulate(npusim.compile(graph), {"x": data}).outputs["y"] == data.reshape(-1, 3)[1:]).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: ge.Rellu(x), "Did you mean 'Relu'"),
        (lambda g, x: ge.LeakyRelu(x, alpah=1), "Did you mean 'alpha'"),
        (lambda g, x: ge.Concat(x, x), "needs the attribute 'axis'"),
        (lambda g, x: ge.MatMul(x), "cannot take the inputs"),
        (lambda g, x: ge.Add(x), "takes 2 input"),
        (lambda g, x: ge.Relu(x, x), "takes 1 input"),
        (lambda g, x: ge.Relu(x, axis=1), "no attribute 'axis'"),
        (lambda g, x: ge.Softmax(x, axis=2), "axis 2"),
        (lambda g, x: x.reshape(-1, -1), "all sizes but one"),
        (lambda g, x: x @ x, "inner dimensions"),
        (lambda g, x: x.to("fp61"), "no dtype"),
        (lambda g, x: x + "one", "does not hold numbers"),
        (lambda g, x: x[5], "outside"),
        (lambda g, x: bool(x > 0), "no value"),
        (lambda g, x: ge.Clone(1.0), "needs a graph tensor"),
        (lambda g, x: ge.Clone(x, dependencies=[1]), "must be a graph tensor"),
        (lambda g, x: ge.Clone(x, node_name=" "), "blank"),
        (lambda g, x: ge.Clone(x, node_name="x"), "already taken"),
        (lambda g, x: ge.Const(x), "is a graph tensor"),
        (lambda g, x: x + ge.Graph().input("y", (1,)), "another graph"),
        (lambda g, x: g.input("y", (-1, 3)), "ge.symbol"),
        (lambda g, x: g.input("y", (2**40, 2**40)), "overflows"),
        (lambda g, x: g.limit_cores(0, 1), "positive"),
        (lambda g, x: npusim.compile(g), "no output"),
    ],
)
def test_mistakes_are_named(graph, mistake, message):
    with pytest.raises(npusim.Error, match=message):
        mistake(graph, graph.input("x", (2, 3)))


def test_numpy_integers_serve_as_indices_and_axes(graph):
    x = graph.input("x", (2, 3, 4), "fp32")
    graph.output(y=x.permute(*np.argsort([2, 0, 1]))[np.int64(-1), np.int32(1) :])
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_array_equal(run_graph(graph.graph, {"x": values})["y"], values.transpose(1, 2, 0)[-1, 1:])
