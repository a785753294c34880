"""Small graphs, and plans made from them with a kernel for each node."""

import random

import numpy as np

from compiler.ir import Constant, DType, Graph
from compiler.kernels import Lowering
from compiler.kernels.kernel import Subgraph
from compiler.ops import add_node
from compiler.options import Log, Options
from compiler.plan.build import build_plan
from compiler.plan.checker import check_plan
from compiler.plan.memory import require_fit
from compiler.plan.plan import Plan
from compiler.target import load_chip

CHIP = load_chip("Ascend910B2")
SHAPE = (8, 256)


def op(graph, kind, *inputs, name=None, stream=None, **attributes):
    node = add_node(graph, kind, inputs, attributes, name=name)
    node.stream_label = stream
    return node.outputs[0] if len(node.outputs) == 1 else node.outputs


def start(shape=SHAPE):
    graph = Graph()
    graph.info.auto_precision = "keep"
    return graph, graph.add_input("x", DType.FP32, shape)


def constant(graph, values):
    return graph.add_constant("constant", Constant.of(values))


def singly(graph):
    returned = set(graph.outputs.values())
    return [Subgraph.of([node], returned) for node in graph.nodes]


def plan_of(graph, chip=CHIP, subgraphs=None, **options):
    plan = Plan([build_plan(graph, subgraphs or singly(graph), Lowering(chip), Options(**options), Log())])
    check_plan(plan)
    require_fit(plan)
    return plan


def data(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def residual(stream=None, shape=SHAPE):
    """y = sin(x) + exp(tanh(sin(x))), in which sin(x) stays live throughout."""
    graph, x = start(shape)
    a = op(graph, "Sin", x, name="a")
    c = op(graph, "Exp", op(graph, "Tanh", a, name="b", stream=stream), name="c", stream=stream)
    graph.outputs["y"] = op(graph, "Add", a, c, name="d")
    return graph


def residual_value(x):
    return np.sin(x) + np.exp(np.tanh(np.sin(x)))


def random_graph(seed, size=24):
    """Branches, labels, views, Concat, Split, in-place ops and control edges, with the outputs that numpy gives."""
    chance = random.Random(seed)
    graph, x = start((1, 64))
    pool = [(x, data((1, 64), seed))]
    for _ in range(size):
        (a, u), stream = chance.choice(pool[-6:]), chance.choice([None, None, None, "p", "q"])
        b, v = chance.choice([pair for pair in pool if pair[0].shape == a.shape])
        kind = chance.choice(["Sin", "Sin", "Add", "Add", "Identity", "Concat", "Split", "Assign"])
        if kind == "Add":
            pool.append((op(graph, kind, a, b, stream=stream), u + v))
        elif kind == "Identity":
            pool.append((op(graph, kind, a, stream=stream), u))
        elif kind == "Concat" and u.size < 1024:
            pool.append((op(graph, kind, a, b, stream=stream, axis=1), np.concatenate([u, v], 1)))
        elif kind == "Split" and u.size > 8:
            halves = op(graph, kind, a, stream=stream, axis=1, sizes=(u.size // 2,) * 2)
            pool += zip(halves, [half.copy() for half in np.split(u, 2, 1)])
        elif kind == "Assign" and a is not b:
            u[:] = v
            pool.append((op(graph, kind, a, b, stream=stream), u))
        else:
            pool.append((op(graph, "Sin", a, stream=stream), np.sin(u)))
        if chance.random() < 0.2:
            graph.order(chance.choice(graph.nodes), graph.nodes[-1])
    returned = [pool[-1], *chance.sample(pool, 2)]
    graph.outputs = {f"y{i}": tensor for i, (tensor, _) in enumerate(returned)}
    return graph, data((1, 64), seed), {f"y{i}": value for i, (_, value) in enumerate(returned)}
