"""Random chains of ops, with random tiles: the values are numpy's, and the plan passes its checker on every chip."""

import random

import numpy as np
import pytest

import npusim.tile as pypto

STEPS = [
    (lambda a, b, w: a + b, lambda a, b, w: a + b),
    (lambda a, b, w: pypto.tanh(a) * b, lambda a, b, w: np.tanh(a) * b),
    (lambda a, b, w: a - pypto.amax(b, 1, True), lambda a, b, w: a - b.max(1, keepdims=True)),
    (lambda a, b, w: a * pypto.sigmoid(w[1:2]), lambda a, b, w: a / (1 + np.exp(-w[1:2]))),
    (lambda a, b, w: a @ (w * 0.1), lambda a, b, w: a @ (w * 0.1)),
    (lambda a, b, w: pypto.matmul(a, w, b_trans=True) / 9, lambda a, b, w: a @ w.T / 9),
    (lambda a, b, w: (a.transpose(0, 1) + 1).transpose(0, 1), lambda a, b, w: a + 1),
    (lambda a, b, w: pypto.concat([a[:, 5:], b[:, :5]], 1), lambda a, b, w: np.hstack([a[:, 5:], b[:, :5]])),
    (
        lambda a, b, w: pypto.softmax(a.reshape([a.shape[0], 2, -1]), 1).reshape(a.shape),
        lambda a, b, w: 1 / (1 + np.exp(np.roll(a, a.shape[1] // 2, 1) - a)),
    ),
]


@pytest.mark.parametrize("seed", range(25))
def test_a_random_kernel(seed):
    rng = random.Random(seed)
    rows, width, window = rng.randint(1, 90), 2 * rng.randint(3, 40), rng.randint(2, 40)
    steps = [
        (
            rng.choice(STEPS),
            rng.randint(0, at),
            rng.randint(0, at),
            [rng.choice([1, 3, 8, 32]) for _ in "xyz"],
            rng.random(),
        )
        for at in range(rng.randint(1, 8))
    ]
    m, k, n = (rng.choice([16, 32]) for _ in "mkn")
    split = rng.random() < 0.3

    @pypto.frontend.jit(soc=rng.choice(["Ascend910B2", "Ascend910B4"]), fidelity=rng.choice(["fast", "fast", "exact"]))
    def kernel(x, w, out):
        pypto.set_cube_tile_shapes([m, 2 * m], [k, k], [n, n], enable_split_k=split)
        outside = pypto.tensor([window, width], pypto.DT_FP32)
        for i in pypto.loop(0, rows, window, unroll_list=[3]):
            values = [x[i : i + window]]
            for (step, _), a, b, tile, route in steps:
                pypto.set_vec_tile_shapes(*tile)
                value = step(values[a], values[b], w)
                if route < 0.15:
                    outside[:] = value
                    value = outside[0:window]
                elif route < 0.3:
                    local = pypto.tensor([window, width], pypto.DT_FP32)
                    local[0:, 0:], local[0:, 2:] = value[:, :2], value[:, 2:]
                    value = local
                values.append(value)
            out[i:, :] = values[-1]

    numbers = np.random.default_rng(seed)
    x, w = (numbers.standard_normal((size, width), np.float32) for size in (rows, width))
    expected, out = [x], np.zeros_like(x)
    for (_, step), a, b, _, _ in steps:
        expected.append(step(expected[a], expected[b], w))
    assert kernel(x, w, out).latency_us == kernel.time(x, w, out).latency_us
    np.testing.assert_allclose(out, expected[-1], rtol=1e-3, atol=1e-4)
