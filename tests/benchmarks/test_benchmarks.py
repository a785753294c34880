"""The benchmarks measure what they say they do. No time is asserted."""

import math
import subprocess
import sys

import onnx
import pytest

import npusim
from benchmarks import agreement, models, peer_inputs, tables
from benchmarks.bench import Bench, table
from benchmarks.costs import Budget, Costs


def test_a_childs_own_memory_and_output_are_read(tmp_path):
    cost = Bench(tmp_path, rounds=1).run([sys.executable, "-c", "print(len(b'x' * 200_000_000))"])
    assert cost.output.strip() == "200000000"
    assert cost.peak_mb > 200


def test_an_unexpected_exit_status_stops_the_benchmarks(tmp_path):
    with pytest.raises(SystemExit, match="exited 0, not 2"):
        Bench(tmp_path, rounds=1).run([sys.executable, "-c", "pass"], status=2)


def test_tables_are_markdown():
    assert table("Work|>Time", [["a", "1"]]) == "| Work | Time |\n|---|--:|\n| a | 1 |"


def test_a_table_replaces_only_what_lies_between_its_markers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("a\n<!-- benchmark: speed -->\nold\n<!-- end -->\n<!-- benchmark: laws -->\nkept\n<!-- end -->\n")
    expected = page.read_text().replace("old\n", "\n\\1 new\n\n")
    tables.write("speed", r"\1 new", tmp_path)
    assert page.read_text() == expected
    with pytest.raises(SystemExit, match="No page"):
        tables.write("peers", "", tmp_path)


def test_a_figure_over_its_budget_is_a_fault_that_the_table_does_not_show():
    costs = Costs(yardstick_s=2)
    costs.add("within", 3, 100, Budget(1.5, 100))
    costs.add("slow", 7, 101, Budget(4, 100, (2, "within")))
    markdown, faults, _ = costs.report()
    assert faults == ["slow: 7.00 s is over its budget of 6.00 s.", "slow: 101 MB is over its budget of 100 MB."]
    assert markdown.endswith("| slow | 7.00 | 3.50 | 101 |")


def test_the_command_line_measures_a_named_table(repository, environment):
    command = [sys.executable, "-m", "benchmarks", "laws", "--law", "gemm", "--draws", "1"]
    ended = subprocess.run(command, cwd=repository, env=environment, capture_output=True, text=True, check=True)
    assert "| A smaller GEMM of the same alignment costs at most 10% | 1 | 0 |" in ended.stdout


@pytest.mark.parametrize("kind", ["chain", "fan", "outputs"])
def test_large_graphs_have_their_size_and_are_not_optimised_away(kind):
    model = models.KINDS[kind](40)
    assert len(model.graph.node) in (40, 41)
    assert npusim.simulate(npusim.compile(model)).summary["kernel_count"] >= 20


def test_every_simulator_gets_the_published_resnet50(tmp_path):
    """torchvision lists 4.09 G multiply-adds for it."""
    onnx.save(models.resnet50(), tmp_path / "resnet50.onnx")
    layers = peer_inputs.scalesim_layers(peer_inputs.with_shapes(str(tmp_path / "resnet50.onnx")).graph)
    theirs = sum(
        ((height - rows) // stride + 1) * ((width - columns) // stride + 1) * math.prod((rows, columns, *channels))
        for height, width, rows, columns, *channels, stride in layers
    )
    plan = npusim.compile(tmp_path / "resnet50.onnx", input_shapes="x:1,3,224,224")
    assert theirs == pytest.approx(4.09e9, rel=0.002)
    assert sum(row["macs"] for row in npusim.simulate(plan).rows("kernels")) == theirs


@pytest.mark.parametrize(("streams", "limit"), [(1, 0.02), (4, 0.03)])
def test_fast_is_close_to_exact(streams, limit):
    whole, kernels = agreement.compare("squeezenet", {}, "310P3", streams)
    assert abs(whole.share) <= limit
    assert len(kernels) > 20
