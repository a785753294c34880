"""Overflow warnings, the check of precision and its cure, against onnxruntime in fp32."""

import json

import numpy as np
import pandas
import pytest

import npusim
from npusim.cli.dispatch import main
from npusim.results.closeness import closeness
from tests.onnx.support import assert_close, parse, random, reference

INPUTS = {"x": random(8, 32)}


def chain(middle, **constants):
    """Eighteen harmless layers around `middle`, which makes `t10` from `t8`."""
    layers = [f"t{i + 1} = Tanh(t{i})" if i % 2 else f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(20)]
    layers[8:10] = [middle]
    weights = {f"w{i}": random(32, 32, seed=i) / 6 for i in range(0, 20, 2)}
    text = f"g (float[8,32] x) => (float[8,32] t20) {{ t0 = Identity(x)  {'  '.join(layers)} }}"
    return parse(text, **weights, **{name: np.float32(value) for name, value in constants.items()})


FAULTS = {
    "exp": (chain("a = Mul(t8, k)  e = Exp(a)  t10 = Log(e)", k=22), "e", ["e", "t10"]),
    "hidden": (
        chain("a = Mul(t8, k)  s = Mul(a, a)  r = ReduceSum(s)  q = Sqrt(r)  t10 = Div(a, q)", k=300),
        "r",
        ["r", "q"],
    ),
    "constant": (chain("big = Mul(t8, k)  t10 = Div(big, j)", k=1e6, j=5e4), "big", ["big", "t10"]),
    "cancellation": (chain("far = Add(t8, k)  t10 = Sub(far, k)", k=3000), None, ["far", "t10"]),
    "underflow": (chain("a = Mul(t8, k)  s = Mul(a, a)  r = Sqrt(s)  t10 = Div(a, r)", k=1e-5), "t10", None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_layer_is_named_and_a_few_cure_it(fault):
    model, first, kept = FAULTS[fault]
    result = npusim.simulate(npusim.compile(model, "310P3", check_precision=True), inputs=INPUTS)
    summary = result.summary
    assert summary["first_overflow"] == first
    assert summary["keep_dtype"] == kept if kept else 0 < len(summary["keep_dtype"]) <= 4
    cured = npusim.simulate(npusim.compile(model, "310P3", keep_dtype=summary["keep_dtype"]), inputs=INPUTS)
    assert_close(cured.outputs, reference(model, INPUTS), 0.01)
    assert (cured.latency_us, cured.warnings) == (summary["cured_latency_us"], [])
    assert list(result.numerics.query("keep")["layer"]) == summary["keep_dtype"]


def test_a_sound_model_with_a_mask_raises_no_alarm():
    model = chain("m = Add(t8, mask)  t10 = Softmax(m)", mask=np.where(np.arange(32) < 9, -np.inf, 0))
    result = npusim.simulate(npusim.compile(model, check_precision=True), inputs=INPUTS)
    assert (result.warnings, result.summary["first_overflow"], result.summary["keep_dtype"]) == ([], None, [])
    found, expected = result.outputs["t20"].ravel().astype(float), reference(model, INPUTS)["t20"].ravel()
    last = result.rows("numerics")[-1]
    assert last["relative_error"] == pytest.approx(np.linalg.norm(found - expected) / np.linalg.norm(expected), 0.01)
    assert last["largest_value"] == pytest.approx(np.abs(expected).max(), 1e-4)


def test_a_product_keeps_wide_sums_on_a_cube_without_fp32():
    model = chain("big = MatMul(t8, k)  t10 = Div(big, j)", k=np.abs(random(32, 32)) * 1.5e4, j=6e4)
    result = npusim.simulate(npusim.compile(model, "310P3", keep_dtype=["big", "t10"]), inputs=INPUTS)
    assert_close(result.outputs, reference(model, INPUTS), 0.01)
    assert result.summary["aicpu_kernel_count"] == 0


def test_it_says_when_nothing_cures_the_outputs():
    model = chain("big = Mul(t8, k)  t10 = MatMul(big, j)", k=1e6, j=random(32, 32) * 1e-6)
    result = npusim.simulate(npusim.compile(model, "310P3", check_precision=True), inputs=INPUTS)
    assert "does not cure" in result.warnings[-1]
    assert (result.summary["keep_dtype"], result.summary["cured_latency_us"]) == ([], None)


def test_from_the_warning_to_the_diff(tmp_path, monkeypatch, capsys):
    def command(line):
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(FAULTS["exp"][0].SerializeToString())
    assert "Layer 'e' (Exp) overflows fp16" in command("run m.onnx --values -o plain").err
    assert "e, t10" in command("run m.onnx --check-precision -o checked").out
    assert list(pandas.read_parquet("checked/numerics.parquet")["layer"]) == list(
        npusim.load_run("checked").numerics.layer
    )
    assert not command("run m.onnx --values --keep_dtype=checked/keep_dtype.cfg -o cured").err
    assert "not finite in B" in command("diff cured plain").out
    assert [row["equal"] for row in json.loads(command("diff plain checked --json").out)["outputs"]] == [True]
    command("run m.onnx -o checked")
    assert not {"numerics.parquet", "keep_dtype.cfg"} & {path.name for path in (tmp_path / "checked").iterdir()}


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_closeness_at_any_scale(scale):
    close = closeness(np.float32([3, 4, 7]) * np.float32(scale), np.float32([4, 3, -np.inf]) * np.float32(scale))
    assert close[2:] == pytest.approx((0, 24 / 25, 2**0.5 / 5, 1 / 4))
