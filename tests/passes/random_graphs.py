"""Seeded random graphs with branches, in-place ops, control edges, odd channel counts and several streams."""

import contextlib
import math
import random

import numpy as np

from compiler.frontends.builder import Builder
from compiler.ir.dims import bounds

WIDTHS = (3, 5, 16, 16, 17, 32)


class RandomGraph:
    def __init__(self, seed, batch=None, steps=14):
        self.random = choose = random.Random(seed)
        self.b = b = Builder(f"random_{seed}")
        self.pool = [
            b.input("image", (batch or choose.choice((1, 2)), choose.choice(WIDTHS), 4, 4), "fp32"),
            b.input("tokens", (batch or choose.choice((1, 2)), choose.choice((5, 16)), choose.choice(WIDTHS)), "fp32"),
        ]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        pinned = choose.choice((0, 0.25))
        for _ in range(steps):
            x = choose.choice(self.pool[-3:] if choose.random() < 0.7 else self.pool)
            if choose.random() < pinned:
                x = b.wait(x, choose.choice(self.pool))
            with b.stream(choose.choice("ab")) if choose.random() < pinned else contextlib.nullcontext():
                result = choose.choice(moves)(x)
            self.pool.append(x if result is None else result)
        b.output(*self.pool[-2:], *choose.sample(self.pool, 3))
        self.graph = b.graph

    def weight(self, *shape, values=(-0.3, 0.3)):
        return self.b.weight(shape, "fp32", values=values)

    def peer(self, x):
        return self.random.choice([other for other in self.pool if other.shape == x.shape] or [x])

    def row(self, x):
        return self.random.randrange(bounds(x.shape[1])[0])

    def conv(self, x, size=1):
        width = self.random.choice(WIDTHS)
        bias = [self.weight(width)] * self.random.randrange(2)
        filters = self.weight(width, x.shape[1], size, size, values=(-0.3 / size, 0.3 / size))
        return self.b.op("Conv", x, filters, *bias, pads=(size // 2,) * 4)

    def add_conv_batch_norm(self, x):
        if len(x.shape) != 4:
            return None
        if self.random.random() < 0.3:
            x = self.b.op("Pad", x, pads=(0, 0, 1, 0, 0, 0, 0, 1))
        y = self.conv(x, self.random.choice((1, 3)))
        self.pool += [y] * (self.random.random() < 0.3)
        vectors = (self.weight(y.shape[1], values=(0.5, 1.5)) for _ in range(4))
        return self.b.op("Relu", self.b.op("BatchNorm", y, *vectors))

    def add_sibling_convs(self, x):
        if len(x.shape) != 4:
            return None
        self.pool += [self.b.op("Relu", self.conv(x)) for _ in range(2)]
        return self.b.op("Concat", *self.pool[-2:], axis=1)

    def add_pool(self, x):
        if len(x.shape) != 4:
            return None
        if self.random.random() < 0.5:
            return self.b.op("MaxPool", x, kernel=(3, 3), pads=(1,) * 4)
        return x * self.b.op("Sigmoid", self.b.op("ReduceMean", x, axes=(2, 3), keepdims=True))

    def add_linear(self, x):
        for _ in range(self.random.choice((1, 2))):
            width = self.random.choice(WIDTHS)
            self.pool.append(self.b.op("MatMul", x, self.weight(x.shape[-1], width)) + self.weight(width))
        return self.pool.pop()

    def add_attention(self, x):
        if len(x.shape) != 3 or x.shape[2] % 2:
            return None
        b, (batch, length, width) = self.b, x.shape
        q, k, v = (
            b.op("Transpose", b.op("Reshape", y, shape=(batch, length, 2, width // 2)), perm=(0, 2, 1, 3))
            for y in (b.op("MatMul", x, self.weight(width, width)), self.peer(x), x)
        )
        scores = b.op("MatMul", q, b.op("Transpose", k, perm=(0, 1, 3, 2))) * 0.1
        mixed = b.op("MatMul", b.op("Softmax", scores, axes=(3,)), v)
        return b.op("Reshape", b.op("Transpose", mixed, perm=(0, 2, 1, 3)), shape=x.shape)

    def add_norm(self, x):
        b, axes = self.b, (len(x.shape) - 1,)
        x = x + self.peer(x)
        self.pool += [x] * self.random.randrange(2)
        if self.random.random() < 0.5:
            x = x - b.op("ReduceMean", x, axes=axes, keepdims=True)
        spread = b.op("Sqrt", b.op("ReduceMean", x * x, axes=axes, keepdims=True) + 0.1)
        return x / spread * self.weight(x.shape[-1], values=(0.5, 1))

    def add_activation(self, x):
        if self.random.random() < 0.5:
            return x * (self.b.op("Erf", x / math.sqrt(2)) + 1) * 0.5
        return x * self.b.op("Sigmoid", x) * self.b.op("Tanh", self.peer(x))

    def add_repeat(self, x):
        self.pool.append(self.b.op("Tanh", x))
        return self.b.op("Tanh", x) - self.peer(x) + self.b.op("Neg", self.weight(x.shape[-1]))

    def add_reshape(self, x):
        perm = self.random.sample(range(len(x.shape)), len(x.shape))
        if self.random.random() < 0.5:
            return self.b.op("Transpose", x, perm=perm)
        shape = (*x.shape[:2], math.prod(x.shape[2:])) if len(x.shape) == 4 else (*x.shape, 1)
        return self.b.op("Reshape", x, shape=self.random.choice((shape, x.shape)))

    def add_split(self, x):
        axis = self.random.choice((1, len(x.shape) - 1))
        cut = 16 if x.shape[axis] > 16 else 1
        if bounds(x.shape[axis])[0] == 1:
            return None
        first, second = self.b.op("Split", x, axis=axis, sizes=(cut, x.shape[axis] - cut))
        self.pool.append(second)
        return first

    def add_clone(self, x):
        return self.b.op("TensorMove", x, dependencies=self.random.sample(self.pool, self.random.choice((0, 0, 1))))

    def add_scatter(self, x):
        updates = self.b.op("Slice", self.peer(x), starts=(0,) * len(x.shape), sizes=(x.shape[0], 1, *x.shape[2:]))
        index = np.array([self.row(x)], np.int32)
        return self.b.op("ScatterUpdate", x, index, updates + 1, axis=1)

    def add_assign(self, x):
        self.b.op("Assign", self.peer(x), x if self.random.random() < 0.3 else x * 0.5)

    def add_input_update(self, x):
        if self.random.random() < 0.5:
            return self.add_scatter(self.random.choice(self.pool[:2]))
        cache = self.b.input(f"cache_{len(self.pool)}", x.shape, "fp32")
        for _ in range(self.random.choice((1, 2))):
            updates = self.b.op("Slice", x, starts=(0,) * len(x.shape), sizes=(x.shape[0], 1, *x.shape[2:]))
            self.b.op("ScatterUpdate", cache, np.array([self.row(x)], np.int32), updates, axis=1)
            self.pool.append(cache + x)
        return cache
