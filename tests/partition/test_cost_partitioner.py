import subprocess
import sys

import numpy as np
import pytest

import npusim
from npusim import ge
from npusim.partition import Subgraph
from tests.partition.graphs import CHIPS, kernel_of, mlp, random_graph
from tests.plan.plans import random_graph as graph_with_writes


def same_values(first, second):
    expected, found = (npusim.simulate(plan, values=True).outputs for plan in (first, second))
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value)


@pytest.mark.parametrize("seed", range(24))
def test_any_graph_keeps_its_values(seed):
    soc = (*CHIPS, "Ascend310B1")[seed % 3]
    same_values(*(npusim.compile(random_graph(seed), soc, partition=name) for name in ("rules", "cost")))


@pytest.mark.parametrize("seed", range(12))
def test_labels_control_edges_and_writes_in_place_hold(seed):
    graph, x, expected = graph_with_writes(seed)
    plan = npusim.compile(graph, partition="cost", enable_passes=["task_free_concat"] * (seed % 2))
    for name, value in npusim.simulate(plan, inputs={"x": x}).outputs.items():
        np.testing.assert_allclose(value, expected[name], atol=1e-5)


@pytest.mark.parametrize("soc", CHIPS)
@pytest.mark.parametrize(
    ("model", "params"), [("squeezenet", {}), ("bert_base", {"layers": 1}), ("gpt2", {"layers": 1, "phase": "decode"})]
)
def test_cost_beats_the_rules_and_knows_its_time(model, params, soc):
    rules, cost = (npusim.compile(model, soc, params=params, partition=name) for name in ("rules", "cost"))
    rules_us, cost_us = (npusim.simulate(plan).latency_us for plan in (rules, cost))
    assert cost_us < rules_us
    assert (rules.estimated_us, cost.estimated_us) == pytest.approx((rules_us, cost_us), rel=0.15)


def test_partitioning_never_loads_the_simulator(environment):
    script = (
        "import sys, workloads; from compiler.driver import compile_graph; from compiler.options import Options; "
        "from compiler.target import load_chip; "
        "plan = compile_graph(workloads.build('resnet18', {}), load_chip(), Options(partition='cost')); "
        "assert plan.estimated_us and not {'simpy', 'npusim'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_an_aicpu_kernel_overlaps_on_another_stream():
    with ge.Graph() as graph:
        slow = ge.Exp(graph.input("wide", (64,), "fp64"))
        graph.output(slow, graph.input("x", (2048, 2048)) @ graph.weight((2048, 2048)))
    rules, cost = (npusim.compile(graph, partition=name) for name in ("rules", "cost"))
    assert len({task.stream for task in cost.kernel_tasks}) == 2
    result = npusim.simulate(cost)
    assert result.latency_us < 0.75 * npusim.simulate(rules).latency_us
    assert cost.estimated_us == pytest.approx(result.latency_us, rel=0.15)


def test_a_range_is_lowered_again_for_each_size(tmp_path):
    graph = mlp(rows=ge.symbol("rows", 1, 512))
    npusim.save_plan(npusim.compile(graph, "310P3", partition="cost"), tmp_path / "saved.plan")
    rules, cost = npusim.compile(graph, "310P3"), npusim.load_plan(tmp_path / "saved.plan")
    assert len(cost.kernel_tasks) < len(rules.kernel_tasks)
    for rows in (1, 77, 512):
        x = {"x": np.random.default_rng(rows).normal(size=(rows, 256))}
        result = npusim.simulate(cost, inputs=x)
        np.testing.assert_array_equal(result.outputs["y"], npusim.simulate(rules, inputs=x).outputs["y"])
        assert result.summary["estimated_us"] > 0


@pytest.mark.parametrize("partition", ["rules", "cost"])
def test_cuts_can_be_pinned_and_forbidden(partition):
    plan = npusim.compile(mlp(), partition=partition, pin_cuts=["dense0"], forbid_cuts=["relu1"])
    assert kernel_of(plan, "dense0") is not kernel_of(plan, "relu0")
    assert "pinned" in kernel_of(plan, "dense0").reason
    assert kernel_of(plan, "relu1") is kernel_of(plan, "dense2")
    assert partition == "cost" or len(plan.kernel_tasks) == 3
    same_values(npusim.compile(mlp()), plan)


def test_a_glob_forbids_more_cuts_than_a_kernel_usually_has_stages():
    assert len(npusim.compile(mlp(layers=16), forbid_cuts=["*"]).kernel_tasks) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pin_cuts": ["dense9"]}, "no layer or node 'dense9'.*Did you mean"),
        ({"pin_cuts": ["relu0"], "forbid_cuts": ["relu0"]}, "both pinned and forbidden"),
        ({"pin_cuts": ["relu0"], "partition": lambda problem: []}, "decides every cut"),
    ],
)
def test_impossible_cuts_are_explained(options, message):
    with pytest.raises(npusim.OptionError, match=message):
        npusim.compile(mlp(), **options)


