"""atc's command lines and files, as people paste and save them."""

import json

import numpy as np
import pytest

import npusim
from npusim import ge
from npusim.cli.atc import IGNORED
from npusim.cli.dispatch import main
from tests.onnx.support import assert_close, parse, random, reference, single

MODEL = parse(
    """g (float[2,3,8,8] x) => (float[2,16,1,1] y) {
        [conv] a = Conv<pads = [1, 1, 1, 1]>(x, w)  [act] b = Sigmoid(a)  [sum] y = ReduceSum(b, axes)
    }""",
    w=random(16, 3, 3, 3) / 5,
    axes=[2, 3],
)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([*arguments, "--json"])
        printed = capsys.readouterr()
        return stopped.value.code, json.loads(printed.out), printed.err

    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(MODEL.SerializeToString())
    return run


def saved(tmp_path, text):
    (path := tmp_path / "file.cfg").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


def dtypes(**options):
    nodes = npusim.compile(MODEL, "310P3", **options).graph.nodes
    return [f"{node.input(0).dtype}>{node.outputs[0].dtype}" for node in nodes if node.name in ("conv", "act", "sum")]


def test_every_ignored_option_is_named(command):
    line = "compile --model=m.onnx --framework=5 --soc_version=Ascend950PR_9589 --output=m --input_format=NCHW"
    status, report, errors = command(*line.split(), *(f"--{name}=1" for name in IGNORED))
    assert (status, report["soc"]) == (0, "Ascend950PR")
    assert all(f"--{name}" in errors and f"--{name}" in report["warnings"][0] for name in IGNORED)
    assert "older chip" in command("compile", "m.onnx", "--soc_version=Ascend310")[1]["error"]


def test_options_with_other_names_here(command):
    line = "run m.onnx --input_shape=x:-1,3,8,8 --input_shape_range=x:[1~4,3,8,8]"
    line += " --buffer_optimize=off_optimize --aicore_num=2|3 -o run"
    status, report, _ = command(
        *line.split(), "--multi_stream_parallel_mode=LoadBalance:2", "--precision_mode_v2=mixed_float16"
    )
    options = npusim.load_run("run").options
    assert (status, report["batch"], options["disable_passes"], options["streams"]) == (0, 4, ["l2_fusion"], 2)
    assert max(row["cube_cores"] for row in report["kernels"]) == 2
    assert max(row["vector_cores"] for row in report["kernels"] if not row["cube_cores"]) == 3


def test_a_precision_whose_dtype_npusim_lacks_is_refused(cli):
    ended = cli("run", "gemm", "--precision_mode_v2=mixed_hif8")
    assert ended.status == 2 and "mixed_hif8" in ended.err


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("force_fp16", ["fp16>fp16", "fp16>fp16", "fp16>fp16"]),
        ("allow_mix_precision", ["fp16>fp16", "fp16>fp16", "fp32>fp32"]),
        ("allow_fp32_to_fp16", ["fp16>fp16", "fp32>fp32", "fp32>fp32"]),
        ("force_fp32", ["fp16>fp32", "fp32>fp32", "fp32>fp32"]),
    ],
)
def test_precision_modes(mode, expected):
    assert dtypes(precision=mode) == expected


