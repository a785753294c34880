import pytest

import npusim

torch = pytest.importorskip("torch")
models = pytest.importorskip("tests.models")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", models.MODELS)
def test_a_model_takes_the_same_time_through_either_frontend(name, tmp_path):
    module, example = models.build(name)
    program = torch.export.export(module, example)
    torch.onnx.export(module, example, tmp_path / "model.onnx", dynamo=False)
    for soc in ("Ascend910B2", "Ascend310P3"):
        plans = [npusim.compile(model, soc, precision="fp16") for model in (program, tmp_path / "model.onnx")]
        from_torch, from_onnx = (npusim.simulate(plan).latency_us for plan in plans)
        assert from_onnx == pytest.approx(from_torch, rel=0.05)
