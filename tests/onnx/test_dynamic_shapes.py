"""Ranged dimensions through shape arithmetic, and sizes that depend on the data."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from compiler.frontends.onnx import load
from compiler.ir import symbol
from compiler.ir.dims import bind
from tests.onnx.support import assert_close, check, ops_of, parse, random, reference, single

INTEGERS = {"zero": 0, "one": 1, "two": 2, "first": [0], "second": [1], "rest": [-1], "pair": [2]}
BATCH, LENGTH = symbol("batch", 1, 4), symbol("length", 2, 24)
ARITHMETIC = """
    g (float[batch, length, 8] x, float[batch, length] mask) => (float[] y, float[] tail, float[] mean) {
        shape = Shape(x)  b = Gather(shape, zero)  n = Gather(shape, one)
        b1 = Unsqueeze(b, first)  n1 = Slice(shape, second, pair)  target = Concat<axis = 0>(b1, n1, pair, rest)
        heads = Reshape(x, target)
        positions = Range(zero, n, one)  encoded = Gather(table, positions)  placed = Add(heads, encoded)
        wanted = Concat<axis = 0>(b1, rest, pair, second)  rank = Shape(wanted)
        ones = ConstantOfShape<value = int64[1] {1}>(rank)  kept = Equal(wanted, rest)
        sizes = Where(kept, ones, wanted)
        axes = Constant<value_ints = [2, 3]>()  column = Unsqueeze(mask, axes)  wide = Expand(column, sizes)
        y = Mul(placed, wide)
        half = Div(n1, pair)  tail = Slice(x, half, n1, second)
        count = Cast<to = 1>(n)  total = ReduceSum(x, second)  mean = Div(total, count)
    }
"""


def arithmetic():
    return parse(ARITHMETIC, table=random(32, 2, 4), **INTEGERS)


def test_shape_arithmetic_leaves_no_nodes_and_keeps_its_symbols():
    graph = load(arithmetic(), {"x": (BATCH, LENGTH, 8)})
    assert graph.inputs["mask"].shape == (BATCH, LENGTH)
    assert graph.outputs["y"].shape == (BATCH, LENGTH, 2, 4)
    assert not {"Concat", "Where", "Equal", "Fill", "Cast"} & set(ops_of(graph))


def test_one_plan_serves_every_size_in_range():
    plan = npusim.compile(arithmetic(), input_shapes="x:1~4,2~24,8;mask:1~4,2~24", precision="origin")
    for batch, length in [(1, 2), (3, 7), (4, 24)]:
        inputs = {"x": random(batch, length, 8), "mask": random(batch, length)}
        assert_close(npusim.simulate(plan, inputs=inputs).outputs, reference(arithmetic(), inputs))


def test_ranged_images_through_pooling_and_resizing():
    text = """g (float[1, 2, h, w] x) => (float[] y) {
        c = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(x, k)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(c)  up = Resize(p, "", scales)
        shape = Shape(x)  y = Resize<mode = "linear">(up, "", "", shape)
    }"""
    model = parse(text, k=random(2, 2, 3, 3), scales=np.float32([1, 1, 2, 1.5]))
    plan = npusim.compile(model, input_shapes="x:1,2,8~32,8~32", precision="origin")
    for size in [(8, 9), (17, 30), (32, 32)]:
        inputs = {"x": random(1, 2, *size)}
        assert_close(npusim.simulate(plan, inputs=inputs).outputs, reference(model, inputs))


INDEX = st.integers(-30, 30) | st.sampled_from([-(2**63), 2**63 - 1])


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(INDEX, INDEX, st.sampled_from([-3, -1, 1, 2, 5]), st.integers(2, 24))
def test_a_slice_of_a_ranged_axis_has_the_standard_size(start, end, step, length):
    model, _ = single("Slice", [random(24), [start], [end], [0], [step]])
    expected = range(length)[max(start, -length) : end : step]  # unlike Python, ONNX never starts before the first
    assert bind(load(model, {"x0": (LENGTH,)}).outputs["y0"].shape, {"length": length}) == (len(expected),)


SELECTION = """
    g (float[12] x) => (float[] y, float share, int64[] steps) {
        threshold = Constant<value_float = 0.5>()  chosen = Greater(x, threshold)
        places = NonZero(chosen)  flat = Reshape(places, rest)  picked = Gather(x, flat)
        shape = Shape(picked)  ones = ConstantOfShape<value = float[1] {1}>(shape)  y = Add(picked, ones)
        count = Size(picked)  number = Cast<to = 1>(count)  share = Mul(number, threshold)
        steps = Range(zero, count, one)
    }
"""


@pytest.mark.parametrize("shift", [-9, 0, 9], ids=["none", "some", "all"])
def test_a_data_dependent_size_reaches_everything_after_it(shift):
    check(parse(SELECTION, **INTEGERS), {"x": random(12) + shift})


def test_a_data_dependent_size_is_timed_at_its_stated_bound():
    plan = npusim.compile(parse(SELECTION, **INTEGERS))
    assert any("NonZero" in warning and "upper bound of 12" in warning for warning in plan.warnings)
    results = [npusim.simulate(plan, inputs={"x": random(12) + shift}) for shift in (-9, 9)]
    assert results[0].latency_us == results[1].latency_us
    assert set(results[0].kernels.query("type == 'NonZero'")["engine"]) == {"AI_VECTOR_CORE"}


def test_a_detection_head():
    text = """g (float[1, 40, 4] boxes, float[1, 3, 40] scores) => (float[] best, float[] crops) {
        kept = NonMaxSuppression(boxes, scores, most, overlap, lowest)
        which = Gather<axis = 1>(kept, two)  images = Gather<axis = 1>(kept, zero)
        all = Squeeze(boxes, first)  best = Gather(all, which)
        crops = RoiAlign<output_height = 2, output_width = 2, sampling_ratio = 2>(features, best, images)
    }"""
    limits = {"most": [5], "overlap": np.float32([0.3]), "lowest": np.float32([0.2])}
    corners = np.abs(random(1, 40, 2)) * 3
    inputs = {"boxes": np.concatenate([corners, corners + 2], -1), "scores": random(1, 3, 40)}
    check(parse(text, features=random(1, 2, 8, 8), **limits, **INTEGERS), inputs)


def test_a_computed_length_takes_the_bound_that_the_user_states():
    text = """g (float[3] durations) => (float[] y) {
        total = ReduceSum<keepdims = 0>(durations)  frames = Cast<to = 7>(total)  doubled = Mul(frames, two)
        steps = Range(zero, doubled, one)  times = Cast<to = 1>(steps)  y = Mul(times, total)
    }"""
    model, inputs = parse(text, **INTEGERS), {"durations": np.float32([2, 3, 4])}
    with pytest.raises(npusim.Error, match='adding "frames:512" to --input-shape'):
        npusim.compile(model)
    check(model, inputs, input_shapes="frames:20")
    with pytest.raises(npusim.Error, match="size 9, outside its stated bound of 8"):
        check(model, inputs, input_shapes="frames:8")
    with pytest.raises(npusim.Error, match="one integer"):
        npusim.compile(model, input_shapes="total:8")


def test_top_k_with_k_known_only_at_run_time():
    check(*single("TopK", [random(3, 10), [4]], outputs=2, fed=2))
