"""An ONNX model as the peers read it: python -m benchmarks.peer_inputs MODEL.onnx FOLDER"""

import sys
from collections.abc import Iterator
from pathlib import Path

import onnx

SCALESIM_CONFIG = """\
[general]
run_name = benchmark
[run_presets]
InterfaceBandwidth = CALC
UseRamulatorTrace = False
[architecture_presets]
ArrayHeight = 64
ArrayWidth = 64
IfmapSramSzkB = 256
FilterSramSzkB = 256
OfmapSramSzkB = 128
IfmapOffset = 0
FilterOffset = 10000000
OfmapOffset = 20000000
Dataflow = os
ReadRequestBuffer = 32
WriteRequestBuffer = 32
[layout]
IfmapCustomLayout = False
FilterCustomLayout = False
IfmapSRAMBankBandwidth = 64
IfmapSRAMBankNum = 1
IfmapSRAMBankPort = 2
FilterSRAMBankBandwidth = 64
FilterSRAMBankNum = 1
FilterSRAMBankPort = 2
[sparsity]
SparsitySupport = false
"""
"""One array with as many multipliers as one Cube, and with its L1 and L0C as buffers."""


def with_shapes(path: str) -> onnx.ModelProto:
    """Every tensor's shape written out, at batch 1 where the batch is free."""
    model = onnx.load(path)
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_value = dim.dim_value or 1
    return onnx.shape_inference.infer_shapes(model)


def scalesim_layers(graph: onnx.GraphProto) -> Iterator[tuple[int, ...]]:
    """Padded height and width, filter height and width, channels, filters and stride. It times no other ops."""
    described = (*graph.input, *graph.value_info, *graph.output)
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in described}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Gemm":
            (rows, depth), columns = shapes[node.input[0]], shapes[node.output[0]][1]
            yield rows, depth, 1, depth, 1, columns, 1
        elif node.op_type == "Conv":
            (filters, channels, *window), sizes = shapes[node.input[1]], shapes[node.output[0]][2:]
            stride = next((field.ints[0] for field in node.attribute if field.name == "strides"), 1)
            padded = [(size - 1) * stride + reach for size, reach in zip(sizes, window)]
            yield *padded, *window, channels, filters, stride


if __name__ == "__main__":
    model, folder = with_shapes(sys.argv[1]), Path(sys.argv[2])
    rows = [f"layer{at}, {', '.join(map(str, sizes))},\n" for at, sizes in enumerate(scalesim_layers(model.graph))]
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    (folder / "scalesim.cfg").write_text(SCALESIM_CONFIG)
    (folder / "topology.csv").write_text("".join(["Layer,\n", *rows]))
    (folder / "layout.csv").write_text("Layer,\n")  # it must exist, though no layer has a custom layout
