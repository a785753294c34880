"""Graphs with collectives of their own: values against numpy, their order, and the checker."""

from dataclasses import replace

import numpy as np
import pytest

import npusim
from compiler.plan.checker import check_plan
from npusim import ge

X = np.random.default_rng(0).standard_normal((4, 8, 6)).astype(np.float32)
EACH = {f"x@{rank}": x for rank, x in enumerate(X)}


def graph_of(function, shape=(8, 6)):
    with ge.Graph() as graph:
        if (y := function(graph.input("x", shape, "fp32"))) is not None:
            graph.output(y=y)
    return graph


def results(model, inputs=EACH, **options):
    outputs = npusim.simulate(npusim.compile(model, **options), inputs).outputs
    return list(outputs.values())


def receive(peer, shape=(8, 6)):
    return ge.Receive(peer=peer, shape=shape, dtype="fp32")


@pytest.mark.parametrize(
    ("op", "attributes", "expected"),
    [
        ("AllReduce", {}, [X.sum(0)] * 4),
        ("AllReduce", {"reduction": "max"}, [X.max(0)] * 4),
        ("AllGather", {"axis": -1}, [np.concatenate(X, 1)] * 4),
        ("ReduceScatter", {"reduction": "mean"}, np.split(X.mean(0), 4)),
        ("AllToAll", {}, X.reshape(4, 4, 2, 6).swapaxes(0, 1).reshape(4, 8, 6)),
        ("Broadcast", {"root": 2}, [X[2]] * 4),
    ],
)
def test_each_rank_gets_what_numpy_says(op, attributes, expected):
    graph = graph_of(lambda x: ge.op(op, x, group=range(4), **attributes))
    np.testing.assert_allclose(results(graph), expected, atol=1e-6)


def test_one_graph_takes_each_ranks_own_groups():
    graph = graph_of(lambda x: ge.Broadcast(ge.AllReduce(x, group=(0, 2)), group=(0, 1), root=1))
    np.testing.assert_allclose(results(graph, tp=2, dp=2), [X[1] + X[3]] * 4, atol=1e-6)


def test_uneven_shares():
    sent = np.array([[1, 7], [8, 0]])
    graphs = [graph_of(lambda x, r=r: ge.AllToAll(x, group=(0, 1), sent=sent[r], received=sent[:, r])) for r in (0, 1)]
    first, second = results(graphs, {"x": X[0], "x@1": X[1]})
    np.testing.assert_array_equal(first, np.concatenate([X[0, :1], X[1]]))
    np.testing.assert_array_equal(second, X[0, 1:])


def test_all_tokens_may_choose_one_ranks_experts():
    def layer(x):
        experts = ge.Const(np.tile([[3, 2]], (8, 1)), "int32")
        rows, _ = ge.MoeDispatch(x, experts, group=(0, 1), count=2)
        return ge.MoeCombine(rows * rows, experts, ge.Const(np.tile([[0.5, 2]], (8, 1)), "fp32"), group=(0, 1), count=2)

    np.testing.assert_allclose(results(graph_of(layer), {"x": X[0], "x@1": X[1]}), 2.5 * X[:2] ** 2, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"partition": "cost"}, {"streams": 3}, {"precision": "mixed"}])
def test_collectives_are_neither_folded_merged_dropped_nor_reordered(options):
    def layer(x):
        ones = ge.AllReduce(ge.Const(np.ones((8, 6)), "fp32"), group=(0, 1), node_name="of_a_constant")
        ge.AllReduce(x, group=(0, 1), node_name="unread")
        first, second = (ge.AllReduce(x, group=(0, 1), node_name=name) for name in ("first", "twin"))
        return second * 2 + first + ones

    plan = npusim.compile(graph_of(layer), **options)
    assert [task.name for task in plan.ranks[0].collective_tasks] == ["of_a_constant", "unread", "first", "twin"]
    np.testing.assert_allclose(npusim.simulate(plan, {"x": X[0]}).outputs["y@1"], 6 * X[0] + 2, atol=0.02)


