import csv
import json
import shutil
import subprocess
from pathlib import Path

import pytest

import npusim

DETAILS = "profile/ASCEND_PROFILER_OUTPUT/kernel_details.csv"


def records(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def exported(cli, command, output="profile"):
    assert cli("run", *command, "--out", "run").status == 0
    assert cli("export", "run", "--format", "msprof", "-o", output).status == 0
    return npusim.load_run("run")


@pytest.mark.parametrize(
    ("soc", "command"),
    [
        ("910B2", "resnet18 --disable-pass ub_fusion"),
        ("310P3", "mobilenet_v2 --param image_size=96"),
        ("310P3", "bert_base --param layers=1"),
        ("910B2", "bert_base --param layers=1 --partition cost"),
        ("910B2", "mistral_7b --param layers=1 --param seq_len=8192 --param quant=w8a8"),
        ("310P3", "mixtral_8x7b --param layers=1 --param phase=decode"),
        ("910B2", "topk --param dtype=int32"),
    ],
)
def test_replay_recognises_every_row_and_agrees(cli, soc, command):
    kernels = exported(cli, [*command.split(), "--soc", soc]).rows("kernels")
    assert cli("replay", DETAILS, "--soc", soc, "-o", "out.csv").status == 0
    for kernel, row in zip(kernels, records("out.csv"), strict=True):
        assert row["Predicted(us)"], row["Note"]
        assert float(row["Duration(us)"]) == pytest.approx(kernel["duration_us"], abs=2e-3)
        if len(kernel["ops"]) == 1 or kernel["structure"]:
            assert float(row["Predicted(us)"]) == pytest.approx(kernel["duration_us"], rel=0.1), kernel["name"]


@pytest.mark.parametrize(
    ("old", "new"), [('""nodes""', '""edges""'), ("768", "512"), ('shares"":[', 'shares"":[7,')], ids=str
)
def test_an_edited_export_is_refused_row_by_row(cli, old, new):
    exported(cli, ["bert_base", "--param", "layers=1", "--partition", "cost"])
    lines = Path(DETAILS).read_text().splitlines()
    edited = next(line for line in lines if "structure" in line)
    Path("edited.csv").write_text("\n".join([lines[0], edited.replace(old, new, 1), edited]))
    cli("replay", "edited.csv", "-o", "out.csv")
    assert [bool(row["Predicted(us)"]) for row in records("out.csv")] == [False, True]


def test_the_trace_and_the_tables_agree(cli):
    result = exported(cli, ["googlenet", "--param", "image_size=64", "--streams", 3, "--launch", "eager"])
    folder = Path(DETAILS).parent
    events = json.loads((folder / "trace_view.json").read_text())
    processes = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    slices = {name: [e for e in events if e["ph"] == "X" and e["pid"] == pid] for name, pid in processes.items()}
    on_cores = {(e["name"], e["ts"]) for e in slices["Ascend Hardware"] if "AI_" in e["args"]["Task Type"]}
    assert on_cores == {(row["Name"], row["Start Time(us)"]) for row in records(DETAILS)}
    assert sum(event["dur"] for event in slices["Overlap Analysis"]) == pytest.approx(result.latency_us, abs=0.01)
    assert float(records(folder / "step_trace_time.csv")[0]["Stage"]) == pytest.approx(result.latency_us, abs=0.01)
    assert sum(int(row["Count"]) for row in records(folder / "op_statistic.csv")) == len(on_cores)


def test_a_formula_stays_text(cli, dense_model, awkward_names):
    exported(cli, [dense_model("dense.onnx"), "--input-shape", "x:8,256"])
    names = [row["Name"] for row in records(DETAILS)]
    assert "'=1+1" in names and awkward_names[0] in names
    assert not [cell for row in records(DETAILS) for cell in row.values() if cell.startswith(tuple("=+-@"))]


def test_only_an_earlier_export_is_replaced(cli, tmp_path):
    exported(cli, ["softmax"])
    exported(cli, ["gemm"], Path(DETAILS).parent)
    assert [row["Type"] for row in records(DETAILS)] == ["MatMulV2"]
    (measured := tmp_path / "real" / "ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
    (measured / "kernel_details.csv").write_text("measured")
    assert cli("export", "run", "--format", "msprof", "-o", "real").status == 2
    assert [path.read_text() for path in measured.parent.rglob("*.*")] == ["measured"]


@pytest.mark.skipif(not shutil.which("msprof-analyze"), reason="msprof-analyze is not on the PATH")
def test_ascends_own_tool_compares_two_exports(cli, tmp_path):
    exported(cli, ["resnet18"], "before")
    exported(cli, ["resnet18", "--launch", "eager"], "after")
    command = ["msprof-analyze", "compare", "-d", "after", "-bp", "before", "-o", "compared"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0 and "ERROR" not in ended.stdout + ended.stderr
    assert "s(20)" in ended.stdout  # its convolutions
    assert list(tmp_path.glob("compared/*.xlsx"))


def test_no_cell_is_empty(cli):
    exported(cli, ["resnet18", "--soc", "310P3"])
    assert all(all(row.values()) for row in records(DETAILS))