def test_a_cut_before_the_aicpu_cannot_be_forbidden():
    with ge.Graph() as graph:
        with graph.scope("widen"):
            x = ge.Cast(graph.input("x", (64,), "fp32"), dst_type="fp64")
        graph.output(y=ge.Exp(x))
    with pytest.raises(npusim.OptionError, match=r"cannot share a kernel.*AICPU"):
        npusim.compile(graph, forbid_cuts=["widen"])


def test_a_users_partitioner_is_simulated():
    estimates = []

    def last_two_layers(problem):
        chosen = Subgraph(problem.nodes[2:], cores=4, stream=1)
        estimates.append(problem.estimate_us(chosen))
        return [chosen]

    plan = npusim.compile(mlp(), partition=last_two_layers)
    first, second = npusim.simulate(plan).kernels.itertuples()
    assert (first.ops, second.stream, plan.kernel_tasks[1].kernel.program.cores) == (["MatMulV2", "Relu"], 1, 4)
    assert estimates[0] == pytest.approx(second.duration_us, rel=0.25)
    same_values(npusim.compile(mlp()), plan)


@pytest.mark.parametrize(
    ("partitioner", "message"),
    [
        (lambda problem: None, "must return subgraphs"),
        (lambda problem: [["nothing"]], "no node 'nothing'"),
        (lambda problem: [[]], "at least one node"),
        (lambda problem: [3], "list of nodes"),
        (lambda problem: [problem.nodes[:2], problem.nodes[1:3]], "in two subgraphs"),
        (lambda problem: [problem.nodes[::2]], "must run between"),
        (lambda problem: [Subgraph(problem.nodes[:1], cores=0)], "cores must be a whole number"),
    ],
)
def test_a_partitioners_mistakes_are_named(partitioner, message):
    with pytest.raises(npusim.PlanError, match=message):
        npusim.compile(mlp(), partition=partitioner)


def test_subgraphs_that_wait_for_each_other_are_refused():
    with ge.Graph() as graph:
        x = graph.input("x", (64, 64))
        graph.output(ge.Exp(ge.Sin(x)), ge.Tanh(ge.Cos(x)))

    def crossed(problem):
        return [[node for node in problem.nodes if node.op in ops] for ops in (("Sin", "Tanh"), ("Cos", "Exp"))]

    with pytest.raises(npusim.PlanError, match="wait for each other"):
        npusim.compile(graph, partition=crossed)


def test_explain_and_the_trace_show_each_subgraph(cli, read_trace, tmp_path):
    done = cli("run", "resnet18", "--partition", "cost", "--explain", "--json", "--out", "run")
    kernels, text = done.json["kernels"], done.json["explanation"]
    for label in ("estimate (us): ", "simulated (us): ", "ends because: "):
        assert text.count(label) == len(kernels)
    assert f"simulated (us): {kernels[1]['duration_us']:.2f}" in text and "stage 2: " in text
    slices = [each for lane in read_trace((tmp_path / "run/trace.json").read_bytes()).values() for each in lane]
    assert any(kernels[1]["cut_reason"] in each.get("args", {}).values() for each in slices)
