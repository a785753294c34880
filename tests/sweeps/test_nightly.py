"""Suites, baselines, gates and traces together, as a compiler team uses them."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pandas
import pytest

import npusim
from compiler.frontends.onnx.call import CONVERTERS

SUITE = """
[[workload]]
name = "block"
model = "block.onnx"

[[workload]]
model = "softmax"
"""
PASS = """
from npusim.passes import PatternPass, op, tensor
one_softmax = PatternPass("one_softmax", op("{0}", op("{0}", tensor("x"), name="inner")), lambda m: m["inner"])
"""
CONVERTER = """
import npusim

@npusim.onnx.register_converter("mine.Twice")
def twice(x):
    return x * 2.0
"""
SAVED = Path(__file__).parents[1] / "formats" / "baseline_version_1" / "baseline.csv"


def save_model(path, body):
    text = (
        f'<ir_version: 10, opset_import: ["": 18, "mine": 1]> block (float[256, 512] x) => (float[256, 512] y) {body}'
    )
    model = onnx.parser.parse_model(text)
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    onnx.save(model, path)


@pytest.fixture
def job(cli, tmp_path):
    """Runs the suite into a folder, with a pass that works or one that no longer matches."""
    save_model(tmp_path / "block.onnx", "{ a = Softmax(x) b = Softmax(a) y = Tanh(b) }")
    (tmp_path / "suite.toml").write_text(SUITE)

    def run(out, matches="Softmax", *flags):
        (tmp_path / "passes.py").write_text(PASS.format(matches))
        return cli("suite", "suite.toml", "--plugin", "passes.py", "--out", out, *(flags or ("-j", 0)), "--json")

    return run


@pytest.fixture
def baseline(job, cli, tmp_path):
    job("nightly")
    assert cli("export", "nightly", "--format", "csv", "-o", "baseline.csv").status == 0
    return tmp_path / "baseline.csv"


def test_a_regression_fails_the_gate_and_is_explained_from_the_baseline_alone(job, cli, baseline):
    assert cli("diff", baseline, "nightly", "--fail-above", 0, "--fail-above", "dram_bytes=0").status == 0
    job("before")
    job("nightly", "Relu")
    found = cli("diff", baseline, "nightly", "--fail-above", 1, "--json")
    block, same = found.json["workloads"]
    assert found.status == 1 and block["failures"] and not (same["failures"] or same["decisions"])
    assert (block["decisions"][0]["rule"], block["decisions"][0]["only_in"]) == ("one_softmax", "a")
    whole = cli("diff", "before", "nightly", "--json").json["workloads"][0]
    assert block["change_us"] == whole["change_us"] and "to_b" in block["layers"][0]["layers"]
    for ours, theirs in zip(block["layers"] + block["causes"], whole["layers"] + whole["causes"]):
        assert ours["change_us"] == pytest.approx(theirs["change_us"], abs=0.01)
    text = cli("diff", baseline, "nightly", "--fail-above", 1, "--format", "markdown").out
    assert "1 of 2 workloads failed" in text and "one_softmax no longer applies" in text and "to_b" in text
    suite = ElementTree.fromstring(cli("diff", baseline, "nightly", "--fail-above", 1, "--format", "junit").out)[0]
    assert [case.find("failure") is not None for case in suite] == [True, False] and suite.get("failures") == "1"
    assert block["causes"][0]["cause"] in suite[0][0].text


def test_gates_take_any_figure_and_a_workloads_own_wins(job, cli, baseline, tmp_path):
    def status(*gates):
        return cli("diff", baseline, "nightly", *(word for gate in gates for word in ("--fail-above", gate))).status

    job("nightly", "Relu")
    assert [status(), status(1000), status(1000, "kernel-count=0"), status("weights_bytes=0")] == [0, 0, 1, 0]
    assert status("samples_per_s=5") == 1, "a throughput fails by falling"
    assert status("kernel_cnt=0") == status("mean_ttft_ms=0") == status("x") == 2
    for own, expected in (("1000", [0, 0]), ("{ kernel_count = 0 }", [1, 1])):
        (tmp_path / "suite.toml").write_text(SUITE.replace('name = "block"', f'name = "block"\nfail_above = {own}'))
        job("nightly", "Relu")
        assert [status(), status(0)] == expected


def test_a_workload_that_is_missing_or_failed_fails_the_gate(job, cli, baseline, tmp_path):
    for suite, message in (
        (SUITE.rpartition("[[")[0], "softmax is missing"),
        (SUITE + '[[workload]]\nmodel = "new.onnx"', "new.onnx failed"),
    ):
        (tmp_path / "suite.toml").write_text(suite)
        job("nightly")
        found = cli("diff", baseline, "nightly", "--fail-above", 50)
        assert found.status == 1 and message in found.err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-60], "line 3: its cell 'detail'"),
        (lambda text: re.sub(r"\n1,block,[^,]*", "\n1,block,fast", text), "line 2: 'fast' is no value for latency_us"),
        (lambda text: text.replace("\n1,softmax", "\n=======\n1,softmax"), "line 3: '======='"),
        (lambda text: text.replace("1,softmax", "1,block"), "line 3: 'block' is listed twice"),
        (lambda text: text.replace("1,softmax", "2,softmax"), "line 3: its format version is not 1. Upgrade"),
        (lambda text: text.partition("\n")[0], "line 2: it ends before"),
        (lambda text: "name,latency_us\nblock,3", "line 1: it is no baseline"),
    ],
)
def test_a_damaged_or_foreign_baseline_is_refused_with_its_line(cli, baseline, damage, message):
    baseline.write_text(damage(baseline.read_text()))
    refused = cli("diff", baseline, "nightly", "--fail-above", 0)
    assert refused.status == 2 and message in refused.err


def test_a_baseline_survives_a_spreadsheet_and_a_release(cli, baseline):
    table = pandas.read_csv(baseline)
    table.to_csv(baseline, sep=";", decimal=",", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    assert [row["change_us"] for row in cli("diff", baseline, "nightly", "--json").json["workloads"]] == [0, 0]
    (saved,) = cli("diff", SAVED, SAVED, "--json").json["workloads"]
    assert saved["name"] == "softmax" and sum(row["a_us"] for row in saved["layers"]) == pytest.approx(
        saved["a_us"], abs=0.01
    )


def test_a_baseline_is_replaced_in_another_checkout_unless_it_was_edited(cli, baseline, tmp_path):
    (tmp_path / "clone").mkdir()
    for text, status in ((baseline.read_text(), 0), (baseline.read_text().replace("1,block,", "1,block,1"), 2)):
        (tmp_path / "clone/baseline.csv").write_text(text, newline="\r\n")
        assert cli("export", "nightly", "--format", "csv", "-o", "clone/baseline.csv").status == status


def test_names_stay_text(cli, tmp_path):
    name = "=1+1 | <img src=x> @team [a](http://b) `c`"
    for out, rows in (("a", 64), ("b", 4096)):
        (tmp_path / "s.toml").write_text(f'[[workload]]\nname = "{name}"\nmodel = "softmax"\nparams.rows = {rows}')
        cli("suite", "s.toml", "-j", 0, "-o", out)
    cli("export", "a", "--format", "csv", "-o", "a.csv")
    assert f"'{name}" in (tmp_path / "a.csv").read_text()
    text = cli("diff", "a.csv", "b", "--fail-above", 0, "--format", "markdown").out
    assert not re.search(r"<img|@team|(?<!\\)[`\[]|http://| \| <", text) and "1 of 1 workload failed" in text
    assert ElementTree.fromstring(cli("diff", "a.csv", "b", "--format", "junit").out)[0][0].get("name") == name


def test_folders_keep_their_names_and_stale_ones_go(job, tmp_path):
    def kernels(done):
        row = done.json["results"][0]
        return (
            row["run"],
            row["kernel_count"],
            npusim.load_run(tmp_path / "nightly" / row["run"]).summary["kernel_count"],
        )

    first, changed, back = (kernels(job("nightly", matches)) for matches in ("Softmax", "Relu", "Softmax"))
    assert first == back and first[0] == changed[0] == "runs/block" and first[1] == first[2] < changed[1] == changed[2]
    assert "2 of 2 kept" in job("nightly").err
    (tmp_path / "nightly/runs/block/notes.txt").write_text("mine")
    (tmp_path / "suite.toml").write_text('workloads = ["gemm"]')
    job("nightly")
    assert sorted(path.name for path in (tmp_path / "nightly/runs").iterdir()) == ["block", "gemm"]


def test_a_suites_traces_and_two_runs_side_by_side(job, cli, tmp_path, read_trace):
    job("before")
    job("nightly", "Relu")
    assert cli("export", "nightly", "--format", "chrome", "-o", "traces").status == 0
    assert (tmp_path / "traces/block.json").read_bytes() == (tmp_path / "nightly/runs/block/trace.json").read_bytes()
    assert cli("diff", "before/runs/block", "nightly/runs/block", "--format", "chrome", "-o", "both.json").status == 0
    assert read_trace((tmp_path / "both.json").read_bytes())
    events = json.loads((tmp_path / "both.json").read_text())["traceEvents"]
    sides = {own["pid"]: own["args"]["name"][0] for own in events if own["name"] == "process_name"}
    for side, run in (("A", "before"), ("B", "nightly")):
        alone = json.loads((tmp_path / run / "runs/block/trace.json").read_text())["traceEvents"]
        slices = [(own["name"], own["ts"]) for own in events if own["ph"] == "X" and sides[own["pid"]] == side]
        assert slices == [(own["name"], own["ts"]) for own in alone if own["ph"] == "X"]


def test_plugins_reach_workers_and_clusters_and_do_not_stay(job, cli, tmp_path):
    distributed = pytest.importorskip("distributed")
    save_model(tmp_path / "block.onnx", "{ t = mine.Twice(x) a = Softmax(t) y = Softmax(a) }")
    (tmp_path / "ops.py").write_text(CONVERTER)
    here = job("here", "Softmax", "--plugin", "ops.py", "-j", 0).json["results"]
    assert here[0]["error"] is None and "mine.Twice" not in CONVERTERS
    assert job("workers", "Softmax", "--plugin", "ops.py", "-j", 1).json["results"] == here
    settings = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://", "local_directory": tmp_path}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **settings) as cluster:
        there = job("there", "Softmax", "--plugin", "ops.py", "--scheduler", cluster.scheduler_address)
    assert there.json["results"] == here
    swept = npusim.sweep("block.onnx", vary={"disable_pass": ["none", "one_softmax"]}, plugins=["passes.py", "ops.py"])
    assert swept.kernel_count.tolist() == [here[0]["kernel_count"], here[0]["kernel_count"] + 1]


def test_a_suite_file_runs_no_code(cli, tmp_path):
    (tmp_path / "mark.py").write_text("open('ran', 'w')")
    (tmp_path / "s.toml").write_text('workloads = ["gemm"]\noptions.plugin = "mark.py"')
    assert cli("suite", "s.toml").status == 2 and not (tmp_path / "ran").exists()


def test_lists_of_options_make_a_run_each(job, tmp_path):
    text = '<ir_version: 10, opset_import: ["": 18]> block (float[n, 64] x) => (float[n, 64] y) { y = Tanh(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "block.onnx")
    (tmp_path / "suite.toml").write_text(
        """options.set = { cores.cube = 4 }
        [[workload]]
        model = "block.onnx"
        options = { input_shape = ["x:1,64", "x:8,64"], soc = ["310P3", "910B2"], disable_pass = ["cse", "ub_fusion"] }
        [[workload]]
        model = "gemm"
        options.set = { l2.size_bytes = ["8MiB", "16MiB"] }"""
    )
    rows = job("lists").json["results"]
    assert [(row["batch"], row["soc"][6:]) for row in rows[:4]] == [
        (1, "310P3"),
        (1, "910B2"),
        (8, "310P3"),
        (8, "910B2"),
    ]
    chips = [npusim.load_run(tmp_path / "lists" / row["run"]).chip for row in rows[4:]]
    assert [(chip["cores"]["cube"], chip["l2"]["size_bytes"] >> 20) for chip in chips] == [(4, 8), (4, 16)]


def test_a_suite_may_hold_serving_runs_and_gate_them(cli, tmp_path):
    for out, users in (("a", 4), ("b", 1)):
        (tmp_path / "s.toml").write_text(
            f"""[[workload]]
            model = "softmax"
            [[workload]]
            name = "chat"
            model = "qwen3_0_6b"
            options = {{ max_concurrency = {users}, num_prompts = 4, random_input_len = 32, random_output_len = 4 }}"""
        )
        rows = cli("suite", "s.toml", "-j", 0, "-o", out, "--json").json["results"]
    alone = npusim.serve("qwen3_0_6b", max_concurrency=1, num_prompts=4, random_input_len=32, random_output_len=4)
    assert (rows[0]["mean_ttft_ms"], rows[1]["mean_ttft_ms"]) == (None, alone["mean_ttft_ms"])
    assert cli("export", "a", "--format", "csv", "-o", "a.csv").status == 0
    found = cli("diff", "a.csv", "b", "--fail-above", "output_throughput=10")
    assert (
        found.status == 1 and "chat: its output_throughput" in found.err and "max_concurrency from 4 to 1" in found.out
    )
    assert "chat is no single run" in cli("export", "b", "--format", "html", "--no-advice", "-o", "b.html").err
