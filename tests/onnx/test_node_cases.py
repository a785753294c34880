"""The onnx package's own node test cases, through the backend."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import npusim
from compiler.errors import UnsupportedError
from npusim import backend

MUST_COVER = """
    ConvTranspose Conv Resize Pad Gather GatherElements GatherND Scatter ScatterElements ScatterND Einsum CumSum Trilu
    ArgMax Attention RotaryEmbedding If NonZero NonMaxSuppression QuantizeLinear DequantizeLinear QLinearConv
    QLinearMatMul MatMulInteger ConvInteger DynamicQuantizeLinear
"""


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def run_case(case):
    for inputs, outputs in case.data_sets:
        for got, expected in zip(backend.prepare(case.model).run(inputs), map(as_array, outputs), strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol  # as onnx's runner does
            np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol, case.atol)


def test_every_case_passes_or_is_refused_by_name():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in collect_testcases() if "_expanded" not in case.name]
    passed, wrong = [], {}
    for case in cases:
        try:
            run_case(case)
            passed.append(case.model.graph.node[0].op_type)
        except UnsupportedError as error:
            assert case.model.graph.node[0].op_type in str(error) or "type" in str(error) or "sequence" in str(error)
        except AssertionError as error:
            wrong[case.name] = str(error)
    print(f"onnx {onnx.__version__}: {len(passed)} of {len(cases)} pass, and the rest are refused")
    assert not wrong
    assert len(passed) >= max(950, 0.85 * len(cases))
    assert set(MUST_COVER.split()) <= set(passed)


def test_only_shape_operands_are_frozen():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        g (float[6] x, int64[2] shape, float low) => (float[2,3] y) { r = Reshape(x, shape)  y = Clip(r, low) }
    """)
    prepared = backend.prepare(model, soc="310P3")
    y = prepared.run([np.arange(6, dtype=np.float32), np.array([2, 3]), np.float32(2)])["y"]
    assert y.tolist() == [[2, 2, 2], [3, 4, 5]]
    assert list(prepared.result.kernels["type"]) == ["Maximum"]
    assert prepared.result.latency_us > 0


def test_run_node():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    assert backend.run_node(node, [np.array([5, 7]), np.array([1, 2])])[0].tolist() == [4, 5]


def test_misuse_is_named():
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]> g (float x) => (float y) {y = Abs(x)}')
    with pytest.raises(npusim.Error, match="soc="):
        backend.prepare(model, "CUDA")
    with pytest.raises(npusim.Error, match="takes 1 inputs"):
        backend.run_model(model, [])
