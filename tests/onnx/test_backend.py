import numpy as np
import pytest
from onnx import helper, numpy_helper

from compiler.errors import ModelError, OptionError
from npusim.backend import run_node
from tests.onnx.support import random

X = random(2, 3)
IMAGE = random(1, 1, 4, 4)
INTEGERS = np.ones((2, 2), np.int32)


@pytest.mark.parametrize("inputs", [X, [X], {"x": X}, [numpy_helper.from_array(X)]])
def test_a_node_takes_its_inputs_in_any_form(inputs):
    (y,) = run_node(helper.make_node("Add", ["x", "x"], ["y"]), inputs)
    np.testing.assert_array_equal(y, 2 * X)


def test_an_input_that_is_read_twice_may_be_given_twice():
    (y,) = run_node(helper.make_node("Add", ["x", "x"], ["y"]), [X, X])
    np.testing.assert_array_equal(y, 2 * X)


@pytest.mark.parametrize("count", [1, 3])
def test_the_wrong_number_of_inputs_is_refused(count):
    with pytest.raises(OptionError, match=rf"takes 2 inputs \(a, b\), but {count}"):
        run_node(helper.make_node("Add", ["a", "b"], ["y"]), [X] * count)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Flatten", [X], {"axis": 3}, "axis 3 does not suit rank 2"),
        ("Split", [X, np.array([1, 2])], {"axis": 1}, "one size for each"),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "auto_pad": "same"}, "auto_pad is 'same'"),
        ("GridSample", [IMAGE, random(1, 2, 2, 2)], {"padding_mode": "zero"}, "padding must be one of"),
        ("Gemm", [INTEGERS, INTEGERS], {"alpha": 0.5}, "scales int32 values by 0.5"),
    ],
)
def test_an_attribute_that_would_give_a_wrong_value_is_refused(op, inputs, attributes, message):
    node = helper.make_node(op, [f"x{position}" for position in range(len(inputs))], ["y"], **attributes)
    with pytest.raises(ModelError, match=message):
        run_node(node, inputs)
