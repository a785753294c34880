import gzip
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest

import npusim

LAYER = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    layer (float[N, 4] x) => (float[N, 2] y) <float[4, 2] w = {1, 2, 3, 4, 5, 6, 7, -8}>
    { p = MatMul(x, w)  y = Relu(p) }""")
X = np.arange(12, dtype=np.float32).reshape(3, 4)
Y = np.maximum(X @ np.array([[1, 2], [3, 4], [5, 6], [7, -8]]), 0)


@pytest.mark.parametrize("kind", ["proto", "file", "gzip", "plan"])
def test_each_form_of_an_onnx_model_gives_its_values(kind, tmp_path):
    onnx.save(LAYER, tmp_path / "net.onnx")
    (tmp_path / "net.onnx.gz").write_bytes(gzip.compress(LAYER.SerializeToString()))
    model = {"proto": LAYER, "gzip": str(tmp_path / "net.onnx.gz")}.get(kind, tmp_path / "net.onnx")
    plan = npusim.compile(model, input_shapes={"x": ((1, 8), 4)}, precision="origin")
    if kind == "plan":
        npusim.save_plan(plan, plan := tmp_path / "any name")
    result = npusim.simulate(plan, inputs={"x": X})
    np.testing.assert_array_equal(result.outputs["y"], Y)
    assert result.summary["model"] == ("layer" if kind == "proto" else "net") and result.summary["batch"] == 3
    assert result.latency_us == npusim.simulate(plan, input_shapes="x:3,4").latency_us > 0


def test_a_torch_module_and_its_export_agree():
    torch = pytest.importorskip("torch")
    module, example = torch.nn.Linear(4, 2), (torch.from_numpy(X),)
    for plan in (npusim.compile(module, example_inputs=example), npusim.compile(torch.export.export(module, example))):
        (output,) = npusim.simulate(plan, inputs={"input": X}).outputs.values()
        np.testing.assert_allclose(output, module(*example).detach(), rtol=1e-4, atol=1e-5)


def test_a_timing_run_says_how_to_get_values():
    with pytest.raises(KeyError, match="values=True"):
        npusim.simulate(npusim.compile("gemm")).outputs["y"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: npusim.compile(42), "cannot compile a int"),
        (lambda: npusim.compile("gemm", precison="fp16"), "Did you mean 'precision'"),
        (lambda: npusim.compile("gemm", fidelity="exact"), "goes to simulate"),
        (lambda: npusim.compile("gemm", streams="many"), "streams"),
        (lambda: npusim.compile("gemm", params=["m", 4]), "dict"),
        (lambda: npusim.compile("gemm", input_shapes={"a": (1, 2)}), "--param"),
        (lambda: npusim.compile(LAYER, params={"batch": 2}), "--input-shape"),
        (lambda: npusim.compile(npusim.compile("gemm"), "310P3"), "another chip"),
        (lambda: npusim.compile(npusim.compile("gemm"), streams=2), "compiled already"),
        (lambda: npusim.simulate("gemm"), r"npusim\.compile"),
        (lambda: npusim.simulate(npusim.compile("gemm"), cache="hot"), "warm, cold"),
    ],
)
def test_a_wrong_call_names_its_remedy(call, message):
    with pytest.raises(npusim.Error, match=message):
        call()


@pytest.mark.parametrize("name", ["compiler.py", "workloads.py", "workloads/__init__.py"])
def test_a_file_that_hides_an_internal_package_is_named(name, tmp_path, environment):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("raise SystemExit('the user file ran')")
    for arguments in (["-c", "import npusim"], ["-m", "npusim", "--help"]):
        ended = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert ended.returncode and f"{name}' hides npusim's own package" in ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_data_folder_called_workloads_is_harmless(tmp_path, environment):
    (tmp_path / "workloads").mkdir()
    assert subprocess.run([sys.executable, "-c", "import npusim"], cwd=tmp_path, env=environment).returncode == 0
