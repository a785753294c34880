"""Both eliminations of redundant copies, and each reason to keep a copy."""

import numpy as np
import pytest

from compiler.frontends.builder import Builder
from tests.passes.support import checked_plan, counts, nodes, ops, refusals


def start():
    b = Builder()
    return b, b.input("x", (4, 8), "fp32")


def scatter(b, target, row=1, **keywords):
    return b.op("ScatterUpdate", target, np.array([row], np.int32), b.weight((1, 8), "fp32"), **keywords)


@pytest.mark.parametrize("writes", [1, 2])
def test_an_input_is_updated_where_it_lies(writes):
    b, x = start()
    for row in range(writes):
        scatter(b, x, row)
    b.output(-x)
    plan = checked_plan(b)
    assert ops(plan) == ["ScatterUpdate"] * writes + ["Neg"]
    assert nodes(plan, "ScatterUpdate")[0].input(0) is plan.graph.inputs["x"]
    kept = counts(checked_plan(b, disable_passes=("input_copy_removal", "tensor_move_removal")))
    assert (kept["TensorMove"], kept["Assign"]) == (writes, 1)


def test_the_copies_stay_if_the_old_value_has_another_reader():
    b, x = start()
    old = -x
    b.output(old, -scatter(b, x))
    plan = checked_plan(b)
    assert (counts(plan)["TensorMove"], counts(plan)["Assign"]) == (1, 1)
    assert "needed elsewhere" in refusals(plan, "input_copy")


def test_a_copy_between_readers_goes_and_its_dependencies_stay():
    b, x = start()
    y, other = -x, b.op("Tanh", x)
    b.output(b.op("Exp", b.op("TensorMove", y, dependencies=[other])), y)
    plan = checked_plan(b)
    assert "TensorMove" not in ops(plan)
    assert ops(plan).index("Tanh") < ops(plan).index("Exp")
    assert "TensorMove" in ops(checked_plan(b, opt_level=1))


def test_a_copy_of_an_input_goes_only_if_the_input_is_reusable():
    b, x = start()
    b.output(-b.op("TensorMove", x))
    assert "not declared reusable" in refusals(checked_plan(b), "tensor_move")
    assert ops(checked_plan(b, reusable_inputs=("x",))) == ["Neg"]


def test_an_overwritten_copy_stays_if_its_source_has_another_reader():
    b, x = start()
    y = -x
    b.output(b.op("Tanh", y), b.op("Exp", scatter(b, y)))
    plan = checked_plan(b)
    assert counts(plan)["TensorMove"] == 1 and not nodes(plan, "ScatterUpdate")[0].after
    b, x = start()
    b.output(b.op("Exp", scatter(b, -x)))
    assert ops(checked_plan(b)) == ["Neg", "ScatterUpdate", "Exp"]


def test_a_copy_of_a_variable_goes_if_it_is_only_read():
    b = Builder()
    b.output(-b.op("TensorMove", b.input("cache", (4, 8), "fp32", state=True)))
    assert ops(checked_plan(b)) == ["Neg"]
    b = Builder()
    b.output(scatter(b, b.op("TensorMove", b.input("cache", (4, 8), "fp32", state=True))))
    assert "a variable" in refusals(checked_plan(b), "tensor_move")


def test_a_copy_stays_if_its_source_is_needed_after_the_write():
    b, x = start()
    y = -x
    b.output(b.op("Reshape", y, shape=(1, 4, 8)) + scatter(b, y))
    assert "still needed" in refusals(checked_plan(b), "tensor_move")


def test_copies_of_constants_and_of_outputs_protect_them():
    b, x = start()
    y = -x
    b.output(y)
    b.output(scatter(b, y), scatter(b, b.weight((4, 8), "fp32")))
    plan = checked_plan(b)
    assert counts(plan)["TensorMove"] == 2
    assert "constant" in refusals(plan, "tensor_move")
    assert "graph output" in refusals(plan, "tensor_move")


def test_a_kept_copy_stays():
    b, x = start()
    copy = b.op("TensorMove", -x)
    copy.tensor.producer.keep = True
    b.output(-copy)
    assert ops(checked_plan(b)) == ["Neg", "TensorMove", "Neg"]
