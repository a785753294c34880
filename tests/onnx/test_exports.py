"""Networks from both of PyTorch's ONNX exporters."""

import pytest

from tests.onnx.support import check

torch = pytest.importorskip("torch")

from tests.models import MODELS, build  # noqa: E402


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", MODELS)
def test_export_matches_onnxruntime(tmp_path, name, dynamo):
    if dynamo:
        pytest.importorskip("onnxscript")
    module, examples = build(name)
    inputs = {f"input_{position}": x.numpy() for position, x in enumerate(examples)}
    path = tmp_path / "model.onnx"
    axes = None if dynamo else {key: {0: "batch"} for key in inputs}
    torch.onnx.export(module, examples, path, dynamo=dynamo, input_names=list(inputs), dynamic_axes=axes, verbose=False)
    check(path, inputs)
    check(path, inputs, 5e-3, precision="auto", soc="310P3")
