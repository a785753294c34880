import operator
import random

import pytest

from compiler.ir.dims import bind, bounds, dim_max, dim_min, symbol

OPERATIONS = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (dim_min, min), (dim_max, max)]


def test_products_cancel():
    batch, tokens = symbol("batch", 1, 8), symbol("tokens", 1, 512)
    assert batch * tokens * 768 // (tokens * batch) == 768
    assert dim_min(tokens, 512) == tokens != 512
    assert int(batch * tokens) == 4096


@pytest.mark.parametrize("seed", range(100))
def test_binding_an_expression_equals_working_it_out_on_numbers(seed):
    generator = random.Random(seed)
    sizes = {"a": generator.randint(1, 9), "b": generator.randint(2, 40)}
    pairs = [(symbol("a", 1, 9), sizes["a"]), (symbol("b", 2, 40), sizes["b"]), *((n, n) for n in (1, 2, 3, 16))]
    divisors = list(pairs)
    for _ in range(6):
        (x, x_value), (y, y_value) = generator.choice(pairs), generator.choice(pairs)
        symbolic, plain = generator.choice(OPERATIONS)
        if generator.random() < 0.3:
            (y, y_value), symbolic, plain = generator.choice(divisors), operator.floordiv, operator.floordiv
        pairs.append((symbolic(x, y), plain(x_value, y_value)))
        lower, upper = bounds(pairs[-1][0])
        assert lower <= bind(pairs[-1][0], sizes) == pairs[-1][1] <= upper
