"""Compile a built graph, run it through its plan, and compare with plain numpy over the graph as it was written."""

from collections import Counter

import numpy as np

from compiler.driver import compile_graph
from compiler.ops import OPS, Family, evaluate
from compiler.ops.constants import materialise
from compiler.options import Options
from compiler.plan.sizes import bind_graph
from compiler.target import load_chip
from npusim.host import run_plan

SPLIT = load_chip("Ascend910B2")
COUPLED = load_chip("Ascend310P3")
COUPLED_FP32 = load_chip("Ascend310P3", {"cube_depth.fp32": 8})
"""It uses FRACTAL_NZ, yet is exact enough for tight tolerances."""


def random_inputs(graph, seed=0):
    generator, ranges = np.random.default_rng(seed), graph.info.input_ranges
    return {
        name: generator.uniform(*ranges.get(name, (-2, 2)), tuple(map(int, x.shape))).astype(x.dtype.numpy)
        for name, x in graph.inputs.items()
    }


def reference(graph, inputs):
    """No pass, layout or address takes part: every tensor is an array of its own."""
    values = {graph.inputs[name]: array for name, array in inputs.items()}
    values |= {x: materialise(x.constant) for x in graph.tensors() if x.constant}
    for node in graph.nodes:
        values |= zip(node.outputs, evaluate(node.op, node.attributes, [x and values[x] for x in node.inputs]))
    return {name: values[x] for name, x in graph.outputs.items()}


def assert_close(found, expected, tolerance):
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        wide = array.astype(np.float64)
        limit = tolerance * max(1, np.abs(wide[np.isfinite(wide)]).max(initial=0))
        np.testing.assert_allclose(found[name].astype(np.float64), wide, rtol=0, atol=limit, err_msg=name)


def checked_plan(graph, chip=SPLIT, tolerance=1e-4, inputs=None, sizes=None, **options):
    """The plan, once its values are known to equal the reference's."""
    graph = getattr(graph, "graph", graph)
    plan = compile_graph(graph, chip, Options(**options))
    graph = bind_graph(graph, sizes) if sizes else graph
    inputs = inputs or random_inputs(graph)
    expected = reference(graph, inputs)
    assert_close(run_plan(plan, inputs={name: x.copy() for name, x in inputs.items()}).outputs, expected, tolerance)
    return plan


def ops(plan):
    """The ops that need a kernel, in order."""
    return [node.op for node in plan.graph.nodes if OPS[node.op].family is not Family.VIEW]


def counts(plan):
    return Counter(ops(plan))


def nodes(plan, op):
    return [node for node in plan.graph.nodes if node.op == op]


def kernels(plan):
    """Each kernel's ops, such as `Conv+Relu`."""
    op_of = {node.name: node.op for node in plan.graph.nodes}
    return ["+".join(op_of[name] for name in task.nodes) for task in plan.kernel_tasks]


def refusals(plan, rule):
    return " | ".join(
        decision.detail for decision in plan.ranks[0].decisions if decision.rule == rule and not decision.applied
    )
