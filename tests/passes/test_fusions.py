"""Each pattern fusion: the ops that remain, equal values, and the reason where it declines."""

import math

import numpy as np
import pytest

from compiler.frontends.builder import Builder
from tests.passes.support import COUPLED_FP32, checked_plan, counts, nodes, ops, refusals


def start(*shape, dtype="fp32"):
    b = Builder()
    return b, b.input("x", shape, dtype)


def computing(plan):
    return [op for op in ops(plan) if op != "TransData"]


def conv(b, x, width=5, size=3, bias=False, **attributes):
    weights = [b.weight((width, x.shape[1], size, size), "fp32"), *[b.weight((width,), "fp32")] * bias]
    return b.op("Conv", x, *weights, **attributes)


def batch_norm(b, x):
    return b.op("BatchNorm", x, *(b.weight(x.shape[1:2], "fp32", values=(0.5, 2)) for _ in range(4)))


@pytest.mark.parametrize("bias", [False, True])
def test_a_convolution_absorbs_padding_batch_norm_scale_and_shift(bias):
    b, x = start(2, 3, 6, 6)
    y = batch_norm(b, conv(b, b.op("Pad", x, pads=(0, 0, 1, 0, 0, 0, 2, 1)), bias=bias, pads=(1, 1, 0, 0)))
    b.output(y * b.weight((5, 1, 1), "fp32", values=(1, 2)) + b.weight((1, 5, 1, 1), "fp32"))
    plan = checked_plan(b)
    assert computing(plan) == ["Conv"]
    assert set(nodes(plan, "Conv")[0].layers) == {"Pad", "Conv", "BatchNorm", "Mul", "Add"}


def test_batch_norm_stays_if_the_convolution_is_read_elsewhere():
    b, x = start(1, 3, 6, 6)
    y = conv(b, x)
    b.output(y, batch_norm(b, y))
    plan = checked_plan(b)
    assert computing(plan) == ["Conv", "BatchNorm"]
    assert "needed elsewhere" in refusals(plan, "conv_batchnorm")


@pytest.mark.parametrize(("shape", "fused"), [((5,), True), ((1, 5), True), ((), True), ((5, 1), False)])
def test_only_a_value_per_column_becomes_a_bias(shape, fused):
    b, x = start(5, 4)
    b.output(b.weight(shape, "fp32") + x @ b.weight((4, 5), "fp32"))
    assert ops(checked_plan(b)) == (["MatMul"] if fused else ["MatMul", "Add"])


def test_a_quantised_product_keeps_its_zero_points_when_it_takes_a_bias():
    b, x = start(4, 32, dtype="uint8")
    operands = b.weight((32, 5), "int8", values=(-9, 9)), b.const(0.1, "fp32"), None, b.const(3, "uint8")
    b.output(b.op("QuantMatMul", x, *operands, out_dtype="fp32") + b.weight((5,), "fp32"))
    assert ops(checked_plan(b, inputs={"x": np.arange(128, dtype=np.uint8).reshape(4, 32)})) == ["QuantMatMul"]


def tanh_gelu(b, x):
    return 0.5 * x * (1 + b.op("Tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda b, x: x * (b.op("Erf", x / math.sqrt(2)) + 1) * 0.5, ["Gelu"]),
        (lambda b, x: x * (0.5 * (1 + b.op("Erf", x * math.sqrt(0.5)))), ["Gelu"]),
        (tanh_gelu, ["Gelu"]),
        (lambda b, x: x * (b.op("Erf", x / 1.5) + 1) * 0.5, ["Div", "Erf", "Add", "Mul", "Mul"]),
        (lambda b, x: b.op("Sigmoid", x) * x, ["Silu"]),
        (lambda b, x: x * b.op("Sigmoid", x) * -x, ["Neg", "SwiGlu"]),
    ],
)
def test_activations(write, expected):
    b, x = start(4, 8)
    b.output(write(b, x))
    assert ops(checked_plan(b)) == expected


def test_swiglu_reads_both_halves_of_one_tensor():
    b, x = start(4, 8)
    gate, up = b.op("Split", x, axis=1, sizes=(4, 4))
    b.output(b.op("Silu", gate) * up)
    assert ops(checked_plan(b)) == ["SwiGlu"]


def layer_norm(b, x, axes):
    centred = x - b.op("ReduceMean", x, axes=axes, keepdims=True)
    return centred / b.op("Sqrt", b.op("ReduceMean", centred**2, axes=axes, keepdims=True) + 1e-5)


