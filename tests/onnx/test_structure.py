"""Functions, control flow, sequences, old opsets and channels-last graphs."""

import numpy as np
import pytest

import npusim.backend
from compiler.frontends.onnx import load
from tests.onnx.support import check, ops_of, parse, random, single

X = {"x": random(3, 4)}


def test_nested_functions_with_attributes():
    model = parse("""
        g (float[3,4] x) => (float[3,4] y) { [a] h = local.Block<slope = 0.5>(x)  [b] y = local.Block<slope = 0.1>(h) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Block <slope> (x) => (y) { [act] h = local.Act<alpha: float = @slope>(x)  [skip] y = Add(h, x) }
        <domain: "local", opset_import: ["": 18]>
        Act <alpha> (x) => (y) { [leaky] y = LeakyRelu<alpha: float = @alpha>(x) }
    """)
    assert [node.layers[0] for node in load(model).nodes] == ["a/act/leaky", "a/skip", "b/act/leaky", "b/skip"]
    check(model, X)


BRANCHES = """y = If(c) <then_branch = t () => (float[] p) { p = Relu(x) },
                         else_branch = f () => (float[] q) { q = Neg(x) }>"""


@pytest.mark.parametrize(("rows", "op"), [(1, "Relu"), (3, "Neg")])
def test_if_on_a_shape_keeps_one_branch(rows, op):
    text = f"g (float[n,4] x) => (float[] y) {{ s = Shape<end = 1>(x)  c = Equal(s, one)  {BRANCHES} }}"
    model = parse(text, one=[1])
    assert ops_of(load(model, {"x": (rows, 4)})) == [op]
    check(model, {"x": random(rows, 4)})


@pytest.mark.parametrize("condition", [True, False])
def test_if_on_data_runs_both_branches_and_says_so(condition):
    plan = check(parse(f"g (float[3,4] x, bool c) => (float[] y) {{ {BRANCHES} }}"), {**X, "c": np.array(condition)})
    assert any("both branches" in warning for warning in plan.warnings)


def test_a_loop_that_its_counter_ends():
    text = """g (float[3,4] x) => (float[] y, float[] each) {
        y, each = Loop(limit, yes, x) <body = b (int64 i, bool c, float[3,4] h) => (bool d, float[3,4] n, float[4] r) {
            d = Less(i, two)  n = Add(h, x)  r = Gather(n, i)
        }>
    }"""
    check(parse(text, limit=2**63 - 1, yes=True, two=2), X)


def test_sequences():
    text = """g (float[3,4] x) => (float[] y, float[] last, int64 n) {
        rows = SplitToSequence<keepdims = 0>(x)  last = SequenceAt(rows, back)  fewer = SequenceErase(rows, zero)
        more = SequenceInsert(fewer, last, zero)  n = SequenceLength(fewer)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(more)
    }"""
    check(parse(text, back=-1, zero=0), X)


IMAGE, SCALES = random(2, 4, 6, 5), np.float32([1, 1, 2, 3])
OLD_FORMS = [
    ("Softmax", 7, [IMAGE], {"axis": 2}),
    ("Hardmax", 11, [IMAGE], {}),
    ("Slice", 9, [IMAGE], {"starts": [1, -3], "ends": [3, 99], "axes": [1, 3]}),
    ("Pad", 7, [IMAGE], {"pads": [0, 0, 1, 2, 0, 0, 2, 1], "value": 1.5}),
    ("Clip", 7, [IMAGE], {"min": -0.5}),
    ("Split", 11, [IMAGE], {"axis": 1, "split": [1, 3], "outputs": 2}),
    ("Unsqueeze", 11, [IMAGE], {"axes": [-1, 0]}),
    ("ReduceSum", 11, [IMAGE], {"axes": [-1, 1], "keepdims": 0}),
    ("TopK", 9, [IMAGE], {"k": 2, "outputs": 2}),
    ("Upsample", 7, [IMAGE], {"scales": SCALES.tolist()}),
    ("Upsample", 9, [IMAGE, SCALES], {"mode": "linear"}),
    ("Resize", 10, [IMAGE, np.float32([1, 1, 0.6, 1.7])], {}),
    ("Resize", 11, [IMAGE, np.float32([]), np.float32([]), [2, 4, 9, 3]], {"mode": "cubic"}),
    ("GroupNormalization", 18, [IMAGE, random(2), random(2, seed=1)], {"num_groups": 2}),
    ("LRN", 7, [IMAGE], {"size": 3, "alpha": 0.3}),
    ("Conv", 11, [random(2, 4, 9), random(6, 2, 3)], {"group": 2, "dilations": [2], "pads": [1, 2]}),
    ("ConvTranspose", 11, [random(2, 4, 9), random(4, 3, 4), random(6)], {"group": 2, "strides": [2], "pads": [1, 1]}),
    ("MaxPool", 12, [IMAGE], {"kernel_shape": [2, 2], "strides": [2, 2], "outputs": 2}),
    ("AveragePool", 11, [IMAGE], {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "VALID", "ceil_mode": 1}),
]


