import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.errors import UnsupportedError
from compiler.ir import DType, Format
from compiler.kernels import Lowering
from compiler.ops import OPS, Family
from compiler.target import load_chip
from npusim.silicon.profiles import Operand, Row, read_profile
from npusim.silicon.replay.rebuild import rebuild
from npusim.silicon.replay.rebuilders import rebuilder_for

SILICON = Path(__file__).parents[3] / "shared" / "silicon"
FORMATS = {"nz": "FRACTAL_NZ", "z": "FRACTAL_Z", "5d": "NC1HWC0"}


def operands(text):
    """`2,3 nz; 4 INT32`: a shape, then a format or a dtype where it is not ND or fp16."""
    result = []
    for shape, *words in map(str.split, text.split(";")):
        dtype = next((word for word in words if word.isupper()), "FLOAT16")
        format_ = next((FORMATS[word] for word in words if word in FORMATS), "ND")
        result.append(Operand(tuple(int(dim) for dim in shape.split(",") if dim != "-"), dtype, format_))
    return tuple(result)


def rebuilt(type_, inputs, outputs, soc="910B2", **attributes):
    chip = load_chip(soc)
    result = rebuild(Row(type_, operands(inputs), operands(outputs), json.dumps(attributes)), chip)
    for subgraph in result.subgraphs:
        Lowering(chip).lower(subgraph)
    return result


def ops(result):
    return [" ".join(node.op for node in subgraph.nodes) for subgraph in result.subgraphs]


@pytest.mark.parametrize(
    ("inputs", "output", "shapes", "transposes"),
    [
        ("8,64; 64,32", "8,32", [(8, 64), (64, 32)], (False, False)),
        ("8,64; 32,64", "8,32", [(8, 64), (32, 64)], (False, True)),
        ("64,8; 64,32", "8,32", [(64, 8), (64, 32)], (True, False)),
        ("48,1,16,16 nz; 48,7,16,16 nz; 100", "7,1,16,16 nz", [(16, 768), (100, 768), (100,)], (False, True)),
        ("5,40; 3,2,16,16 nz", "5,20", [(5, 40), (20, 40)], (False, True)),
        ("1,8,1,1,16 5d; 8,4,16,16 z", "4,1,16,16 nz", [(1, 128), (64, 128)], (False, True)),
    ],
)
def test_a_product_gets_its_true_sizes_and_transposes(inputs, output, shapes, transposes):
    result = rebuilt("MatMulV2", inputs, output)
    node = result.subgraphs[0].nodes[0]
    assert [x.shape for x in node.operands] == shapes
    assert (node.attributes["transpose_a"], node.attributes["transpose_b"]) == transposes
    assert (node.input(1).constant is None) == transposes[0]
    assert not result.note


def test_an_ambiguity_is_noted_unless_attributes_settle_it():
    assert "transposes open" in rebuilt("MatMulV2", "8,64; 64,64", "8,64").note
    settled = rebuilt("MatMulV2", "8,64; 64,64", "8,64", transpose_x2=True)
    assert settled.subgraphs[0].nodes[0].attributes["transpose_b"] and not settled.note


@pytest.mark.parametrize(
    ("inputs", "output", "filter_", "strides", "pads", "groups"),
    [
        ("1,1,224,224,16 5d; 121,4,16,16 z; 64", "1,4,55,55,16 5d", (64, 16, 11, 11), (4, 4), (2, 2, 2, 2), 1),
        ("1,4,56,56,16 5d; 36,4,16,16 z; 60", "1,4,28,28,16 5d", (60, 64, 3, 3), (2, 2), (1, 1, 1, 1), 1),
        ("1,8,17,17,16 5d; 56,8,16,16 z", "1,8,17,17,16 5d", (128, 128, 1, 7), (1, 1), (0, 3, 0, 3), 1),
        ("1,1,224,224,16 5d; 1024,48,16,16 z", "1,48,7,7,16 5d", (768, 16, 32, 32), (32, 32), (0, 0, 0, 0), 1),
        ("1,6,14,14,16 5d; 54,1,16,16 z", "1,6,14,14,16 5d", (96, 1, 3, 3), (1, 1), (1, 1, 1, 1), 96),
    ],
)
def test_a_convolution_gets_its_window(inputs, output, filter_, strides, pads, groups):
    node = rebuilt("Conv2D", inputs, output).subgraphs[0].nodes[0]
    assert node.input(1).shape == filter_ and node.input(1).constant
    assert [node.attributes[key] for key in ("strides", "pads", "groups")] == [strides, pads, groups]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(8, 70), st.integers(1, 7), st.integers(1, 4), st.integers(0, 3), st.integers(1, 4))
