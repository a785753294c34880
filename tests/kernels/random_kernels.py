"""Seeded subgraphs of every kernel family, with awkward sizes."""

import math

from compiler.ir import DType, Format, Graph, Layout
from compiler.kernels import Subgraph
from compiler.ops import add_node

CHIPS = ("910B2", "910B4", "310P3", "310B1", "910A", "950PR")


def size(generator, largest):
    """Log-uniform, and a round number half of the time."""
    value = int(math.exp(generator.uniform(0, math.log(largest))))
    return 1 << value.bit_length() - 1 if generator.random() < 0.5 else value


def _matmul(generator):
    m, n, k = (size(generator, 3000) for _ in range(3))
    batch = (size(generator, 24),) * (generator.random() < 0.3)
    return "MatMul", [(*batch, m, k), (*batch, k, n), (n,)], {}, generator.choice(([], ["Relu"], ["Gelu"], ["Add"]))


def _conv(generator):
    channels, side, window = size(generator, 512), 6 + size(generator, 100), generator.choice((1, 3, 5))
    groups, outputs = generator.choice(((1, size(generator, 512)), (channels, channels)))
    attributes = {"groups": groups, "strides": (generator.choice((1, 2)),) * 2, "pads": (window // 2,) * 4}
    shapes = [(size(generator, 16), channels, side, side), (outputs, channels // groups, window, window), (outputs,)]
    return "Conv", shapes, attributes, generator.choice(([], ["Relu"], ["Add", "Relu"]))


def _attention(generator):
    batch, heads, group, queries = size(generator, 4), size(generator, 8), size(generator, 4), size(generator, 700)
    keys = (batch, heads, queries + size(generator, 700) - 1, 64)
    return "Attention", [(batch, heads * group, queries, 64), keys, keys], {"causal": generator.random() < 0.5}, []


def _vector(generator):
    shape = (size(generator, 40), size(generator, 600), 1 + size(generator, 600))
    axis = generator.randrange(3)
    return generator.choice(
        (
            ("Add", [shape, shape], {}, ["Sigmoid"]),
            ("Mul", [shape, (*shape[:2], 1)], {}, []),
            ("Softmax", [shape], {"axes": (axis,)}, []),
            ("LayerNorm", [shape, shape[2:], shape[2:]], {"axes": (2,)}, []),
            ("ReduceSum", [shape], {"axes": (axis,)}, []),
            ("ArgMax", [shape], {"axes": (axis,)}, []),
            ("MaxPool", [shape], {"kernel": (2,)}, []),
            ("Transpose", [shape], {"perm": tuple(generator.sample(range(3), 3))}, []),
            ("Concat", [shape, shape], {"axis": axis}, []),
            ("Slice", [shape], {"starts": (0, 0, 1), "sizes": (*shape[:2], shape[2] // 2)}, []),
            ("TopKD", [shape], {"axis": 2, "k": 2}, []),
        )
    )


def random_subgraph(generator):
    op, shapes, attributes, followers = generator.choice((_matmul, _conv, _attention, _vector, _vector))(generator)
    graph = Graph()
    inputs = [graph.add_input(f"x{index}", DType.FP16, shape) for index, shape in enumerate(shapes)]
    nodes = [add_node(graph, op, inputs, attributes)]
    if op == "Conv":
        inputs[0].layout = nodes[0].outputs[0].layout = Layout(Format.NC1HWC0, 16)
        inputs[1].layout = Layout(Format.FRACTAL_Z, 16, attributes["groups"])
    for follower in followers:
        y = nodes[-1].outputs[0]
        others = [graph.add_input("residual", y.dtype, y.shape, y.layout)] if follower == "Add" else []
        nodes.append(add_node(graph, follower, [y, *others]))
        nodes[-1].outputs[0].layout = y.layout
    return Subgraph.of(nodes, ())
