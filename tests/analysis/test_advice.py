import shlex

import numpy as np
import pytest

import npusim
import workloads
from compiler.ir import DType
from compiler.target import load_chip
from npusim import ge
from npusim.studies.rewrites import aicpu, channels, int8
from tests.analysis.runs import run_model


def trials(advice):
    return {row["kind"]: row for row in (*advice["suggestions"], *advice["no_gain"])}


def suggested(advice):
    return {row["kind"]: row for row in advice["suggestions"]}


def test_each_gain_is_what_its_flags_give(cli):
    command = ["run", "squeezenet", "--param", "image_size=64", "--soc", "310B4", "--launch", "eager", "--json"]
    base = cli(*command, "--advise").json
    gains = [row["gain_percent"] for row in base["advice"]["suggestions"]]
    assert gains == sorted(gains, reverse=True) and min(gains) >= 1
    assert all(row["gain_percent"] < 1 for row in base["advice"]["no_gain"])
    tried = trials(base["advice"])
    assert not base["advice"]["notes"]
    assert {"graph_mode", "batch", "cost_partition", "int8", "dram_bandwidth", "l2_size"} <= set(tried)
    slow = [cli(*command, "--set", "timing.barrier_us=6", "--partition", way).json for way in ("cost", "rules")]
    assert f"saves {1 - slow[0]['latency_us'] / slow[1]['latency_us']:z.1%}" in tried["cost_partition"]["caveat"]
    for row in (row for row in tried.values() if row["how"].startswith("--")):
        changed = cli(*command, *shlex.split(row["how"])).json
        assert changed["latency_us"] == pytest.approx(row["latency_us"]), row["kind"]
        saved = 1 - base["samples_per_s"] / changed["samples_per_s"]
        assert row["gain_percent"] == pytest.approx(100 * saved, abs=1e-6)


def test_advice_runs_only_when_asked_and_is_kept(cli):
    assert "advice" not in cli("run", "gemm", "--out", "run", "--json").json
    assert npusim.load_run("run").advice is None
    assert "int8" in cli("run", "gemm", "--out", "run", "--advise").out
    assert "int8" in suggested(npusim.load_run("run").advice)


def test_the_remedy_fits_the_bound():
    slow_host = {"launch": "eager", "overrides": {"host.kernel_launch_us": 500}, "params": {"layers": 1}}
    assert npusim.advise(run_model("bert_base", slow_host)[1])["suggestions"][0]["kind"] == "graph_mode"
    slow_dram = {"overrides": {"dram.bandwidth_gb_s": 100, "l2.size_bytes": "80MiB"}, "params": {"m": 16, "n": 14336}}
    found = suggested(npusim.advise(run_model("gemm", slow_dram)[1]))
    assert all(found[kind]["gain_percent"] > 30 for kind in ("dram_bandwidth", "l2_size", "int8"))
    fits_in_l2 = {"params": {"m": 512, "n": 512}}
    assert "l2_size" not in suggested(npusim.advise(run_model("gemm", fits_in_l2)[1]))


@pytest.mark.parametrize(
    ("kind", "soc", "params"), [("aicpu_k", "310P3", {"k": 5}), ("aicpu_dtype", "910B2", {"dtype": "int32"})]
)
def test_a_k_or_a_dtype_keeps_topk_off_the_aicpu(kind, soc, params):
    best = npusim.advise(run_model("topk", {"soc": soc, "params": params})[1])["suggestions"][0]
    assert (best["kind"], best["aicpu_kernel_count"]) == (kind, 0)


def test_those_rewrites_keep_the_values():
    graph = workloads.build("topk", {"k": 3, "rows": 4, "columns": 100, "dtype": "int32"})
    layers = {layer for node in graph.nodes for layer in node.layers}
    x = np.random.default_rng(0).permutation(400).reshape(4, 100).astype(np.int32)
    for changed in (aicpu.with_sortable_k(graph, layers), aicpu.in_dtype(graph, layers, DType.FP32)):
        values, indices = npusim.simulate(npusim.compile(changed), {next(iter(graph.inputs)): x}).outputs.values()
        assert np.array_equal(values, -np.sort(-x)[:, :3]) and np.array_equal(indices, np.argsort(-x)[:, :3])


@pytest.mark.parametrize(("op", "attributes", "helped"), [("Exp", {}, True), ("Det", {"order": 256}, False)])
def test_an_op_on_the_aicpu_gets_a_remedy_or_a_note(op, attributes, helped):
    with ge.Graph() as graph:
        graph.output(graph.op(op, graph.input("x", (256, 256), "fp64"), **attributes))
    advice = npusim.advise(npusim.simulate(npusim.compile(graph)), graph)
    assert ("aicpu_dtype" in suggested(advice)) == helped
    assert any("No dtype or k" in note for note in advice["notes"]) != helped


