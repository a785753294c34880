from dataclasses import replace

import numpy as np
import pytest

from compiler.driver import compile_graph
from compiler.errors import OptionError, PlanError
from compiler.options import Options
from compiler.plan.checker import check_plan
from compiler.plan.plan import RecordTask, WaitTask
from npusim.host import run_plan
from tests.plan.plans import CHIP, constant, data, op, plan_of, random_graph, residual, singly, start


def count(plan, kind):
    return sum(isinstance(task, kind) for task in plan.ranks[0].tasks)


def kernels(execution):
    return [task for task in execution.timeline.tasks if task.kind == "kernel"]


def latency(execution):
    return max(task.end_us for task in kernels(execution)) - min(task.start_us for task in kernels(execution))


def towers(length=6):
    graph, x = start()
    ends = []
    for kind in ("Sin", "Cos"):
        y = x
        for _ in range(length):
            y = op(graph, kind, y)
        ends.append(y)
    graph.outputs["y"] = op(graph, "Add", *ends)
    return graph


def test_a_chain_stays_on_one_stream_however_many_are_allowed():
    plan = plan_of(residual(), streams=4)
    assert {task.stream for task in plan.ranks[0].tasks} == {0}
    assert count(plan, RecordTask) == count(plan, WaitTask) == 0


def test_a_label_takes_a_stream_and_one_event_each_way():
    plan = plan_of(residual(stream="side"))
    assert [task.stream for task in plan.kernel_tasks] == [0, 1, 1, 0]
    assert count(plan, RecordTask) == count(plan, WaitTask) == 2


def test_independent_branches_run_side_by_side():
    single, double = (run_plan(plan_of(towers(), streams=streams)) for streams in (1, 2))
    assert latency(double) < 0.75 * latency(single)
    assert count(double.plan, RecordTask) == 2


def test_an_aicpu_task_runs_beside_the_cores():
    graph, x = start()
    graph.outputs["top"] = op(graph, "TopK", x, axis=1, k=4)[0]
    graph.outputs["y"] = op(graph, "Cos", op(graph, "Sin", x))
    top, *others = kernels(run_plan(plan_of(graph, streams=2)))
    assert top.aicpu_cores
    assert all(task.end_us < top.end_us for task in others)


def test_a_control_edge_holds_through_a_view():
    graph, x = start((512, 4096))
    graph.outputs["slow"] = slow = op(graph, "Erf", x, name="slow", stream="side")
    view = op(graph, "Identity", constant(graph, data()))
    graph.order(slow.producer, view.producer)
    graph.outputs["quick"] = op(graph, "Neg", view, name="quick")
    times = {task.name: task for task in kernels(run_plan(plan_of(graph)))}
    assert times["quick"].start_us >= times["slow"].end_us


def test_a_partitioner_chooses_streams_and_cores():
    graph = residual(shape=(512, 4096))
    plan = plan_of(graph, subgraphs=[replace(each, stream=i % 2, cores=3) for i, each in enumerate(singly(graph))])
    assert [task.stream for task in plan.kernel_tasks] == [0, 1, 0, 1]
    assert {len(task.vector_cores) for task in kernels(run_plan(plan))} == {3}


@pytest.mark.parametrize("seed", [8, 32, 104, 120])
def test_a_write_in_place_is_seen_by_later_nodes_of_a_joined_kernel(seed):
    graph, x, expected = random_graph(seed, size=4 if seed < 100 else 40)
    outputs = run_plan(compile_graph(graph, CHIP, Options(partition="cost")), inputs={"x": x}).outputs
    for name, value in expected.items():
        np.testing.assert_allclose(outputs[name], value, atol=1e-5)


@pytest.mark.parametrize(
    ("edit", "message"),
    [(lambda s: s[:-1], "leaves out"), (lambda s: s[::-1], "before"), (lambda s: s + s[:1], "twice")],
)
def test_a_faulty_partitioner_is_named(edit, message):
    graph = residual()
    with pytest.raises(PlanError, match=message):
        plan_of(graph, subgraphs=edit(singly(graph)))


@pytest.mark.parametrize("wrong", [{"streams": 0}, {"streams": 65}, {"opt_level": 2}, {"partition": "costs"}])
def test_wrong_options_are_refused(wrong):
    with pytest.raises(OptionError):
        Options(**wrong)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_give_numpys_values_and_need_every_wait(seed):
    graph, x, expected = random_graph(seed)
    plan = plan_of(graph, streams=1 + seed % 4)
    outputs = run_plan(plan, inputs={"x": x}, launch="eager" if seed % 3 == 0 else "graph").outputs
    for name, value in expected.items():
        np.testing.assert_allclose(outputs[name], value, atol=1e-5)
    assert not implied_waits(plan)


def implied_waits(plan):
    """By plain reachability: the waits whose event comes before their stream's next task even without them."""
    tasks, found = plan.ranks[0].tasks, []
    records = {task.event: i for i, task in enumerate(tasks) if isinstance(task, RecordTask)}
    for skipped, wait in enumerate(tasks):
        if isinstance(wait, WaitTask):
            reached_streams, reached_events = set(), set()
            for i, task in enumerate(tasks):
                if i == records[wait.event] or (
                    isinstance(task, WaitTask) and i != skipped and task.event in reached_events
                ):
                    reached_streams.add(task.stream)
                if isinstance(task, RecordTask) and task.stream in reached_streams:
                    reached_events.add(task.event)
                if i > skipped and task.stream == wait.stream and not isinstance(task, WaitTask):
                    break
            found += [wait] * (wait.stream in reached_streams)
    return found


def test_a_missing_wait_is_caught_and_gives_wrong_values():
    plan, x = plan_of(residual(stream="side")), data()
    right = run_plan(plan, inputs={"x": x}).outputs["y"]
    plan.ranks[0].tasks.remove([task for task in plan.ranks[0].tasks if isinstance(task, WaitTask)][-1])
    with pytest.raises(PlanError, match=r"'d' on stream 0 reads 'c:0', and 'c' on stream 1 writes"):
        check_plan(plan)
    assert not np.allclose(run_plan(plan, inputs={"x": x}).outputs["y"], right, atol=0.1)


def test_eager_launch_is_bound_by_the_host_and_a_cold_one_also_tiles():
    plan = plan_of(towers())
    graph, eager, first = (
        run_plan(plan, launch=launch, cache=cache)
        for launch, cache in (("graph", "warm"), ("eager", "warm"), ("eager", "cold"))
    )
    starts = [task.start_us for task in kernels(eager)]
    np.testing.assert_allclose(np.diff(starts), CHIP.host.kernel_launch_us)
    assert latency(graph) < latency(eager)
    tilings = [sum(call.name.startswith("tile") for call in run.timeline.host) for run in (graph, eager, first)]
    assert tilings == [0, 0, len({task.kernel.program for task in plan.kernel_tasks})]


def test_a_warm_run_finds_its_weights_in_l2():
    graph, x = start((8, 1024))
    graph.outputs["y"] = op(graph, "MatMul", x, constant(graph, data((1024, 1024))))
    warm, cold = (kernels(run_plan(plan_of(graph), cache=cache))[0].stats for cache in ("warm", "cold"))
    assert cold.dram_bytes >= 4 * 2**20 > 20 * warm.dram_bytes


def test_detail_that_matches_nothing_is_refused():
    with pytest.raises(OptionError, match="nothing"):
        run_plan(plan_of(residual()), detail=["nothing*"])
