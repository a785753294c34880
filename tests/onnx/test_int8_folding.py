"""Quantised activations stay integers between products: the kernels that remain, and their values."""

import numpy as np
import pytest
from onnxruntime import quantization

import npusim
from tests.onnx.support import assert_close, check, ops_of, parse, random, reference

INPUTS = {"x": random(2, 32, 12, 12)}
RESIDUAL = """g (float[2,32,12,12] x) => (float[2,64] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, u, bias)  b = Relu(a)  c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv(c, v)  e = Add(d, c)  f = Relu(e)  g = Conv(f, w)  h = Relu(g)  i = Conv(f, t)
    j = Concat<axis = 1>(h, i)  k = Conv(j, s)  l = GlobalAveragePool(k)  y = Flatten(l)
}"""


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [INPUTS]

    def get_next(self):
        return self.left.pop() if self.left else None


def quantised(path, **options):
    weights = {name: random(32, 32, 1, 1, seed=seed) / 6 for seed, name in enumerate("vwt")}
    model = parse(RESIDUAL, u=random(32, 32, 3, 3) / 17, bias=random(32), s=random(64, 64, 1, 1) / 8, **weights)
    del model.opset_import[1:]
    quantization.quantize_static(model, path, Samples(), reduce_range=True, **options)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"per_channel": True},
        {"extra_options": {"ActivationSymmetric": True}},
        {"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8},
    ],
)
def test_only_the_ends_of_a_network_convert(tmp_path, options):
    path = quantised(tmp_path / "q.onnx", **options)
    plan = check(path, INPUTS, 3 / 255, soc="310P3", precision="fp16")
    ops = ops_of(plan.graph)
    assert (ops.count("Quantize"), ops.count("Dequantize"), ops.count("Relu"), ops.count("Add")) == (1, 1, 0, 0)
    assert all(node.outputs[0].dtype.bits == 8 for node in plan.graph.nodes if node.op in ("MaxPool", "Concat"))
    unfolded = npusim.compile(path, "310P3", disable_passes=["requant_fusion"])
    assert npusim.simulate(plan).latency_us < npusim.simulate(unfolded).latency_us


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_stay_within_a_step_of_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    steps = ["Relu(@)", "Clip(@, low, high)", "Transpose<perm = [0, 1, 3, 2]>(@)", "Add(@, d0)", "Add(d0, @)"]
    steps += ["MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(@)", "Sigmoid(@)"]
    first, second = rng.choice(steps, 2)
    text = f"""g (float[1,4,5,5] x) => (int8[1,4,5,5] y) {{
        q0 = QuantizeLinear(x, s0, z0)  d0 = DequantizeLinear(q0, s0, z0)  f = DequantizeLinear(w, s0)  a = Conv(d0, f)
        q1 = QuantizeLinear(a, s1, z1)  d1 = DequantizeLinear(q1, s1, z1)
        b = {first.replace("@", "d1")}  c = {second.replace("@", "b")}  y = QuantizeLinear(c, s2, z2)
    }}"""
    scales = {f"s{i}": np.float32(rng.uniform(0.005, 0.04)) for i in range(3)}
    zeros = {f"z{i}": np.int8(rng.integers(-100, 100)) for i in range(3)}
    limits = {"low": np.float32(-0.7), "high": np.float32(1.1)}
    model, inputs = (
        parse(text, w=random(4, 4, 1, 1, dtype=np.int8), **scales, **zeros, **limits),
        {"x": random(1, 4, 5, 5)},
    )
    y = npusim.simulate(npusim.compile(model, precision="origin"), inputs=inputs).outputs["y"]
    assert np.abs(y.astype(int) - reference(model, inputs)["y"]).max() <= 1


def packed(scales):
    return np.asarray(scales, np.float32).view(np.uint32).astype(np.uint64) | np.uint64(3 << 32)


@pytest.mark.parametrize(
    ("body", "weights", "axis", "cube_op"),
    [
        ("c = Conv<pads = [1, 1, 1, 1]>(@, w, b)", (8, 4, 3, 3), 0, "QuantConv"),
        ("f = Flatten(@)  c = Gemm<transB = 1>(f, w, b)", (8, 100), 0, "QuantMatMul"),
        ("m = MatMul(@, w)  c = Add(b, m)", (5, 8), 1, "QuantMatMul"),
        ("c = ConvTranspose(@, w, b)", (4, 8, 2, 2), 1, "ConvTranspose"),
    ],
)
def test_amct_gives_what_the_same_model_gives_in_qdq(body, weights, axis, cube_op):
    head, inputs = "g (float[2,4,5,5] x) => (y)", {"x": random(2, 4, 5, 5)}
    w, b, scales = random(*weights, dtype=np.int8), np.arange(-4000, 4000, 1000, np.int32), np.linspace(0.01, 0.02, 8)
    amct = f"""{head} {{ q = AscendQuant<scale = 32.0, offset = -9.0, quant_bit = 8>(x)  {body.replace("@", "q")}
        y = AscendDequant(c, s) }}"""
    qdq = f"""{head} {{ q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear<axis = {axis}>(stored, s)  {body.replace("@", "d")}  y = Identity(c) }}"""
    floats = {"step": 1 / 32, "s": scales, "b": b * scales / 32}
    twin = parse(qdq, zero=np.int8(-9), stored=w, **{name: np.float32(value) for name, value in floats.items()})
    plan = npusim.compile(parse(amct, 13, w=w, b=b, s=packed(scales / 32)), precision="origin")
    assert cube_op in ops_of(plan.graph)
    assert_close(npusim.simulate(plan, inputs=inputs).outputs, reference(twin, inputs))


def test_amct_anti_quant_and_average():
    text = """g (float[1,2,4,4] x) => (y, z) { q = AscendQuant<scale = 16.0, offset = 3.0>(x)
        y = AscendAntiQuant<scale = 0.0625, offset = -3.0>(q)
        p = AveragePool<kernel_shape = [4, 4]>(q)  z = AscendDequant(p, s) }"""
    x, plan = random(1, 2, 4, 4), npusim.compile(parse(text, 13, s=packed([0.0625])), precision="origin")
    y = np.rint(x * 16) / 16
    assert_close(npusim.simulate(plan, inputs={"x": x}).outputs, {"y": y, "z": y.mean((2, 3), keepdims=True)})


def test_the_shared_amct_model_is_an_int8_convolution(shared):
    kernels = npusim.simulate(npusim.compile(shared / "cases/amct-conv.onnx")).rows("kernels")
    assert [row["dtype"] for row in kernels if row["type"] == "Conv2D"] == ["int8"]


def test_a_float_residual_branch_is_quantised_in_the_kernel_that_makes_it():
    text = """g (float[1,32,8,8] x) => (float[1,32,8,8] y) {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  f = DequantizeLinear(w, t)  a = Conv(d, f)
        b = Add(a, x)  c = Relu(b)  r = QuantizeLinear(c, s, z)  e = DequantizeLinear(r, s, z)
        g = Conv(e, f)  y = Add(g, c)
    }"""
    model = parse(text, s=np.float32(0.03), z=np.int8(-9), t=np.float32(0.003), w=random(32, 32, 1, 1, dtype=np.int8))
    plan = check(model, {"x": random(1, 32, 8, 8)}, 0.01, soc="310P3", precision="fp16")
    assert ("Conv2D", "Add", "Relu", "AscendRequant") in [task.kernel.ops for task in plan.kernel_tasks]
