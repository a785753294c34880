"""Commands keep the user's files, and fail with a message where the machine is at fault."""

import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnx.numpy_helper
import onnx.parser
import pytest
from matplotlib.figure import Figure

import npusim
from npusim.batch.executors import local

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


def test_python_replaces_no_model_and_no_changed_plan(files, tmp_path):
    plan = npusim.compile("gemm")
    with open(tmp_path / "old.plan", "ab") as file:
        file.write(b"signed by me")
    before = files()
    for name in ("m.onnx", "old.plan"):
        with pytest.raises(npusim.FileError, match="left alone"):
            npusim.save_plan(plan, tmp_path / name)
    assert files() == before


def test_a_replay_leaves_a_picture_that_it_did_not_draw(cli, files, tmp_path):
    Figure().savefig(tmp_path / "results.png")
    mine = (tmp_path / "results.png").read_bytes()
    ended = cli("replay", "p.csv", "-o", "results.csv", "--json")
    assert (ended.status, ended.json["plot"]) == (0, None) and "results.png" in ended.err
    assert (tmp_path / "results.png").read_bytes() == mine


@pytest.mark.parametrize(
    "command",
    [
        "replay p.csv --no-plot -o mine",
        "export run --format chrome -o mine",
        "export run --format html --no-advice -o mine",
        "calibrate device links.csv --folds 0 -o mine",
    ],
)
def test_a_file_of_ours_is_the_users_once_they_change_it(cli, files, tmp_path, command):
    (tmp_path / "links.csv").write_text("op,ranks,bytes,time_us\nall_reduce,8,1048576,85.5\n")
    assert [cli(*command.split()).status for _ in range(2)] == [0, 0]
    with open(tmp_path / "mine", "a") as file:
        file.write("# checked\n")
    before = files()
    assert cli(*command.split()).status == 2
    assert files() == before


def test_dumps_replace_no_model(cli, files, tmp_path):
    (tmp_path / "00_input.onnx").write_text("mine")
    assert cli("compile", *GEMM, "--dump-passes", ".").status == 2
    assert (tmp_path / "00_input.onnx").read_text() == "mine"


@pytest.fixture
def overflowing(cli, tmp_path):
    """A run folder with a keep_dtype.cfg that names `#total`. Returns the command that wrote it, without the check."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        net (float[1, 64] x) => (float[1, 1] y) { sum = ReduceSum(x)  y = Log(sum) }""")
    model.graph.node[0].name, model.graph.node[1].name = "#total", "log"
    onnx.save(model, tmp_path / "sum.onnx")
    np.savez(tmp_path / "x.npz", x=np.full((1, 64), 4000, np.float32))
    command = ["run", "sum.onnx", "--soc=310P3", "--inputs=x.npz", "--out=sum", "--json"]
    assert "#total" in cli(*command, "--check-precision").json["keep_dtype"]
    return command


@pytest.mark.parametrize("flags", [[], ["--check-precision"]])
def test_the_cure_can_be_applied_in_its_own_folder(cli, overflowing, tmp_path, flags):
    cure = (tmp_path / "sum" / "keep_dtype.cfg").read_text()
    for _ in range(2):
        ended = cli(*overflowing, "--keep-dtype=sum/keep_dtype.cfg", *flags)
        assert (ended.status, ended.json["first_overflow"]) == (0, None)
    assert npusim.load_run(tmp_path / "sum").outputs["y"] == pytest.approx(np.log(256_000), rel=1e-3)
    assert (tmp_path / "sum" / "keep_dtype.cfg").read_text() == cure


def test_an_edited_list_of_layers_outlives_a_rerun(cli, overflowing, tmp_path):
    (tmp_path / "sum" / "keep_dtype.cfg").write_text("log\n")
    assert cli(*overflowing).status == 0
    assert cli(*overflowing, "--check-precision").status == 2
    assert (tmp_path / "sum" / "keep_dtype.cfg").read_text() == "log\n"


def test_inputs_of_the_wrong_shape_are_refused_before_they_are_unpacked(cli, files, tmp_path):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (2**28,)})
    ended = cli(
        "run", "m.onnx", "--inputs", "huge.npz"
    )  # the array's data is absent, so reading it would fail otherwise
    assert ended.status == 2 and "[268435456], and the model takes x: [4, 32]" in ended.err


def test_a_printed_command_can_be_pasted(cli):
    printed = cli("run", *GEMM, "--out", "my runs").out.splitlines()[-1]
    assert cli(*shlex.split(printed)[1:], "--no-advice").status == 0


@pytest.mark.skipif(not hasattr(signal, "pthread_sigmask"), reason="processes inherit no mask of signals here")
def test_a_worker_that_is_still_starting_does_not_see_ctrl_c(capfd):
    with local(1, None) as place:
        future = place.executor.submit(abs, -1)
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGINT)
        assert future.result() == 1
    assert not capfd.readouterr().err