def test_the_files_that_set_dtypes(tmp_path):
    kept = saved(tmp_path, "# the layers\n\n  ACT  \nOpType::ReduceSumD # by type\n")
    assert dtypes(keep_dtype=kept) == ["fp16>fp16", "fp32>fp32", "fp32>fp32"]
    custom = (
        "OpType::Conv2D:InputDtype:float16,float16,OutputDtype:float32\nsum::InputDtype:float32,OutputDtype:float32"
    )
    assert dtypes(customize_dtypes=saved(tmp_path, custom)) == ["fp16>fp32", "fp16>fp16", "fp32>fp32"]
    edits = '{"black-list": {"to-add": ["Sigmoid"],}, // keep\n "white-list": {"to-add": ["ReduceSum"]}}'
    assert dtypes(precision="mixed", modify_mixlist=saved(tmp_path, edits)) == ["fp16>fp16", "fp32>fp32", "fp16>fp16"]
    edits = saved(tmp_path, '{"black-list": {"to-remove": ["ReduceSumD"]}}')
    assert dtypes(precision="mixed", modify_mixlist=edits)[2] == "fp16>fp16"


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("keep_dtype", "conv\n\nsun\n", "Line 3 .* 'sun'.* nearest: 'sum'"),
        ("keep_dtype", "OpType:Relu", "Line 1 .* OpType::Relu"),
        ("customize_dtypes", "\nconv::InputDtype:float16", "Line 2 .* not of the form"),
        ("customize_dtypes", "act::InputDtype:float61,OutputDtype:float16", "Line 1 .* Did you mean 'float16'"),
        ("modify_mixlist", '{\n"black-list": {\n"to-add" ["Exp"]}}', "Line 3 .* not valid JSON"),
        ("modify_mixlist", '{\n"black-list": {\n\n"to-ad": []}}', "Line 4 .* Did you mean 'to-add'"),
        ("insert_op_conf", "aipp_op {\n input_fromat: RGB888_U8 }", "Line 2 .* Did you mean 'input_format'"),
        ("insert_op_conf", "aipp_op {\n crop: true\n min_chn_0: one }", "Line 3 .* must be a number"),
        ("insert_op_conf", "\naipp_op {\n input_format: RGB888_U8", "Line 3 .* no closing brace"),
        ("insert_op_conf", "aipp_op { input_format: RGB888_U8\n src_image_size_h: 9 }", "Line 2 .* 9 x 8, but"),
    ],
)
def test_a_malformed_file_is_refused_with_its_line(tmp_path, option, text, message):
    with pytest.raises(npusim.OptionError, match=message):
        npusim.compile(MODEL, **{option: saved(tmp_path, text)})


