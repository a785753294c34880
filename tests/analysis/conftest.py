import numpy as np
import pytest

NAMES = ["<script>window.attacked = 1</script>", "=1+1", "<img src=x onerror=window.attacked=1>", "<b>$title</b> 层"]


@pytest.fixture(scope="session")
def awkward_names():
    return NAMES


@pytest.fixture(scope="session")
def dense_model():
    """Saves an ONNX chain of named matmuls, each followed by a Relu, with a free batch axis."""
    from onnx import TensorProto, helper, numpy_helper, save

    def saved(path, names=NAMES, width=256):
        nodes, weights, value = [], [], "x"
        for number, name in enumerate(names):
            weights.append(numpy_helper.from_array(np.full((width, width), number + 1, np.float32), f"w{number}"))
            nodes.append(helper.make_node("MatMul", [value, f"w{number}"], [f"p{number}"], name))
            nodes.append(helper.make_node("Relu", [f"p{number}"], [value := f"r{number}"], f"relu{number}"))
        ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width])] for name in ("x", value)]
        graph = helper.make_graph(nodes, "dense", *ends, weights)
        save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
        return path

    return saved
