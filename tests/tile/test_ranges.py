"""What is worked out over ranges of trips must equal what listing every trip gives."""

import itertools
import random

import numpy as np
import pytest

import npusim.tile as pypto
from compiler.tile.analysis.regions import first_gap, meet, regions


def random_set(rng):
    start, strides = (
        rng.randrange(60),
        [(rng.randint(1, 6), rng.choice([-3, 0, 1, 1, 2, 3, 4, 6, 7, 12, 24])) for _ in range(rng.randint(1, 4))],
    )
    listed = {start + sum(steps) for steps in itertools.product(*([i * s for i in range(n)] for n, s in strides))}
    return regions(start, strides), listed


def test_regions_agree_with_listing_their_addresses():
    rng = random.Random(0)
    for _ in range(1500):
        (a, in_a), (b, in_b), (c, in_c) = (random_set(rng) for _ in range(3))
        assert meet(a, b) == min(in_a & in_b, default=None)
        assert first_gap(a, b + c) == min(in_a - in_b - in_c, default=None)


def random_rule(rng, depth):
    """A function of two indices that works on plain and on symbolic integers."""
    number = rng.randint(1, 7)
    if not depth:
        return rng.choice([lambda i, j: i, lambda i, j: j, lambda i, j: i * number + j, lambda i, j: number - i])
    a, b = random_rule(rng, depth - 1), random_rule(rng, depth - 1)
    return rng.choice(
        [
            lambda i, j: a(i, j) + b(i, j),
            lambda i, j: a(i, j) // number,
            lambda i, j: a(i, j) % number,
            lambda i, j: a(i, j) * b(i, j),
            lambda i, j: least(a(i, j), b(i, j)),
            lambda i, j: a(i, j) if b(i, j) < number else b(i, j) * 2,
        ]
    )


def least(a, b):
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else pypto.min(a, b)


@pytest.mark.parametrize("seed", range(60))
def test_checks_and_work_agree_with_running_every_trip(seed):
    rng = random.Random(seed)
    offset, inner = random_rule(rng, 2), random_rule(rng, 1)
    outer, width, size, parallel = rng.randint(2, 9), rng.randint(1, 3), rng.randint(2, 14), rng.random() < 0.3
    trips = [(i, j) for i in range(outer) for j in range(inner(i, 2) % 5 + 1)]
    wraps = rng.random() < 0.8

    def start(i, j):
        return offset(i, j) % size if wraps else offset(i, j)

    @pypto.frontend.jit
    def kernel(x, out):
        pypto.set_cube_tile_shapes([16, 16], [16, 16], [16, 16])
        for i in pypto.loop(outer):
            for j in pypto.loop(inner(i, 2) % 5 + 1):
                pypto.assemble(x @ x[:, :1][:1], [start(i, j), 0], out, parallel=parallel)

    written = [start(i, j) + at for i, j in trips for at in range(width)]
    x, out = np.ones((width, 1), np.float32), np.zeros((size + width - 1, 1), np.float32)
    expected = (
        "out of bounds" if min(written) < 0 or max(written) >= len(out)
        else "overlapping" if parallel and len(set(written)) < len(written)
        else None
    )  # fmt: skip
    if expected:
        with pytest.raises(pypto.KernelError, match=expected):
            kernel.time(x, out)
    else:
        result = kernel(x, out)
        assert result.rows("kernels")[0]["macs"] == len(written) and set(out.nonzero()[0]) == set(written)
        assert any("never written" in warning for warning in result.warnings) == (not out.all())