def test_padded_channels_take_as_long_as_a_model_built_so():
    advice = npusim.advise(run_model("gemm", {"params": {"n": 1001, "k": 1001}})[1])
    aligned = run_model("gemm", {"params": {"n": 1008, "k": 1008}})[1]
    assert trials(advice)["aligned_channels"]["latency_us"] == pytest.approx(aligned.latency_us)


def convolutions(widths):
    """Two branches that join, a depthwise layer, and a layer that is reshaped into heads."""
    with ge.Graph() as graph:

        def conv(x, width, groups=1):
            return ge.Conv(x, graph.weight((width, x.shape[1] // groups, 1, 1)), graph.weight((width,)), groups=groups)

        x = graph.input("x", (1, 3, 8, 8))
        x = ge.Concat([ge.Relu(conv(x, width)) for width in widths], axis=1)
        x = conv(conv(x, x.shape[1], groups=x.shape[1]), 36)
        graph.output(x.reshape(1, 3, 12, 64))
    return graph.graph


@pytest.mark.parametrize(("rewrite", "widths"), [(channels.padded, (48, 32)), (channels.trimmed, (32, 24))])
def test_new_widths_flow_to_their_readers_and_stop_at_a_reshape(rewrite, widths):
    def filters(graph):
        return sorted(node.input(1).shape for node in graph.nodes if node.op == "Conv")

    changed = rewrite(convolutions((34, 24)), load_chip())
    assert filters(changed) == filters(convolutions(widths))
    assert npusim.compile(changed).kernel_tasks
    assert rewrite(convolutions((32, 16)), load_chip()) is None


def test_int8_halves_the_weights_and_keeps_the_work():
    graph = workloads.build("resnet18", {"image_size": 64})
    before, after = (npusim.simulate(npusim.compile(own)) for own in (graph, int8.quantised(graph, load_chip())))
    assert after.summary["macs"] == before.summary["macs"]
    assert after.summary["weights_bytes"] == pytest.approx(before.summary["weights_bytes"] / 2, rel=0.03)
    assert not [row for row in after.rows("kernels") if "BNInferenceD" in row["ops"]]


def test_a_file_gets_a_larger_batch_and_a_range_gets_fixed_shapes(dense_model, tmp_path):
    model = dense_model(tmp_path / "dense.onnx")
    fixed, ranged = ({"input_shapes": shapes} for shapes in ("x:2,256", "x:1~8,256"))
    assert suggested(npusim.advise(run_model(model, fixed)[1]))["batch"]["how"] == '--input-shape "x:8,256"'
    advice = npusim.advise(run_model(model, {**ranged, "run_shapes": "x:4,256"})[1])
    assert suggested(advice)["graph_mode"]["how"] == '--input-shape "x:4,256"'


def test_it_says_when_the_model_cannot_be_run_again(dense_model, tmp_path):
    def only_note(result):
        advice = npusim.advise(result)
        assert not trials(advice)
        (note,) = advice["notes"]
        return note

    model = dense_model(tmp_path / "dense.onnx")
    plan, result = run_model(model, {"input_shapes": "x:2,256"})
    dense_model(model, names=["one"])
    assert "has changed" in only_note(result)
    model.rename(moved := tmp_path / "moved.onnx")
    assert f"no longer at '{model}'" in only_note(result)
    assert trials(npusim.advise(result, dense_model(moved)))
    npusim.save_plan(plan, tmp_path / "dense.plan")
    assert "saved plan" in only_note(npusim.simulate(tmp_path / "dense.plan"))
    assert "Python object" in only_note(npusim.simulate(npusim.compile(workloads.build("gemm", {}))))


def test_a_change_that_does_not_fit_is_noted():
    advice = npusim.advise(run_model("gemm", {"overrides": {"dram.usable_bytes": "128MiB"}})[1])
    assert "batch" not in trials(advice) and any("4 samples" in note for note in advice["notes"])


def test_a_run_on_several_streams_is_also_tried_on_one(cli):
    command = ["run", "squeezenet", "--param", "image_size=32", "--json"]
    tried = trials(cli(*command, "--streams", 4, "--advise").json["advice"])["one_stream"]
    assert (tried["how"], tried["latency_us"]) == ("--streams 1", cli(*command).json["latency_us"])
