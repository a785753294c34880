"""Commands keep the user's files, and fail with a message where the machine is at fault."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnx.numpy_helper
import onnx.parser
import pytest

GEMM = ["gemm", "--param=m=16", "--param=n=16", "--param=k=16"]
CONFIG = """{"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32,
"num_hidden_layers": 1, "num_attention_heads": 2}"""
PROFILE = "Type,Input Shapes,Input Data Types,Output Shapes,Output Data Types,Duration(us)\nRelu,8,FLOAT,8,FLOAT,2\n"


@pytest.fixture
def files(cli, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        net (float[4, 32] x) => (float[4, 32] y) { y = MatMul(x, w) }""")
    model.graph.node[0].name = "clear\x1b[2J\x9b\nforged"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((32, 32), np.float32), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    (tmp_path / "hf").mkdir()
    texts = {"hf/config.json": CONFIG, "chip.toml": 'base = "910B2"', "thesis.png": "mine", "p.csv": PROFILE}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    assert cli("compile", *GEMM, "-o", "old.plan").status == 0
    assert cli("run", "m.onnx", "--values", "--out", "run").status == 0
    os.link(tmp_path / "old.plan", tmp_path / "link.plan")
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_no_command_replaces_an_input_or_a_file_of_another_kind(cli, files):
    before = files()
    for command in (
        "compile m.onnx -o m.onnx.data",
        "compile hf -o hf/config.json",
        "compile gemm --soc chip.toml -o chip.toml",
        "compile gemm -o thesis.png",
        "compile old.plan -o link.plan",
        "export run --format chrome -o hf/config.json",
        "export run --format html -o run/trace.json",
        "export run --format chrome -o run/kernels.parquet",
        "replay p.csv -o chip.toml",
        "replay p.csv --plot thesis.png",
        "calibrate partition -o chip.toml",
        "calibrate device p.csv --folds 0 -o hf/config.json",
    ):
        ended = cli(*command.split())
        assert ended.status == 2 and "another output path" in ended.err, command
        assert files() == before, command


def test_a_command_replaces_what_it_wrote_before(cli, files):
    for command in (
        "compile m.onnx -o old.plan",
        "export run --format chrome -o a.json",
        "export run --format html --no-advice -o a.html",
        "replay p.csv -o a.csv",
        "replay p.csv --plot a.pdf",
    ):
        assert [cli(*command.split()).status for _ in range(2)] == [0, 0], command


def test_a_run_does_not_replace_the_arrays_that_it_reads(cli, files, tmp_path):
    np.savez(tmp_path / "run" / "outputs.npz", x=np.ones((4, 32), np.float32))
    before = files()
    assert cli("run", "m.onnx", "--inputs", "run/outputs.npz", "--out", "run").status == 2
    assert files() == before


def test_a_plan_that_lacks_weights_says_so(cli, files, tmp_path):
    assert not cli("compile", "m.onnx", "-o", "new.plan").err
    os.truncate(tmp_path / "m.onnx.data", 100)
    ended = cli("compile", "m.onnx", "-o", "new.plan", "--json")
    assert ended.status == 0 and "m.onnx.data' is missing or cut short" in ended.err and ended.json["warnings"]


@pytest.mark.parametrize("command", ["compile", "run"])
def test_names_cannot_command_the_terminal(cli, files, command):
    ended = cli(command, "m.onnx", "--explain")
    assert "clear?[2J??forged" in ended.out and not {"\x1b", "\x9b"} & set(ended.out)
    assert "\x9b" not in cli(command, "m.onnx", "--input-shape", "\x9b:1").err


def test_running_out_of_memory_is_no_fault(cli, monkeypatch):
    monkeypatch.setattr("simpy.Environment.__init__", lambda *_: np.empty(2**60, np.uint8))
    ended = cli("run", *GEMM, "--json")
    assert ended.status == 2 and "out of memory" in ended.json["error"] and "Traceback" not in ended.err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no device that is always full")
@pytest.mark.parametrize("arguments", ["--help", "list chips"])
def test_a_full_disk_behind_stdout_is_no_fault(environment, arguments):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "npusim", *arguments.split()]
        ended = subprocess.run(command, env=environment, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr) == (2, "Error: Cannot write the output: No space left on device.\n")
