"""Small graphs for the partitioners, and ways to read a plan."""

import random

import npusim
from compiler.timing.totals import totals
from npusim import ge

CHIPS = ("Ascend910B2", "Ascend310P3")


def conv_relu_pool(channels=64, size=56, window=2):
    with ge.Graph("block") as graph:
        x = graph.input("x", (1, channels, size, size))
        with graph.scope("conv"):
            y = ge.Conv(x, graph.weight((channels, channels, 3, 3)), pads=1)
        with graph.scope("relu"):
            y = ge.Relu(y)
        with graph.scope("pool"):
            graph.output(y=ge.MaxPool(y, kernel=window, strides=2))
    return graph


def mlp(rows=256, width=256, layers=3):
    with ge.Graph("mlp") as graph:
        y = graph.input("x", (rows, width))
        for number in range(layers):
            with graph.scope(f"dense{number}"):
                y = y @ graph.weight((width, width))
            with graph.scope(f"relu{number}"):
                y = ge.Relu(y)
        graph.output(y=y)
    return graph


def branches(count=3):
    with ge.Graph("branches") as graph:
        x = graph.input("x", (32, 256))
        results = [x @ graph.weight((256, 64 * (number + 1))) for number in range(count)]
        graph.output(y=ge.Concat(*results, axis=1))
    return graph


def random_graph(seed, size=14):
    """Matrices or images, with products, rows, layouts and views between them."""
    chance = random.Random(seed)
    images, width = chance.random() < 0.4, chance.choice([16, 24, 64])
    with ge.Graph("random") as graph:
        pool = [
            graph.input("x", (chance.choice([1, 2]), width, 12, 12) if images else (2, chance.choice([5, 48]), width))
        ]
        for _ in range(size):
            a = chance.choice(pool[-3:])
            b = chance.choice([other for other in pool if other.shape == a.shape])
            channels, last, side = a.shape[1], a.shape[-1], chance.choice([1, 3])
            moves = [lambda a, b: ge.Relu(a), lambda a, b: ge.Tanh(a), lambda a, b: (a + b) * 0.5]
            if images:
                weight = (width, channels, side, side)
                moves += [lambda a, b, w=weight: ge.Conv(a, graph.weight(w), pads=w[-1] // 2)] * 3
                moves += [lambda a, b: ge.MaxPool(a, kernel=3, strides=1, pads=1), lambda a, b: ge.Concat(a, b, axis=1)]
            else:
                moves += [lambda a, b, k=last: a @ graph.weight((k, width))] * 3
                moves += [lambda a, b: ge.Softmax(a), lambda a, b: a - ge.ReduceMean(a, axes=-1, keep_dims=True)]
                moves += [lambda a, b, p=perm: ge.Transpose(a, perm=p) for perm in ((0, 2, 1), (1, 0, 2))]
                moves += [lambda a, b: ge.Reshape(a, shape=(a.shape[1], a.shape[0], a.shape[2]))]
            pool.append(chance.choice(moves)(a, b))
        graph.output(pool[-1], *chance.sample(pool[1:-1], 2))
    return graph


def compiled(graph, groups, soc=CHIPS[0], **options):
    """With each list of ops as one kernel, from the first nodes that have them."""

    def partitioner(problem):
        free = list(problem.nodes)
        for ops in groups:
            start = next(at for at in range(len(free)) if [node.op for node in free[at : at + len(ops)]] == ops)
            yield [free.pop(start) for _ in ops]

    return npusim.compile(graph, soc, partition=partitioner, **options)


def moved_bytes(plan):
    """(loaded, stored) by all cores of all kernels."""
    each = [totals(task.kernel.program, plan.chip.vectors_per_cube) for task in plan.kernel_tasks]
    return sum(t.loaded.total() for t in each), sum(t.stored.total() for t in each)


def kernel_of(plan, layer):
    return [task for task in plan.kernel_tasks if layer in task.layers][-1]
