"""onnxruntime's own ops, against onnxruntime."""

import numpy as np
import pytest

from tests.onnx.support import check, random, single

X, BIAS, WEIGHTS = random(2, 5, 32), random(32), random(32, 16, dtype=np.int8)
OTHER, PAST = random(2, 5, 32, seed=1), random(2, 2, 3, 16)
MASK = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
TABLES = [random(16, 8), random(16, 8, seed=1)]
BYTES, QUANTISED = random(2, 5, 32, dtype=np.uint8), [np.float32(0.05), np.uint8(60)]
GROUPED = {"num_heads": 2, "kv_num_heads": 1, "outputs": 3}
CACHE = [PAST[:1, :1], PAST[1:, :1], np.int32([7]), np.int32(8)]
CASES = [
    ("Gelu", [X], {}),
    ("BiasGelu", [X, BIAS], {}),
    ("FastGelu", [X, BIAS], {}),
    ("QuickGelu", [X], {}),
    ("FusedMatMul", [X, OTHER], {"transB": 1, "alpha": 0.5}),
    ("FusedGemm", [X[0], random(32, 32), BIAS], {"activation": "LeakyRelu", "activation_alpha": 0.2}),
    ("FusedConv", [PAST, random(4, 2, 1, 1)], {"activation": "Clip", "activation_params": [0.0, 1.0]}),
    ("SkipLayerNormalization", [X, OTHER, BIAS, BIAS + 1, BIAS * 2], {"outputs": ["y", "", "", "sum"]}),
    ("SkipSimplifiedLayerNormalization", [X, OTHER, BIAS], {"outputs": ["y", "", "", "sum"]}),
    ("EmbedLayerNormalization", [MASK * 3, MASK, X[0], X[1], OTHER[0], BIAS, BIAS, MASK], {"outputs": 2}),
    ("Attention", [X, random(32, 96) / 4, random(96), MASK], {"num_heads": 2}),
    ("Attention", [X, random(32, 96) / 4, random(96), np.int32([5, 2])], {"num_heads": 2, "unidirectional": 1}),
    ("MultiHeadAttention", [X, OTHER, X, random(96), MASK], {"num_heads": 2}),
    ("MultiHeadAttention", [X, OTHER, X, None, None, None, PAST, -PAST], {"num_heads": 2, "outputs": 3}),
    ("GroupQueryAttention", [X[:1], X[1:, :, :16], X[1:, :, 16:], *CACHE], {**GROUPED, "local_window_size": 3}),
    ("GroupQueryAttention", [random(1, 5, 64), None, None, *CACHE, *TABLES], {**GROUPED, "do_rotary": 1}),
    ("RotaryEmbedding", [X, np.array([2]), *TABLES], {"interleaved": 1}),
    ("RotaryEmbedding", [PAST, np.array([[0, 1, 2], [5, 3, 9]]), *TABLES], {}),
    ("DynamicQuantizeMatMul", [X, WEIGHTS, random(16), None, random(16, seed=1)], {}),
    ("MatMulIntegerToFloat", [BYTES, WEIGHTS, np.float32([0.1]), random(16), np.uint8([9]), None, BIAS[:16]], {}),
    ("QLinearLeakyRelu", [BYTES, *QUANTISED, *QUANTISED], {"alpha": 0.31}),
    ("QLinearSoftmax", [BYTES, *QUANTISED, np.float32(1 / 256), np.uint8(0)], {"axis": -1, "opset": 13}),
]


@pytest.mark.parametrize(("op", "operands", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_contrib_op(op, operands, attributes):
    model, inputs = single(f"com.microsoft.{op}", operands, **attributes)
    if "opset" in attributes:
        model.graph.node[0].attribute.add(name="opset", i=attributes["opset"], type="INT")
    check(model, inputs, 1e-4)
