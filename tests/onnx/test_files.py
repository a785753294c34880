"""Model files as people store them, and real networks."""

import gzip
from pathlib import Path

import numpy as np
import onnx
import pytest

import npusim
import npusim.backend
from compiler.frontends.onnx import coverage, load
from compiler.ir import symbol
from compiler.ir.constant import FileSlice
from tests.onnx.support import assert_close, check, ops_of, parse, random, reference

INPUTS = {"x": random(2, 32)}
LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def dense():
    text = "g (float[2,32] x) => (float[2,32] y) { h = Gemm(x, w, b)  y = MatMul(h, v) }"
    model = parse(text, w=random(32, 32), b=random(32))
    model.graph.initializer.append(onnx.helper.make_tensor("v", 1, (32, 32), random(32, 32, seed=1).ravel()))
    return model


def test_weights_stay_in_the_file(tmp_path):
    onnx.save(dense(), tmp_path / "m.onnx")
    recipes = {x.name: x.constant.recipe for x in load(tmp_path / "m.onnx").tensors() if x.constant}
    assert isinstance(recipes["w"], FileSlice)
    assert isinstance(recipes["v"], FileSlice)
    check(tmp_path / "m.onnx", INPUTS)


def test_gzip(tmp_path):
    (tmp_path / "m.onnx.gz").write_bytes(gzip.compress(dense().SerializeToString()))
    plan = npusim.compile(tmp_path / "m.onnx.gz", precision="origin")
    assert_close(npusim.simulate(plan, inputs=INPUTS).outputs, reference(dense(), INPUTS))


def test_external_weights_present_linked_or_absent(tmp_path):
    store, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    store.mkdir()
    snapshot.mkdir()
    onnx.save(dense(), store / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to(store / name)
    for folder in (store, snapshot):
        result = npusim.simulate(npusim.compile(folder / "m.onnx", precision="origin"), inputs=INPUTS)
        assert_close(result.outputs, reference(dense(), INPUTS))
    (store / "m.data").unlink()
    assert npusim.simulate(npusim.compile(store / "m.onnx", precision="origin")).latency_us == result.latency_us


def test_unsorted_nodes_keep_their_layer_names():
    model = parse("g (float[4] x) => (float[4] y) { [last] y = ReduceL2(h)  [first] h = Relu(x) }")
    assert [node.layers for node in load(model).nodes] == [("first",), ("last",), ("last",), ("last",)]
    assert_close(npusim.backend.run_model(model, np.float32([3, -1, 4, 0]))._asdict(), {"y": np.float32([5])})


def test_sparse_initializer():
    model = parse("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    values, indices = (
        onnx.numpy_helper.from_array(np.float32([5, 7]), "w"),
        onnx.numpy_helper.from_array(np.array([1, 5])),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 3]))
    check(model, {"x": random(2, 3)})


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_onnx_light_networks_run(path):
    kernels = npusim.simulate(npusim.compile(path)).kernels
    assert "Conv2D" in set(kernels["type"])
    assert "AI_CPU" not in set(kernels["engine"])


def test_exports_with_dynamic_axes_and_no_weights(shared):
    batch, sequence = symbol("b", 1, 8), symbol("s", 16, 128)
    paths = list((shared / "silicon/models").glob("*.onnx.gz"))
    assert paths
    for path in paths:
        graph = load(path, {"input_ids": (batch, sequence)} if "bert" in path.name else {"input": (batch, 3, 224, 224)})
        assert {y.shape for y in graph.outputs.values()} == {(batch, sequence if "bert" in path.name else 1000)}
        assert "MatMul" in ops_of(graph) or "Conv" in ops_of(graph)


def test_the_manual_lists_the_ops_that_are_missing(repository):
    page = (repository / "docs/reference/onnx.md").read_text()
    known = [op for op in coverage()[1] if onnx.defs.get_schema(op).since_version <= 29]
    assert [op for op in known if f"`{op}`" not in page] == []