def test_layer_norm_takes_its_weights_and_the_add_before_it():
    b, x = start(2, 3, 8)
    total = x + b.input("residual", x.shape, "fp32")
    b.output(layer_norm(b, total, (2,)) * b.weight((8,), "fp32") + b.weight((1, 1, 8), "fp32"), -total)
    assert ops(checked_plan(b)) == ["AddLayerNorm", "Neg"]


def test_a_norm_over_channels_is_not_layer_norm():
    b, x = start(2, 3, 8)
    b.output(layer_norm(b, x, (1,)))
    assert "last axes" in refusals(checked_plan(b), "layer_norm")


def test_rms_norm_takes_the_casts_around_it():
    b, x = start(3, 8, dtype="fp16")
    wide = b.op("Cast", x, to="fp32")
    scaled = wide * b.op("Rsqrt", b.op("ReduceMean", wide**2, axes=(1,), keepdims=True) + 1e-6)
    b.output(b.weight((8,), "fp16") * b.op("Cast", scaled, to="fp16"))
    assert ops(checked_plan(b, tolerance=2e-3)) == ["RmsNorm"]


@pytest.mark.parametrize("form", ["slices", "split", "interleaved", "swapped"])
def test_rope(form):
    b, x = start(2, 3, 8)

    def half(first, step=1):
        return b.op("Slice", x, starts=(0, 0, first), sizes=(2, 3, 4), steps=(1, 1, step))

    if form == "interleaved":
        columns = [b.op("Reshape", part, shape=(2, 3, 4, 1)) for part in (-half(1, 2), half(0, 2))]
        rotated = b.op("Reshape", b.op("Concat", *columns, axis=3), shape=x.shape)
    else:
        first, second = b.op("Split", x, axis=2, sizes=(4, 4)) if form == "split" else (half(0), half(4))
        rotated = b.op("Concat", *((-first, second) if form == "swapped" else (-second, first)), axis=2)
    b.output(x * b.weight((3, 8), "fp32") + rotated * b.weight((3, 8), "fp32"))
    plan = checked_plan(b)
    assert "not the halves" in refusals(plan, "rope") if form == "swapped" else ops(plan) == ["Rotary"]


