"""Rows that stand for a framework's call, rows of rarer types, and rows in the order of a run."""

import json

import pytest

from compiler.errors import FileError
from compiler.target import load_chip
from npusim.silicon.profiles import Row, read_profile
from npusim.silicon.replay.prediction import predict
from tests.replay.test_rebuild import operands, ops, rebuilt

CHIP = load_chip("910B2")


def row(type_, inputs, outputs, cache="", **attributes):
    return Row(type_, operands(inputs), operands(outputs), json.dumps(attributes), cache)


@pytest.mark.parametrize(
    ("type_", "inputs", "output", "attributes", "kernels"),
    [
        (
            "GatherElements",
            "64,96; 32,96 INT64",
            "32,96",
            {"dim": 0},
            "Transpose Transpose Cast GatherElements Transpose",
        ),
        ("GatherElements", "300,64,512; 300,64,512 INT32", "300,64,512", {"dim": 1}, "GatherElements"),
        ("AdaptiveAvgPool3d", "2,8,9,9,9", "2,8,4,4,4", {"output_size": [4] * 3}, "Transpose AveragePool Transpose"),
        ("AdaptiveAvgPool3d", "2,8,9,9,9", "2,8,1,1,1", {"output_size": [1] * 3}, "ReduceMean"),
        ("MaxPoolV3", "2,8,9,9", "2,8,3,3", {"ksize": [3, 3]}, "TransData MaxPool TransData"),
        ("ResizeBilinearV2", "1,4,8,8", "1,4,5,5", {"output_size": [5, 5]}, "TransData TransData Resize TransData"),
        ("ResizeBilinearV2", "1,4,8,8 FLOAT", "1,4,4,4 FLOAT", {"scale_factor": [0.5, 0.5]}, "Resize"),
    ],
)
def test_a_call_runs_the_kernels_around_its_op_except_on_the_950(type_, inputs, output, attributes, kernels):
    assert ops(rebuilt(type_, inputs, output, **attributes)) == kernels.split()
    assert len(rebuilt(type_, inputs, output, "950PR", **attributes).subgraphs) == 1
    assert len(rebuilt(type_, inputs, output).subgraphs) == 1  # a profile's row is one kernel


@pytest.mark.parametrize("soc", ["910B2", "950PR", "310P3"])
@pytest.mark.parametrize(
    "each",
    [
        row("MaxPool1D", "16,64,128", "16,64,62", ksize=[4], strides=[2], pads=[2, 2], dilations=[3]),
        row("MaxPoolV3", "16,32,128,128", "16,32,64,64", ksize=[2, 2], strides=[2, 2], dilations=[3, 3]),
        row("AvgPoolV2", "16,32,128", "16,32,63", ksize=[4], strides=[2]),
        row(
            "MaxPool3DWithArgmaxV2",
            "2,32,32,32,32",
            "2,32,16,16,16; 2,32,16,16,16 INT32",
            ksize=[3] * 3,
            strides=[2] * 3,
        ),
        row("AvgPool3D", "2,32,32,32,32", "2,32,16,16,16", ksize=[3] * 3, strides=[2] * 3),
        row("AdaptiveMaxPool2d", "2,32,33,33", "2,32,7,7", output_size=[7, 7]),
        row("UpsampleBicubic2d", "1,3,64,64", "1,3,100,100", output_size=[100, 100]),
        row("ResizeNearestNeighborV2", "1,2,20,20,16 5d; 2 INT32", "1,2,40,40,16 5d"),
        row("Conv3D", "2,3,16,16,16; 8,3,3,3,3", "2,8,14,14,14", strides=[1] * 3),
        row("Conv1D", "2,3,512; 64,3,3", "2,64,510", strides=[1]),
        row("Conv2DTranspose", "2,32,16,16; 32,64,3,3", "2,64,33,33", strides=[2, 2]),
        row("ConvTranspose3D", "2,32,8,8,8; 32,16,3,3,3", "2,32,10,10,10", strides=[1] * 3, groups=2),
        row("BatchNorm", "16,64,32,32; 64; 64; 64; 64", "16,64,32,32"),
        row("InstanceNorm", "16,64,32,32", "16,64,32,32"),
        row("ReduceStdV2", "16,256,256", "16,256", dim=1),
        row("ReduceProd", "16,256,256", "16,256", dim=1),
        row("Cumsum", "128,4000", "128,4000", dim=1),
        row("MseLoss", "128,4096; 128,4096", "-"),
        row("CrossEntropyLoss", "4096,10; 4096 INT64", "-"),
        row("Hardtanh", "16,16384", "16,16384"),
        row("GeGluV2", "16,512", "16,256"),
        row("GatherNd", "100,64,32; 50,2 INT32", "50,32"),
        row("GatherV3", "100,64; 7 INT32; 1 INT64", "100,7"),
        row("ScatterElements", "64,96; 32,96 INT64; 32,96", "64,96", dim=0),
        row("UnsortedSegmentSum", "512,64; 512 INT32", "10,64"),
        row("IndexPutV2", "100,64; 7,64; 1 INT64; 7 INT64", "100,64"),
        row("ViewCopy", "100,64; 2 INT64; 7,64", "100,64"),
        row("DepthToSpace", "1,64,20,20", "1,16,40,40"),
        row("ReverseV2", "64,96; 1 INT32", "64,96"),
        row("MaskedSelectV3", "64,96; 64,96 BOOL", "3000"),
    ],
    ids=lambda each: each.type,
)
def test_rarer_types_have_a_prediction(each, soc):
    (found,) = predict([each], load_chip(soc))
    assert found.duration_us and found.work.family != "aicpu", found.note


@pytest.mark.parametrize(
    ("each", "least_us", "most_us"),
    [
        (row("InplaceAddRmsNorm", "1,1,1280; 1,1,1280; 1280", "1,1,1280; 1,1,1 FLOAT; 1,1,1280"), 2, 3),
        (row("Range", "- DOUBLE; - DOUBLE; - DOUBLE", "3000 FLOAT"), 6, 24),
        (row("NonZero", "3000 BOOL", "3000,1 INT64"), 6, 24),
    ],
)
def test_small_vector_kernels_take_microseconds(each, least_us, most_us):
    assert least_us < predict([each], CHIP)[0].duration_us < most_us


def test_in_order_a_kernel_finds_what_the_one_before_wrote():
    relu, flush = row("Relu", "8000000", "8000000"), row("Relu", "400000000", "400000000")
    first, hit, _, evicted = (found.duration_us for found in predict([relu, relu, flush, relu], CHIP, in_order=True))
    assert hit < 0.8 * first and evicted >= first
    assert len({found.duration_us for found in predict([relu, relu], CHIP)}) == 1


def test_only_a_file_with_start_times_is_in_order(tmp_path):
    columns = "Type,Input Shapes,Input Data Types,Output Shapes,Output Data Types"
    for title, expected in (("Start Time(us)", True), ("Task Start Time(us)", True), ("Duration(us)", False)):
        (tmp_path / "rows.csv").write_text(f"{columns},{title}\nRelu,8,FLOAT,8,FLOAT,1\n")
        assert read_profile(tmp_path / "rows.csv").is_in_order == expected


def test_the_table_of_totals_is_named_as_such(tmp_path):
    (tmp_path / "op_statistic.csv").write_text("OP Type,Core Type,Count,Total Time(us)\nCast,AI_CORE,5,10\n")
    with pytest.raises(FileError, match=r"table of totals.*kernel_details\.csv"):
        read_profile(tmp_path / "op_statistic.csv")
