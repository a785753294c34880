"""The benchmarks measure what they say they do. No time is asserted."""

import math
import sys

import onnx
import pytest

import npusim
from benchmarks import agreement, models, peer_inputs
from benchmarks.bench import Bench, table


def test_a_childs_own_memory_and_output_are_read(tmp_path):
    cost = Bench(tmp_path, rounds=1).run([sys.executable, "-c", "print(len(b'x' * 200_000_000))"])
    assert cost.output.strip() == "200000000"
    assert cost.peak_mb > 200


def test_an_unexpected_exit_status_stops_the_benchmarks(tmp_path):
    with pytest.raises(SystemExit, match="exited 0, not 2"):
        Bench(tmp_path, rounds=1).run([sys.executable, "-c", "pass"], status=2)


def test_tables_are_markdown():
    assert table("Work|>Time", [["a", "1"]]) == "| Work | Time |\n|---|--:|\n| a | 1 |"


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