def written_attention(mask, key_heads=4):
    b, q = start(2, 6, 4, 8)
    k, v = (b.input(name, (2, 6, key_heads, 8), "fp32") for name in "kv")
    q, k, v = (b.op("Transpose", x, perm=(0, 2, 1, 3)) for x in (q, k, v))
    if key_heads != 4:
        spread = (b.op("Reshape", x, shape=(2, key_heads, 1, 6, 8)) for x in (k, v))
        repeated = (b.op("Expand", x, shape=(2, key_heads, 4 // key_heads, 6, 8)) for x in spread)
        k, v = (b.op("Reshape", x, shape=(2, 4, 6, 8)) for x in repeated)
    scores = q @ b.op("Transpose", k, perm=(0, 1, 3, 2)) / 3
    if mask == "added":
        scores = scores + b.input("mask", (2, 1, 1, 6), "fp32")
    elif mask:
        visible = np.tri(6, dtype=bool) if mask == "causal" else np.eye(6, dtype=bool)
        scores = b.op("Where", b.const(visible), scores, -math.inf)
    b.output(b.op("Transpose", b.op("Softmax", scores, axes=(3,)) @ v, perm=(0, 2, 1, 3)))
    return b


@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("mask", [None, "added", "causal", "diagonal"])
def test_attention_becomes_one_kernel(mask, key_heads):
    plan = checked_plan(written_attention(mask, key_heads))
    assert ops(plan) == ["Attention"]
    (node,) = nodes(plan, "Attention")
    assert (node.attributes["layout"], node.attributes["causal"]) == ("BSND", mask == "causal")
    assert node.input(1).shape == (2, 6, key_heads, 8)


def test_attention_stays_in_pieces_on_a_chip_without_the_kernel():
    plan = checked_plan(written_attention("added"), COUPLED_FP32)
    assert counts(plan)["MatMul"] == 2
    assert [node.attributes["transpose_b"] for node in nodes(plan, "MatMul")] == [True, False]
    assert "no attention kernel" in refusals(plan, "attention")


@pytest.mark.parametrize("layout", ["BNSD", "BSND"])
@pytest.mark.parametrize(("queries", "causal", "mask"), [(1, True, None), (3, True, "fp32"), (5, False, "bool")])
def test_an_attention_node_is_decomposed_without_repeating_keys(layout, queries, causal, mask):
    b = Builder()
    sizes = {"q": (4, queries), "k": (2, 5), "v": (2, 5)}
    operands = [b.input(name, (2, *size[:: 1 if layout == "BNSD" else -1], 8), "fp32") for name, size in sizes.items()]
    masks = {"fp32": [b.weight((2, 1, queries, 5), "fp32")], "bool": [b.const(np.arange(5) != 2)], None: []}
    b.output(b.op("Attention", *operands, *masks[mask], layout=layout, causal=causal))
    plan = checked_plan(b, COUPLED_FP32)
    assert [counts(plan)[op] for op in ("Attention", "MatMul", "Softmax", "Expand")] == [0, 2, 1, 0]


@pytest.mark.parametrize(("queries", "window"), [(1, 2), (3, 2), (5, 1), (5, 9)])
def test_decomposed_attention_keeps_its_window(queries, window):
    b = Builder()
    q, k, v = (b.input(name, (1, 2, queries if name == "q" else 5, 8), "fp32") for name in "qkv")
    b.output(b.op("Attention", q, k, v, causal=True, window=window), b.op("Attention", q, k, v, causal=True))
    checked_plan(b, COUPLED_FP32)


def test_a_transpose_becomes_a_matmul_flag():
    b, x = start(4, 6)
    b.output(b.op("Transpose", x, perm=(1, 0)) @ b.op("Transpose", b.input("y", (5, 4), "fp32"), perm=(1, 0)))
    assert ops(checked_plan(b)) == ["MatMul"]


@pytest.mark.parametrize(
    ("widths", "size", "convolutions"), [((16, 32), 1, 1), ((5, 11), 1, 1), ((5, 12), 1, 2), ((16, 16), 3, 2)]
)
def test_sibling_convolutions_with_relu(widths, size, convolutions):
    b, x = start(1, 8, 5, 5)
    b.output(b.op("Relu", conv(b, x, widths[0], 1, bias=True)), b.op("Relu", conv(b, x, widths[1], size)))
    found = counts(checked_plan(b))
    assert (found["Conv"], found["Relu"], found["Split"]) == (convolutions, convolutions, 2 - convolutions)


def test_a_sibling_that_writes_into_a_concat_is_left_out():
    b, x = start(1, 8, 5, 5)
    first, *others = (b.op("Relu", conv(b, x, 16, 1)) for _ in range(3))
    b.output(b.op("Concat", first, *(-y for y in others), axis=1))
    assert sorted(node.outputs[0].shape[1] for node in nodes(checked_plan(b), "Conv")) == [16, 32]


@pytest.mark.parametrize("op", ["Conv", "MatMul"])
def test_other_siblings_merge_only_when_asked(op):
    b, x = start(1, 8, 5, 5)
    b.output(*(conv(b, x, 8) if op == "Conv" else x @ b.weight((5, width), "fp32") for width in (3, 4)))
    assert counts(checked_plan(b))[op] == 2
    assert counts(checked_plan(b, enable_passes=(f"sibling_{op.lower()}_fusion",)))[op] == 1


def test_what_exporters_take_apart_is_rejoined():
    b, x = start(2, 6, 4, 4)
    rows = b.op("Reshape", x, shape=(2, 3, 32))
    normed = b.op("GroupNorm", rows, np.ones(3, np.float32), np.zeros(3, np.float32), groups=3)
    y = b.op("Reshape", normed, shape=x.shape) * b.weight((6, 1, 1), "fp32") + b.weight((6, 1, 1), "fp32")
    second, first = (b.op("Slice", y, starts=(0, start, 0, 0), sizes=(2, 3, 4, 4)) for start in (3, 0))
    b.output((first * 0.5) @ (second * 3))
    assert ops(checked_plan(b)) == ["GroupNorm", "Split", "MatMul", "Mul"]


def test_a_linear_weight_is_stored_with_k_last():
    b, x = start(2, 3, 4)
    b.output(x @ b.weight((4, 5), "fp32"))
    (product,) = nodes(checked_plan(b), "MatMul")
    assert (product.input(1).shape, product.attributes["transpose_b"]) == ((5, 4), True)


def test_stream_labels_and_control_edges_stop_a_fusion():
    b, x = start(4, 8)
    y = b.input("y", x.shape, "fp32")
    with b.stream("side"):
        gate = b.op("Sigmoid", x)
    b.output(x * gate, y * b.op("Sigmoid", y, dependencies=[gate]))
    plan = checked_plan(b)
    assert "Silu" not in ops(plan)
    assert "stream label" in refusals(plan, "silu")
    assert "control edges" in refusals(plan, "silu")