@pytest.mark.parametrize("partition", ["rules", "cost"])
def test_receives_keep_their_order_in_a_graph_that_is_sorted_for_a_write(partition):
    def send(x):
        ge.Send(x, peer=1)
        ge.Send(x * 2, peer=1)

    def subtract(x):
        first, second = receive(0), receive(0)
        x.builder.write(x, x + 1)
        return second - first

    (y,) = results([graph_of(send), graph_of(subtract)], {"x": X[0]}, partition=partition)
    np.testing.assert_array_equal(y, X[0])


def swap(peer):
    def layer(x):
        ge.Send(x, peer=peer)
        return receive(peer)

    return graph_of(layer)


def reduce(**attributes):
    return graph_of(lambda x: ge.AllReduce(x, **{"group": (0, 1), **attributes}))


@pytest.mark.parametrize(
    ("graphs", "message"),
    [
        (lambda: [swap(1), swap(0)], "would deadlock: 'Send' of rank . must end before"),
        (lambda: [reduce(), reduce(reduction="max")], "do not match.*reduction sum.*reduction max"),
        (lambda: [reduce(), graph_of(lambda x: ge.AllReduce(x, group=(0, 1)), (4, 6))], r"fp32\[8, 6\].*fp32\[4, 6\]"),
        (lambda: [reduce(), graph_of(ge.Relu)], "wait for ever: rank 1 has no collective"),
        (lambda: [reduce(group=(0, 2)), graph_of(ge.Relu)], "needs rank 2, but --tp 2 ends at rank 1"),
        (lambda: [reduce(), reduce(group=(0, 2))], "runs on rank 1, which its group"),
        (lambda: reduce(group=(0, 2)), "compile a list with a graph for each rank"),
        (lambda: swap(1), "compile a list with a graph for each rank"),
        (
            lambda: graph_of(lambda x: ge.AllToAll(x, group=(0, 1), sent=(3, 5), received=(3, 5))),
            "rank 0 sends 5 rows to rank 1, which expects 3",
        ),
        (lambda: reduce(group=(1, 0)), "in rising order"),
        (lambda: graph_of(lambda x: ge.ReduceScatter(x, group=range(3))), "do not divide among 3 ranks"),
    ],
)
def test_collectives_that_cannot_meet_are_refused(graphs, message):
    with pytest.raises(npusim.Error, match=message):
        npusim.compile(graphs())


def test_ranks_that_take_turns_swap_their_values():
    def second(x):
        y = receive(0)
        ge.Send(x, peer=0)
        return y

    np.testing.assert_array_equal(results([swap(1), graph_of(second)], {"x": X[0], "x@1": X[1]}), X[1::-1])


def test_the_checker_finds_a_task_that_moves_too_little():
    plan = npusim.compile(reduce())
    (task,) = plan.ranks[0].collective_tasks
    plan.ranks[0].tasks[plan.ranks[0].tasks.index(task)] = replace(task, collective=task.collective._replace(nbytes=4))
    with pytest.raises(npusim.PlanError, match="does not move what its node asks for"):
        check_plan(plan)


def test_a_collective_on_its_own_stream_hides_behind_a_product():
    def layer(x, label):
        with x.builder.stream(label):
            total = ge.AllReduce(x, group=range(8))
        with x.builder.stream("compute"):
            return x @ x @ x + total

    apart, together = (
        npusim.simulate(npusim.compile(graph_of(lambda x, label=label: layer(x, label), (2048, 2048)), opt_level=1))
        for label in ("links", "compute")
    )
    assert apart.summary["cause_link_us"] == 0
    assert apart.latency_us < together.latency_us - together.summary["cause_link_us"] / 2


def test_a_send_and_its_receive_agree_under_mixed_precision():
    def send(x):
        ge.Send(ge.MatMul(x, np.eye(6, dtype=np.float32)), peer=1)

    (y,) = results([graph_of(send), graph_of(lambda x: receive(0))], {"x": X[0]}, precision="mixed")
    np.testing.assert_allclose(y, X[0], atol=2e-3)
