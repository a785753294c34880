"""Each bad model exits 2 with its cause, no traceback and no output."""

import gzip

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from compiler.frontends.onnx import files, load
from npusim.cli import main
from tests.onnx.support import parse, random, single

DENSE = "g (float[batch, 32] x) => (float[batch, 32] y) { h = MatMul(x, w)  y = Relu(h) }"
SHAPE = ("--input-shape", "x:1,32")


def dense():
    return parse(DENSE, w=random(32, 32))


def external(location, **entries):
    model = dense()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=value)
    return model


@pytest.fixture
def refusal(tmp_path, capsys):
    def run(content, *flags, name="model.onnx"):
        path, out = tmp_path / "models" / name, tmp_path / "out"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
        with pytest.raises(SystemExit) as ended:
            main(["run", str(path), "--out", str(out), *flags])
        printed = capsys.readouterr()
        assert ended.value.code == 2
        assert not out.exists()
        assert not printed.out
        assert "Traceback" not in printed.err
        return " ".join(printed.err.split())

    return run


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (dense().SerializeToString()[:2000], "truncated"),
        (gzip.compress(dense().SerializeToString())[:2000], "truncated"),
        (b"<!DOCTYPE html><html>Sign in</html>", "not an ONNX model"),
        (b"\x08\x07", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 12\n", "git lfs pull"),
    ],
    ids=["empty", "truncated", "truncated gzip", "html", "no graph", "zip", "lfs"],
)
def test_a_file_that_is_no_model(refusal, content, cause):
    assert cause in refusal(content, *SHAPE)


def test_a_gzip_bomb_is_refused_at_the_limit(refusal, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNZIPPED_BYTES", 2**23)
    assert "limit of 8 MiB" in refusal(gzip.compress(bytes(2**24), 1), name="model.onnx.gz")


def test_a_file_over_the_protobuf_limit(refusal, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    assert "external data" in refusal(dense(), *SHAPE)


def test_unsupported_ops_are_listed_at_once_with_counts(refusal):
    model = parse("""
        g (float[batch] x, bool c) => (float[4] y) {
            a = local.Warp(x)  b = local.Warp(a)  d = local.Twice(b)  e = local.Twice(d)
            y = If(c) <then_branch = t () => (float[4] p) { p = Bernoulli(e) },
                       else_branch = f () => (float[4] q) { q = Relu(e) }>
        }
        <domain: "local", opset_import: ["": 18]> Twice (x) => (y) { h = local.Fold(x)  y = local.Fold(h) }
    """)
    assert "local.Fold x4, local.Warp x2, Bernoulli x1" in refusal(model)


def test_an_op_whose_meaning_predates_opset_7(refusal):
    model = parse("g (float[4] x) => (float[4] y) { h = Relu(x)  y = Add(h, x) }", opset=6)
    assert "supported: Add (as of opset 6) x1." in refusal(model)


def test_an_unbound_dimension_is_named_with_the_flag(refusal):
    model = parse("g (int64[batch, seq] ids, int64[batch, ?] mask) => (int64[] y) { y = Add(ids, mask) }")
    message = refusal(model)
    assert "'batch', 'seq', axis 1 of 'mask'" in message
    assert '--input-shape "ids:1,128;mask:1,128"' in message


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("X1:1,32", "Did you mean 'x'?"),
        ("x:32", "has 2 axes"),
        ("x:1,31", "31 and 32"),
        (f"x:{2**48},{2**48}", "overflows"),
    ],
)
def test_a_wrong_input_shape(refusal, shape, cause):
    assert cause in refusal(dense(), "--input-shape", shape)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, b)  b = Relu(a)  y = Neg(b)", "cycle"),
        ("y = Add(x, y)", "cycle"),
        ("y = Add(x, ghost)", "reads 'ghost'"),
        ("z = Relu(x)", "output 'y'"),
        ("y = Add(x)", "takes 2 input"),
        ("y = DepthToSpace<blocksize = 2>(x)", "(DepthToSpace) is malformed"),
        ("y = Concat(x, x)", "attribute 'axis'"),
        ("y = Softmax<axis = 3>(x)", "axis 3"),
        ("s = Cast<to = 7>(x)  y = Reshape(x, s)", "known only at run time"),
        (f"s = Constant<value_ints = [{2**40}, {2**40}, 4]>()  y = Expand(x, s)", "overflows"),
        ("y = Cast<to = 8>(x)", "STRING"),
    ],
)
def test_a_broken_graph(refusal, body, cause):
    assert cause in refusal(parse(f"g (float[4] x) => (float[4] y) {{ {body} }}"))


def test_a_weight_whose_size_overflows_or_disagrees(refusal):
    model = dense()
    model.graph.initializer[0].dims[:] = [2**40, 2**40]
    assert "overflows" in refusal(model, *SHAPE)
    model.graph.initializer[0].dims[:] = [32, 64]
    assert "damaged" in refusal(model, *SHAPE)


@pytest.mark.parametrize("location", ["../weights", "a/../../weights", "/weights", "..\\weights", "link"])
def test_external_data_outside_the_folder(refusal, tmp_path, location):
    (tmp_path / "weights").write_bytes(bytes(4096))
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "link").symlink_to(tmp_path / "weights")
    assert "outside the model's folder" in refusal(external(location), *SHAPE)


def test_values_without_weights(refusal, tmp_path):
    assert "Leave out --values" in refusal(external("weights"), *SHAPE, "--values")
    (tmp_path / "models" / "weights").write_bytes(bytes(100))
    assert "truncated" in refusal(external("weights"), *SHAPE, "--values")
    assert "needs a location" in refusal(external("weights", offset="-8"), *SHAPE)


def test_functions_that_never_end_or_explode(refusal):
    header = '<domain: "local", opset_import: ["": 18]>'
    graph = "g (float[4] x) => (float[4] y) { y = local.F0(x) }"
    assert "call themselves" in refusal(parse(f"{graph} {header} F0 (x) => (y) {{ y = local.F0(x) }}"))
    doubling = [f"{header} F{n} (x) => (y) {{ h = local.F{n + 1}(x)  y = local.F{n + 1}(h) }}" for n in range(30)]
    last = f"{header} F30 (x) => (y) {{ y = Relu(x) }}"
    assert "limit of 200,000 nodes" in refusal(parse(" ".join([graph, *doubling, last])))


def test_a_recurrence_too_long_to_unroll(refusal):
    model, _ = single("RNN", [random(1, 1, 2), random(1, 2, 2), random(1, 2, 2)], hidden_size=2)
    assert "limit of 200,000 nodes" in refusal(model, "--input-shape", "x0:1000000,1,2")


SAMPLE = parse(
    """g (float[1,2,6,6] x) => (float[1,8] y) <int64[2] shape = {1, -1}> {
        c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)  p = MaxPool<kernel_shape = [2, 2]>(c)
        r = Reshape(p, shape)  y = Softmax<axis = 1>(r)
    }""",
    w=np.ones((2, 2, 1, 1), np.float32),
).SerializeToString()


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(SAMPLE) - 1), st.integers(0, 255))
def test_a_damaged_byte_gives_a_graph_or_an_error(tmp_path_factory, position, byte):
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(SAMPLE[:position] + bytes([byte]) + SAMPLE[position + 1 :])
    try:
        assert load(path).outputs
    except npusim.Error as error:
        assert str(error).endswith(".")
