"""Folding, pruning, simplification and CSE."""

import numpy as np
import pytest

from compiler.errors import ModelError
from compiler.frontends.builder import Builder
from compiler.ir import Constant, DType, Graph
from compiler.ir.constant import Absent
from compiler.ir.printer import graph_text
from compiler.ops import OPS, add_node
from compiler.ops.verifier import verify
from compiler.options import Log, Options
from compiler.passes import optimise
from tests.passes.support import SPLIT, checked_plan, nodes, ops, refusals


def start(shape=(2, 3, 4)):
    b = Builder("g")
    return b, b.input("x", shape, "fp32")


def test_constants_fold_and_the_result_prints_stably():
    b, x = start()
    with b.stream("side"):
        b.output(y=b.op("Mul", x, b.op("Exp", b.const([1.0, 2, 3, 4], "fp32"), node_name="e"), node_name="m"))
    assert graph_text(checked_plan(b).graph, lambda op: OPS[op].defaults) == (
        "graph g\n"
        "  input %x: fp32[2,3,4]\n"
        "  const %e:0: fp32[4]\n"
        "  %m:0: fp32[2,3,4] = Mul(%x, %e:0) stream=side\n"
        "  output y = %m:0\n"
    )
    assert ops(checked_plan(b, disable_passes=("constant_folding",))) == ["Exp", "Mul"]


def test_absent_weights_fold_unread_and_are_never_taken_for_equal():
    graph = Graph()
    x = graph.add_input("x", DType.FP32, (4, 4))
    for name in "ab":
        weight = graph.add_constant(name, Constant(DType.FP32, (4, 4), Absent("the file is missing")))
        turned = add_node(graph, "Transpose", [weight], {"perm": (1, 0)}).outputs[0]
        graph.outputs[name] = add_node(graph, "Add", [x, turned]).outputs[0]
    optimise(graph, SPLIT, Options(precision="origin"), Log())
    assert [node.op for node in graph.nodes] == ["Add", "Add"]


def test_kept_nodes_are_neither_folded_nor_pruned():
    b, x = start()
    b.op("Exp", b.const([1.0], "fp32")).tensor.producer.keep = True
    b.op("Tanh", x)
    b.output(-x)
    plan = checked_plan(b)
    assert sorted(ops(plan)) == ["Exp", "Neg"]
    assert "kept" in refusals(plan, "fold")
    assert "Tanh" in ops(checked_plan(b, opt_level=1))


def test_pruning_follows_control_edges():
    b, x = start()
    b.output(b.op("Neg", x, dependencies=[b.op("Tanh", x)]))
    assert ops(checked_plan(b)) == ["Tanh", "Neg"]


def test_cse_cascades_but_knows_no_commutativity():
    b, x = start()
    y = b.input("y", x.shape, "fp32")
    b.output(b.op("Tanh", x * 2), b.op("Tanh", x * 2), x + y, y + x)
    plan = checked_plan(b)
    assert sorted(ops(plan)) == ["Add", "Add", "Mul", "Tanh"]
    assert nodes(plan, "Tanh")[0].layers == ("Tanh", "Tanh_1")


def test_cse_respects_control_edges_and_streams():
    b, x = start()
    first = b.op("Tanh", x)
    with b.stream("side"):
        second = b.op("Tanh", x)
    b.output(first, second, b.op("Tanh", x, dependencies=[second]))
    assert ops(checked_plan(b)) == ["Tanh"] * 3


def test_no_ops_and_inverse_transposes_go():
    b, x = start((1, 3, 4, 5))
    y = b.op("Transpose", b.op("Transpose", x, perm=(0, 2, 3, 1)), perm=(0, 3, 1, 2))
    y = b.op("AveragePool", b.op("Cast", y, to="fp32"), kernel=(1, 1))
    b.output(b.op("Transpose", y, perm=(1, 0, 2, 3)) ** 2)
    assert ops(checked_plan(b)) == ["Square"]


def test_a_round_trip_through_a_narrower_dtype_stays():
    b, x = start()
    b.output(b.op("Cast", b.op("Cast", x, to="fp16"), to="fp32"))
    assert ops(checked_plan(b, tolerance=0)) == ["Cast", "Cast"]


def test_readers_are_ordered_around_a_bare_in_place_op():
    graph = Graph()
    x = graph.add_input("x", DType.FP32, (4,))
    value = add_node(graph, "Neg", [x]).outputs[0]
    early = add_node(graph, "Tanh", [value])
    written = add_node(graph, "Assign", [value, graph.add_constant("c", Constant.of(np.ones(4, np.float32)))])
    graph.outputs = {"new": written.outputs[0], "old": early.outputs[0]}
    assert ops(checked_plan(graph, precision="origin")) == ["Neg", "Tanh", "Assign"]


def test_the_verifier_names_the_node_at_fault():
    b, x = start()
    y = b.op("Tanh", -x, node_name="culprit")
    b.output(y)
    verify(b.graph)
    y.tensor.dtype = DType.FP16
    with pytest.raises(ModelError, match=r"culprit.*other types"):
        verify(b.graph)
    b.graph.remove(b.graph.nodes[0])
    with pytest.raises(ModelError, match="nothing produces its input"):
        verify(b.graph)
