"""Ops that no ONNX node reaches as they are, against plain numpy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.errors import ShapeError
from compiler.frontends.einsum import einsum
from compiler.ir import Constant, DType, Graph
from compiler.ops import OPS, Family, Mix, add_node, evaluate
from compiler.ops.constants import derive, materialise

GENERATOR = np.random.default_rng(0)
X = GENERATOR.standard_normal((6, 8)).astype(np.float32)
WEIGHTS = GENERATOR.integers(-8, 8, (3, 8, 4), np.int8)


def run(op, *inputs, **attributes):
    return evaluate(op, {**OPS[op].defaults, **attributes}, inputs)


def test_dynamic_quantize_fills_each_row_to_within_half_a_step():
    values, scale = run("DynamicQuantize", X, axes=(1,))
    assert np.abs(values).max(1).tolist() == [127] * 6
    assert (np.abs(values * scale - X) <= scale * 0.501).all()


def test_an_integer_bias_comes_before_the_scale_and_a_float_one_after():
    a, b, scale = np.int8([[2, 3]]), np.int8([[4], [5]]), np.float32(0.5)
    assert run("QuantMatMul", a, b, scale, np.int32([7]))[0].item() == 15
    assert run("QuantMatMul", a, b, scale, np.float32([7]))[0].item() == 18.5
    assert run("QuantMatMul", a, b, None, None, np.int8(1), np.int8(2))[0].item() == 1 * 2 + 2 * 3


@pytest.mark.parametrize("transposed", [False, True])
def test_weight_groups(transposed):
    scale = X[:2, :4]
    operands = (WEIGHTS[0].T, scale.T) if transposed else (WEIGHTS[0], scale)
    (y,) = run("WeightQuantMatMul", X, *operands, group_size=4, transpose_b=transposed)
    np.testing.assert_allclose(y, X @ (WEIGHTS[0] * scale.repeat(4, 0)), atol=1e-5)


def test_each_run_of_rows_meets_its_own_expert():
    scale = X[:3, :4]
    (y,) = run("GroupedMatMul", X, WEIGHTS, np.array([2, 0, 3]), scale)
    expected = [X[:2] @ WEIGHTS[0] * scale[0], X[2:5] @ WEIGHTS[2] * scale[2], np.zeros((1, 4))]
    np.testing.assert_allclose(y, np.concatenate(expected), atol=1e-5)


def test_sort():
    values, order = run("Sort", X, axis=0)
    assert (values == np.sort(X, 0)).all()
    assert (order == X.argsort(0)).all()


def test_no_op_that_computes_is_free():
    computing = (Family.ELEMENTWISE, Family.POOL, Family.REDUCE, Family.NORM, Family.AICPU)
    assert [op.name for op in OPS.values() if op.family in computing and op.mix == Mix()] == ["Cast"]


def einsum_values(equation, arrays):
    graph = Graph()

    def emit(op, *inputs, **attributes):
        (y,) = add_node(graph, op, inputs, attributes).outputs
        (y.constant,) = derive(op, [x.constant for x in inputs], attributes)
        return y

    return materialise(
        einsum(emit, equation, [graph.add_constant("x", Constant.of(x, DType.FP64)) for x in arrays]).constant
    )


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("abcD", max_size=4), min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_einsum_is_numpy_s(terms, choices):
    labels = sorted(set("".join(terms)))
    output = "->..." + "".join(choices.sample(labels, choices.randint(0, len(labels))))
    equation = ",".join("..." + term for term in terms) + choices.choice(["", output])
    sizes, generator = {"a": 2, "b": 3, "c": 1, "D": 4}, np.random.default_rng(0)
    arrays = [generator.random([*choices.choice([(), (2,), (3, 1)]), *map(sizes.get, term)]) for term in terms]
    np.testing.assert_allclose(einsum_values(equation, arrays), np.einsum(equation, *arrays), strict=True)


@pytest.mark.parametrize("equation", ["ab,bc->ac", "abc->a", "ab->c", "a1->a", "ab->aa"])
def test_a_bad_equation_is_refused(equation):
    with pytest.raises(ShapeError):
        einsum_values(equation, [X])
