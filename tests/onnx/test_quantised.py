"""Models as onnxruntime's quantisers write them: their values, and that their products are 8-bit Cube ops."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import npusim
from compiler.frontends.onnx import load
from compiler.ir import DType
from tests.onnx.support import check, ops_of, parse, random, single

INPUTS = {"x": random(2, 8, 8, 8)}
NETWORK = """g (float[2,8,8,8] x) => (float[2,16] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w, b)  c = Relu(a)  d = Add(c, x)  e = Sigmoid(d)  f = Mul(e, d)
    h = Concat<axis = 1>(f, c)  i = AveragePool<kernel_shape = [2, 2]>(h)  j = GlobalAveragePool(i)  k = Flatten(j)
    l = Gemm<transB = 1>(k, u, t)  m = MatMul(l, v)  y = Add(m, s)
}"""
STEP = 3 / 255
"""A value that lies half way between two steps may round to either."""


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [INPUTS]

    def get_next(self):
        return self.left.pop() if self.left else None


def network():
    weights = {"w": random(8, 8, 3, 3) / 8, "b": random(8), "u": random(32, 16), "t": random(32)}
    model = parse(NETWORK, v=random(32, 16, seed=1), s=random(16), **weights)
    del model.opset_import[1:]
    return model


def products(plan):
    kinds = ("MatMul", "Conv")
    return sorted(node.op for node in plan.graph.nodes if node.op.endswith(kinds))


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_static_quantisation(tmp_path, form, per_channel):
    path, kind = tmp_path / "q.onnx", quantization.QuantType.QUInt8
    options = {"quant_format": quantization.QuantFormat[form], "per_channel": per_channel, "activation_type": kind}
    quantization.quantize_static(network(), path, Samples(), reduce_range=True, **options)
    assert products(check(path, INPUTS, STEP)) == ["QuantConv", "QuantMatMul", "QuantMatMul"]
    check(path, INPUTS, 2 * STEP, precision="auto")


def test_dynamic_quantisation(tmp_path):
    path = tmp_path / "q.onnx"
    quantization.quantize_dynamic(network(), path, weight_type=quantization.QuantType.QUInt8)
    assert "MatMulInteger" in {node.op_type for node in onnx.load(path).graph.node}
    assert products(check(path, INPUTS, STEP)) == ["QuantConv", "QuantMatMul", "QuantMatMul"]
    check(path, INPUTS, 2 * STEP, precision="auto")


def test_int8_is_faster_than_fp16():
    head = "g (float[1024,1024] x) => (float[1024,1024] y)"
    body = "q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  b = DequantizeLinear(w, s)  y = MatMul(a, b)"
    weights = np.ones((1024, 1024), np.int8)
    quantised = parse(f"{head} {{ {body} }}", s=np.float32(0.1), z=np.int8(0), w=weights)
    plain = parse(f"{head} {{ y = MatMul(x, w) }}", w=weights.astype(np.float32))
    fast, slow = (npusim.simulate(npusim.compile(x, "310P3")).kernels["duration_us"].max() for x in (quantised, plain))
    assert fast < slow


def test_transposed_weights_as_pytorch_writes_them():
    text = """g (float[2,5,32] x) => (float[2,5,16] y) {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
        b = DequantizeLinear<axis = 0>(w, scales)  t = Transpose(b)  y = MatMul(a, t)
    }"""
    model = parse(text, s=np.float32(0.03), z=np.int8(-7), w=random(16, 32, dtype=np.int8), scales=random(16))
    assert ops_of(load(model)) == ["Quantize", "QuantMatMul"]
    check(model, {"x": random(2, 5, 32)})


def test_blocked_int4_weights_stay_int4(tmp_path):
    model = parse(
        """g (float[3,64] x) => (float[3,40] y) {
            b = DequantizeLinear<axis = 0, block_size = 32>(w, s)  y = MatMul(x, b)
        }""",
        opset=21,
        w=(random(64, 40, dtype=np.int8) // 8).astype(DType.INT4.numpy),
        s=random(2, 40),
    )
    onnx.save(model, tmp_path / "m.onnx")
    for source in (model, tmp_path / "m.onnx"):
        (node,) = [node for node in check(source, {"x": random(3, 64)}).graph.nodes if node.op == "WeightQuantMatMul"]
        assert node.input(1).dtype is DType.INT4


@pytest.mark.parametrize(("bits", "depth", "zeros"), [(4, 96, False), (4, 80, True), (8, 96, True)])
def test_matmul_n_bits(tmp_path, bits, depth, zeros):
    weights, zero = random(48, 3, 4 * bits, dtype=np.uint8) * 2 + 1, random(48, -(-3 * bits // 8), dtype=np.uint8)
    operands = [random(2, 5, depth), weights, random(48, 3), zero if zeros else None, None, random(48)]
    model, inputs = single("com.microsoft.MatMulNBits", operands, K=depth, N=48, bits=bits, block_size=32)
    onnx.save(model, tmp_path / "m.onnx")
    assert ops_of(load(model))[-1] == "WeightQuantMatMul"
    check(tmp_path / "m.onnx", inputs, 1e-4)


def test_fp8_runs_on_the_cube_of_a_chip_that_has_it():
    text = """g (float[16,32] x) => (float[16,32] y) {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  b = DequantizeLinear(w, s, z)  y = MatMul(a, b)
    }"""
    fp8 = DType.FP8_E4M3.numpy
    model = parse(text, opset=21, s=np.float32(0.05), z=np.zeros((), fp8), w=random(32, 32).astype(fp8))
    assert products(check(model, {"x": random(16, 32)}, soc="950PR")) == ["QuantMatMul"]
    with pytest.raises(npusim.Error, match=r"fp8_e4m3.*lacks"):
        npusim.compile(model, "910B2")
