"""Whole exported networks come out as atc would leave them."""

from collections import Counter
from pathlib import Path

import onnx
import pytest

from compiler.driver import compile_graph
from compiler.frontends.onnx import load
from compiler.ir import Format
from tests.passes.support import COUPLED, checked_plan, counts, kernels, nodes


def test_resnet50_is_53_fused_convolutions():
    graph = load(Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx", None)
    assert Counter(node.op for node in graph.nodes)["BatchNorm"] == 53
    plan = compile_graph(graph, COUPLED)
    found = Counter(kernels(plan))
    assert {name: count for name, count in found.items() if "Conv" in name} == {
        "Conv+Relu": 33,
        "Conv+Add+Relu": 16,
        "Conv": 4,
    }
    assert (counts(plan)["BatchNorm"], counts(plan)["Relu"], counts(plan)["Add"]) == (0, 49, 16)
    assert found["TransData"] + found["ConfusionTranspose"] <= 2
    for node in nodes(plan, "Conv"):
        assert node.input(1).constant
        assert node.input(1).layout.format is Format.FRACTAL_Z


def test_bert_from_the_old_exporter(shared):
    shapes = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128))
    found = counts(compile_graph(load(shared / "silicon/models/bert_base.onnx.gz", shapes), COUPLED))
    assert (found["LayerNorm"] + found["AddLayerNorm"], found["Gelu"], found["ReduceMean"], found["Erf"]) == (
        25,
        12,
        0,
        0,
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 14), (True, 18)])
def test_an_encoder_block_from_both_pytorch_exporters(tmp_path, dynamo, opset):
    torch = pytest.importorskip("torch")
    if dynamo:
        pytest.importorskip("onnxscript")
    from tests.models.transformers import Block

    path = tmp_path / "block.onnx"
    torch.manual_seed(0)
    torch.onnx.export(Block(32, 2).eval(), (torch.randn(2, 16, 32),), path, dynamo=dynamo, opset_version=opset)
    found = counts(checked_plan(load(path, None), precision="origin"))
    assert found == {"LayerNorm": 1, "MatMul": 6, "Attention": 1, "AddLayerNorm": 1, "Gelu": 1, "Add": 1}