def test_any_square_convolution_keeps_its_multiplications(size, kernel, stride, pad, blocks):
    result = (size + 2 * min(pad, kernel // 2) - kernel) // stride + 1
    inputs = f"2,{blocks},{size},{size},16 5d; {blocks * kernel**2},3,16,16 z"
    (subgraph,) = rebuilt("Conv2D", inputs, f"2,3,{result},{result},16 5d").subgraphs
    assert Lowering(load_chip()).lower(subgraph).macs == 2 * result**2 * 48 * blocks * 16 * kernel**2


def test_fused_inputs_and_activations_stay_in_the_kernel():
    image = "1,4,8,8,16 5d"
    assert ops(rebuilt("Conv2D", f"{image}; 4,4,16,16 z; 64; {image}", image, fused="silu")) == ["Conv Silu Add"]


def test_a_convolution_call_on_plain_tensors_includes_its_conversions():
    result = rebuilt(
        "DepthwiseConv2D", "2,7,9,9 FLOAT; 7,3,3 FLOAT; 7 FLOAT", "2,7,5,5 FLOAT", stride=[2, 2], hf32=True
    )
    assert ops(result) == ["TransData", "TransData", "Conv", "TransData"]
    conv = result.subgraphs[2].nodes[0]
    assert conv.input(0).storage_shape == (2, 1, 9, 9, 8) and conv.input(1).layout.format is Format.FRACTAL_Z
    assert (conv.attributes["groups"], conv.attributes["hf32"]) == (7, True)


@pytest.mark.parametrize(
    ("soc", "dtype", "output", "kernels"),
    [
        ("910B2", "FLOAT", "40,5", ["TopKV2", "Cast"]),
        ("910B2", "FLOAT", "5,90", ["Transpose", "TopKV2", "Transpose", "Transpose", "Cast"]),
        ("910B2", "INT32", "5,90", ["TopK"]),
        ("950PR", "INT32", "40,5", ["TopKV2"]),
    ],
)
def test_a_topk_call_depends_on_axis_dtype_and_chip(soc, dtype, output, kernels):
    assert ops(rebuilt("TopK", f"40,90 {dtype}", f"{output} {dtype}; {output} INT64", soc)) == kernels


@pytest.mark.parametrize(
    ("type_", "inputs", "outputs", "attribute", "value"),
    [
        ("ReduceSumD", "32,256,169", "256", "axes", (0, 2)),
        ("ReduceSum", "8,8,768; 1 INT64", "8,768", "axes", (0,)),
        ("ReduceMean", "2,4,7,7,16 5d", "2,4,1,1,16 5d", "axes", (2, 3)),
        ("ReduceSum", "63,8,16,16 nz", "1001", "axes", (0,)),
        ("ReduceMax", "63,8,16,16 nz", "1,8,16,16 nz", "axes", (1,)),
        ("LayerNormV3", "4,6,8; 6,8; 6,8", "4,6,8; 4,1,1; 4,1,1", "axes", (1, 2)),
        ("Transpose", "2,5,3,7; 4 INT32", "2,3,5,7", "perm", (0, 2, 1, 3)),
        ("TransposeD", "2,5,5", "2,5,5", "perm", (0, 2, 1)),
        ("StridedSliceD", "8,25", "8", "sizes", (8, 1)),
        ("ConcatV2", "4,3; 4,5; - INT32", "4,8", "axis", 1),
        ("Pack", "4,3; 4,3", "2,4,3", "axis", 0),
        ("SplitVD", "4,8", "4,3; 4,5", "sizes", (3, 5)),
        ("GatherV2", "9,50,4; 2,3 INT32; 1 INT64", "9,2,3,4", "axis", 1),
        ("SwiGlu", "8,6", "4,6", "axis", 0),
        ("MaxPoolV3", "1,4,55,55,16 5d", "1,4,27,27,16 5d", "kernel", (3, 3)),
        ("IncreFlashAttention", "2,32,1,128; 2,8,512,128; 2,8,512,128", "2,32,1,128", "layout", "BNSD"),
        ("PromptFlashAttention", "1,512,8,64; 1,512,8,64; 1,512,8,64; 512,512 BOOL", "1,512,8,64", "causal", True),
    ],
)
def test_attributes_follow_from_shapes(type_, inputs, outputs, attribute, value):
    assert rebuilt(type_, inputs, outputs).subgraphs[0].nodes[0].attributes[attribute] == value


def test_a_conversion_takes_its_origin_from_the_plain_side():
    (subgraph,) = rebuilt("TransData", "32,4,55,55,16 5d", "32,50,55,55").subgraphs
    assert subgraph.inputs[0].shape == (32, 50, 55, 55) and subgraph.inputs[0].storage_shape == (32, 4, 55, 55, 16)


@pytest.mark.parametrize(
    ("inputs", "output", "sizes", "noted"),
    [
        ("63,8,16,16 nz; 1001", "63,8,16,16 nz", [128 * 1008, 1008], False),
        ("2,4,5,5,16 5d; 64", "2,4,5,5,16 5d", [3200, 64], False),
        ("8,3; 700", "8,3", [24, 700], True),
    ],
)
def test_every_input_of_an_addition_is_read(inputs, output, sizes, noted):
    result = rebuilt("Add", inputs, output)
    assert [x.elements for x in result.subgraphs[0].inputs] == sizes
    assert ("do not broadcast" in result.note) == noted


def test_a_dtype_that_the_chip_lacks_becomes_fp16():
    result = rebuilt("MatMulV2", "8,64 BF16; 64,32 BF16", "8,32 BF16", "310P3")
    assert {x.dtype for x in (*result.subgraphs[0].inputs, *result.subgraphs[0].outputs)} == {DType.FP16}
    assert "bf16 taken as fp16" in result.note


@pytest.mark.parametrize(
    ("type_", "inputs", "outputs", "reason"),
    [
        ("hcom_allReduce_", "8", "8", "between chips"),
        ("Mystery", "8", "8", "no model of the type 'Mystery'"),
        ("MatMulV2", "80,64; 65,32", "80,32", "no product"),
        ("MatMulV2", "80,64", "80,32", "no product"),
        ("Transpose", "8,3", "8,4", "not a permutation"),
        ("Abs", "8 COMPLEX64", "8 FLOAT", "COMPLEX64"),
        ("Conv2D", "1,3,8,8", "1,3,8,8", "not those of a Conv2D"),
        ("Abs", "0", "0", "empty"),
        ("IncreFlashAttention", "4,8,1,128; 900,8,128,128; 900,8,128,128", "4,8,1,128", "paged cache"),
    ],
)
def test_a_refusal_gives_its_reason(type_, inputs, outputs, reason):
    with pytest.raises(UnsupportedError, match=reason):
        rebuilt(type_, inputs, outputs)


@pytest.mark.parametrize(
    ("type_", "weights", "gates"), [("DynamicRNN", "192,512; 512", 4), ("DynamicGRUV2", "64,384; 128,384", 3)]
)
def test_a_recurrent_layer_does_the_products_of_every_step(type_, weights, gates):
    (subgraph,) = rebuilt(type_, f"10,16,64; {weights}", "10,16,128; 10,16,128").subgraphs
    assert Lowering(load_chip()).lower(subgraph).macs == 10 * 16 * (64 + 128) * gates * 128


def test_every_type_that_the_compiler_emits_has_a_rebuilder():
    for op in OPS.values():
        if op.family not in (Family.VIEW, Family.CUSTOM, Family.COLLECTIVE):  # none is a library's kernel
            assert callable(rebuilder_for(Row(op.cann_type or op.name, operands("8"), operands("8"))))


@pytest.mark.skipif(not SILICON.is_dir(), reason="the measured kernels are not in ../shared")
def test_every_measured_row_rebuilds_with_its_own_output():
    chip = load_chip("910B2")
    rows = [row for path in (SILICON / "kernels").glob("*.csv") for row in read_profile(path).rows]
    assert len(rows) > 3000
    for row in rows:
        written = [y.storage_shape for subgraph in rebuild(row, chip).subgraphs for y in subgraph.outputs]
        together = row.outputs[: 2 if row.type == "ApplyRotaryPosEmb" else 1]  # queries and keys are one tensor
        assert sum(y.elements for y in together) in [Operand(shape, "", "").elements for shape in written], row