def test_aipp_crops_converts_and_normalises_inside_the_convolution(tmp_path):
    matrix = np.array([[298, 0, 409], [298, -100, -208], [298, 516, 0]])
    text = """aipp_op{ aipp_mode : static  input_format : YUV420SP_U8  src_image_size_w: 12  src_image_size_h: 10
        crop: true  load_start_pos_h: 2  load_start_pos_w: 4  crop_size_h: 6  crop_size_w: 8
        padding: true  top_padding_size: 2  csc_switch: true  rbuv_swap_switch: true  # NV21
        mean_chn_0: 100  min_chn_0: 4.5  var_reci_chn_0: 0.02  var_reci_chn_1: 0.01  var_reci_chn_2: 0.01 """
    text += " ".join(f"matrix_r{row}c{column}: {value}" for (row, column), value in np.ndenumerate(matrix)) + "}"
    frame, image = np.random.default_rng(0).integers(0, 256, (2, 1, 15, 12)), np.zeros((2, 3, 8, 8), np.float32)
    for n, row, column in np.ndindex(2, 6, 8):
        v, u = frame[n, 0, 10 + (row + 2) // 2, (column + 4) // 2 * 2 :][:2]
        rgb = np.clip(matrix @ [frame[n, 0, row + 2, column + 4] - 16, u - 128, v - 128] >> 8, 0, 255)
        image[n, :, row + 2, column] = (rgb - [104.5, 0, 0]) * [0.02, 0.01, 0.01]
    result = npusim.simulate(npusim.compile(MODEL, "310P3", insert_op_conf=saved(tmp_path, text)), {"x": frame})
    assert_close(result.outputs, reference(MODEL, {"x": image}), 2e-3)
    assert (result.kernels["type"][0], result.kernels["input_dtypes"][0][0]) == ("Conv2D", "uint8")


def test_aipp_before_another_op_and_channels_last(tmp_path):
    model, _ = single("Relu", [random(1, 6, 6, 3)])
    path = saved(tmp_path, "aipp_op { input_format: RGB888_U8  rbuv_swap_switch: true  min_chn_0: 9 }")
    frame = np.arange(108).reshape(1, 3, 6, 6)
    (y,) = npusim.simulate(npusim.compile(model, insert_op_conf=path), {"x0": frame}).outputs.values()
    assert np.array_equal(y, frame[:, ::-1].transpose(0, 2, 3, 1) - [9, 0, 0])


def test_the_ends_of_the_model():
    model = parse("g (float[4,16] x) => (z) { [first] a = Relu(x)  [second] b = Neg(a)  z = local.Unknown(b) }")
    ends = {"out_nodes": "first:0;b", "output_type": "first:0:FP16", "input_fp16_nodes": "x"}
    result = npusim.simulate(npusim.compile(model, **ends), {"x": (x := random(4, 16).astype(np.float16))})
    assert_close(result.outputs, {"a": np.maximum(x, 0), "b": -np.maximum(x, 0).astype(np.float32)}, 0)
    assert [op for ops in result.kernels["ops"] for op in ops].count("Cast") == 1
    with pytest.raises(npusim.OptionError, match="Did you mean 'second:0'"):
        npusim.compile(model, out_nodes="secnod:0")


def test_a_plugin_brings_a_converter_and_a_pass_that_advice_keeps(command, tmp_path, monkeypatch):
    from compiler.frontends.onnx.call import CONVERTERS

    monkeypatch.setitem(CONVERTERS, "local.Floored", None)
    model = parse("g (float[64,64] x) => (y) { a = local.Floored<floor = 0.0>(x)  y = Softmax(a) }")
    (tmp_path / "own.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "own.py").write_text(
        "import npusim\nfrom npusim.passes import PatternPass, constant, op, tensor\n"
        "npusim.onnx.register_converter('local.Floored')(lambda x, floor: npusim.ge.Max(x, floor))\n"
        "relu = PatternPass('relu', op('Max', tensor('x'), constant(value=0)), lambda m: m.add('Relu', m['x']))\n"
    )
    status, report, _ = command("run", "own.onnx", "--plugin", "own.py", "--advise", "-o", "run")
    assert (status, report["advice"]["notes"]) == (0, [])
    assert "Relu" in report["kernels"][0]["ops"]
    assert "A saved run holds no pass" in npusim.advise(npusim.load_run("run"))["notes"][0]


def test_nms_is_timed_at_its_bound_a_typical_count_or_the_values(command, tmp_path):
    corners = np.abs(random(1, 300, 2)) * 9
    operands = [
        np.concatenate([corners, corners + 1], -1),
        random(1, 8, 300),
        [200],
        np.float32([0.5]),
        np.float32([2]),
    ]
    model, inputs = single("NonMaxSuppression", operands, fed=2)
    plan, found = npusim.compile(model, precision="origin"), len(reference(model, inputs)["y0"])
    bound, typical, real = (npusim.simulate(plan, **how) for how in ({}, {"typical_counts": found}, {"inputs": inputs}))
    assert bound.latency_us > 10 * real.latency_us == pytest.approx(10 * typical.latency_us)
    assert [run.summary["upper_bound_share"] for run in (bound, typical, real)] == pytest.approx([1, 0, 0])
    with pytest.raises(npusim.OptionError, match="never exceeds 1,600"):
        npusim.simulate(plan, typical_counts={"y0": 2000})


@pytest.mark.parametrize(
    ("soc", "dtype", "engine"), [("910B2", "int32", "AI_CPU"), ("910B2", "fp16", "AI_VECTOR_CORE")]
)
def test_integer_sorts_run_on_the_aicpu(soc, dtype, engine):
    with ge.Graph() as graph:
        graph.output(ge.Sort(graph.input("x", (4, 256), dtype))[0])
    assert list(npusim.simulate(npusim.compile(graph, soc)).kernels["engine"]) == [engine]


def test_the_shared_cases(command, shared):
    cases = shared / "cases"
    line = [f"--model={cases}/aipp-net.onnx", "--input_shape=frame:1,3,96,96", f"--insert_op_conf={cases}/aipp.cfg"]
    _, report, _ = command("compile", *line, "--soc_version=Ascend310P3", "--log=error")
    assert (report["kernels"][0]["type"], len(report["warnings"])) == ("Conv2D", 1)
    _, report, _ = command("run", f"{cases}/overflow.onnx", "--soc=310P3", f"--inputs={cases}/overflow-inputs.npz")
    assert report["first_overflow"] == "/Mul"