@pytest.mark.parametrize(
    ("op", "opset", "operands", "attributes"), OLD_FORMS, ids=[f"{x[0]}-{x[1]}" for x in OLD_FORMS]
)
def test_older_opsets(op, opset, operands, attributes):
    check(*single(op, operands, opset=opset, **attributes))


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, {"activations": ["Relu", "Tanh"]}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {"clip": 0.9}),
    ],
)
def test_bidirectional_recurrences_over_ragged_batches(op, gates, attributes):
    weights = [random(2, gates * 4, 5), random(2, gates * 4, 4), random(2, gates * 8)]
    operands = [random(4, 3, 5), *weights, np.int32([4, 1, 3]), random(2, 3, 4)]
    operands += [random(2, 3, 4, seed=1), random(2, 12)] * (op == "LSTM")
    outputs = 3 if op == "LSTM" else 2
    check(*single(op, operands, outputs=outputs, hidden_size=4, direction="bidirectional", **attributes), 1e-4)


def test_deformable_convolution():
    operands = [IMAGE, random(6, 2, 3, 2), random(2, 24, 3, 4), random(6), random(2, 12, 3, 4)]
    attributes = {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 0, 1, 0]}
    check(*single("DeformConv", operands, opset=19, fed=3, **attributes))


def test_a_channels_last_graph_as_tf2onnx_writes_it():
    text = """g (float[unk__6, 16, 16, 3] image) => (float[unk__7, 10] y) {
        a = Transpose<perm = [0, 3, 1, 2]>(image)  b = Conv<strides = [2, 2], pads = [0, 0, 1, 1]>(a, w, bias)
        c = Transpose<perm = [0, 2, 3, 1]>(b)  d = Mul(c, gain)  e = Clip(d, low, high)
        f = Transpose<perm = [0, 3, 1, 2]>(e)  h = Conv<group = 16, auto_pad = "SAME_UPPER">(f, depthwise)
        i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(h)  j = Transpose<perm = [0, 2, 3, 1]>(i)
        shape = Shape(j)  narrow = Cast<to = 6>(shape)  batch = Slice(narrow, start, end)
        target = Concat<axis = 0>(batch, flat)  wide = Cast<to = 7>(target)  k = Reshape(j, wide)
        l = MatMul(k, dense)  y = Softmax(l)
    }"""
    weights = {"w": random(16, 3, 3, 3), "bias": random(16), "gain": random(16), "depthwise": random(16, 1, 3, 3)}
    numbers = {"low": np.float32(0), "high": np.float32(6), "start": [0], "end": [1], "flat": np.int32([256])}
    model = parse(text, opset=13, dense=random(256, 10) / 100, **weights, **numbers)
    check(model, {"image": random(2, 16, 16, 3)})
    check(model, {"image": random(2, 16, 16, 3)}, 5e-3, precision="fp16")


def test_random_numbers_have_the_asked_distribution():
    (y,) = npusim.backend.run_model(*single("RandomNormalLike", [random(4000)], mean=3.0, scale=0.5))
    assert (y.mean(), y.std()) == pytest.approx((3, 0.5), abs=0.03)
