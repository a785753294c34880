import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

import npusim
from compiler.errors import LimitError, PlanError
from compiler.ir import DType, Format, Layout, TensorRole
from compiler.plan import packing
from compiler.plan.checker import check_plan
from compiler.plan.plan import CopyTask, Elided, Region, WaitTask
from compiler.target import load_chip
from npusim import ge
from npusim.host import run_plan
from tests.plan.plans import constant, data, op, plan_of, random_graph, residual, residual_value, start

BLOCK_BYTES = 8 * 256 * 4 + 512


def largest_live_bytes(plan):
    """From the graph alone: the most bytes of intermediate results that are live during one kernel, each once."""
    elided, parts = {entry.node for entry in plan.ranks[0].elided}, {}
    for node in plan.graph.nodes:
        if (node.name in elided and node.op != "Split") or node.op in ("Assign", "ScatterUpdate"):
            sources = node.operands if node.op == "Concat" else node.operands[:1]
            parts[node.outputs[0].name] = [part for x in sources for part in parts.get(x.name, [x.name])]
        elif node.name in elided:
            parts |= {y.name: parts.get(node.input(0).name, [node.input(0).name]) for y in node.outputs}
    lives = {}
    for index, task in enumerate(plan.kernel_tasks):
        for name in (*task.inputs, *task.outputs):
            for part in parts.get(name, [name]) if plan.addresses[name].region is Region.ACTIVATIONS else ():
                lives.setdefault(part, [index, index])[1] = index
    live = np.zeros(len(plan.kernel_tasks), np.int64)
    for name, (first, last) in lives.items():
        live[first : last + 1] += plan.addresses[name].nbytes
    return int(live.max())


def test_a_chain_takes_turns_in_two_blocks():
    graph, y = start()
    for _ in range(9):
        y = op(graph, "Sin", y)
    graph.outputs["y"] = y
    assert plan_of(graph).ranks[0].region_bytes[Region.ACTIVATIONS] == 2 * BLOCK_BYTES


def test_the_most_recently_freed_block_is_reused():
    graph, x = start()
    a, b, c = (op(graph, "Sin", x) for _ in range(3))
    for name, tensor in zip("abc", (a, b, c)):
        graph.outputs[name] = op(graph, "Neg", tensor)
    graph.outputs["y"] = op(graph, "Neg", late := op(graph, "Cos", x))
    addresses = plan_of(graph).addresses
    assert addresses[late.name] == addresses[c.name] != addresses[a.name]


def test_unordered_streams_share_no_block_but_each_reuses_its_own():
    graph, x = start()
    for stream in "pq":
        y = x
        for _ in range(6):
            y = op(graph, "Sin", y, stream=stream)
        graph.outputs[stream] = y
    assert plan_of(graph).ranks[0].region_bytes[Region.ACTIVATIONS] == 4 * BLOCK_BYTES


@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2", "bert_base", "vit_b_16", "unet", "llama3_2_1b"])
def test_peak_activations_are_near_the_largest_live_set(name):
    plan = npusim.compile(name)
    assert plan.ranks[0].region_bytes[Region.ACTIVATIONS] <= 1.1 * largest_live_bytes(plan)


@pytest.mark.parametrize("seed", range(10))
def test_the_packer_for_very_wide_graphs_is_safe_too(seed, monkeypatch):
    monkeypatch.setattr(packing, "_COMPARISONS", -(10**9))
    graph, x, expected = random_graph(seed, size=40)
    outputs = run_plan(plan_of(graph, streams=3), inputs={"x": x}).outputs
    np.testing.assert_allclose(outputs["y0"], expected["y0"], atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_blocks_that_are_live_together_never_overlap(seed):
    chance, blocks = random.Random(seed), []
    for first in range(40):
        last = first + chance.choice([1, 1, 2, 3, 10])
        blocks.append(packing.Block(512 * chance.randint(1, 30), packing.Life(first, last, (first,), {0: last + 1})))
    assert packing.pack(blocks) >= max(block.offset + block.nbytes for block in blocks)
    for a, b in itertools.combinations(blocks, 2):
        assert a.life.last < b.life.first or a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset


def test_an_overlapping_offset_is_caught_and_gives_wrong_values():
    plan, x = plan_of(residual()), data()
    np.testing.assert_allclose(run_plan(plan, inputs={"x": x}).outputs["y"], residual_value(x), atol=1e-5)
    plan.addresses["c:0"] = plan.addresses["a:0"]._replace(offset=plan.addresses["a:0"].offset + 256)
    with pytest.raises(PlanError, match="'d' reads 'a:0', but its bytes hold 'c:0', which overlaps it"):
        check_plan(plan)
    assert np.abs(run_plan(plan, inputs={"x": x}).outputs["y"] - residual_value(x)).max() > 0.5


def moved(plan, name, **changes):
    plan.addresses[name] = plan.addresses[name]._replace(**changes)


def swapped(plan, i, j):
    plan.ranks[0].tasks[i], plan.ranks[0].tasks[j] = plan.ranks[0].tasks[j], plan.ranks[0].tasks[i]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plan: moved(plan, "b:0", offset=plan.addresses["a:0"].offset), "while that is in use"),
        (lambda plan: moved(plan, "b:0", offset=2**30), "reaches outside"),
        (lambda plan: moved(plan, "b:0", nbytes=64), "does not match"),
        (lambda plan: plan.addresses.pop("b:0"), "no address"),
        (lambda plan: plan.ranks[0].tasks.pop(0), "reads 'x' before it is written"),
        (lambda plan: plan.ranks[0].tasks.pop(), "No task copies the output 'y'"),
        (lambda plan: plan.ranks[0].tasks.pop(2), "No task runs the node 'b'"),
        (lambda plan: swapped(plan, 2, 3), "reads 'b:0' before it is written"),
        (lambda plan: plan.ranks[0].tasks.insert(0, WaitTask(0, 7)), "no earlier task records"),
        (
            lambda plan: plan.ranks[0].elided.append(Elided(plan.ranks[0].tasks.pop(2).name, "Tanh", "")),
            "has work to do",
        ),
        (lambda plan: setattr(plan.ranks[0], "chip", load_chip(overrides={"core.ub_bytes": 64})), "tiles take"),
        (
            lambda plan: plan.ranks[0].tasks.__setitem__(
                1, replace(plan.ranks[0].tasks[1], kernel=plan_of(residual(shape=(8, 8))).ranks[0].tasks[1].kernel)
            ),
            "it loads",
        ),
    ],
)
def test_the_checker_names_each_kind_of_damage(damage, message):
    plan = plan_of(residual())
    damage(plan)
    with pytest.raises(PlanError, match=message):
        check_plan(plan)


def test_the_checker_sees_a_broken_control_edge():
    graph, x = start()
    graph.outputs = {"a": op(graph, "Sin", x, name="a"), "b": op(graph, "Cos", x, name="b")}
    graph.order(*graph.nodes)
    plan = plan_of(graph)
    swapped(plan, 1, 2)
    with pytest.raises(PlanError, match="'b' can start before 'a' ends"):
        check_plan(plan)


def concatenated(shape, axis, **options):
    graph, x = start(shape)
    joined = op(graph, "Concat", op(graph, "Sin", x), op(graph, "Cos", x), axis=axis)
    graph.outputs["y"] = op(graph, "Neg", op(graph, "Reshape", joined, shape=(joined.elements,)))
    plan, values = plan_of(graph, **options), data(shape)
    expected = -np.concatenate([np.sin(values), np.cos(values)], axis).reshape(-1)
    np.testing.assert_allclose(run_plan(plan, inputs={"x": values}).outputs["y"], expected, atol=1e-6)
    return plan


def test_views_and_contiguous_concats_need_no_task():
    plan = concatenated((1, 4, 8), 1)
    assert [entry.op for entry in plan.ranks[0].elided] == ["Concat", "Reshape"]
    assert len(plan.kernel_tasks) == 3
    assert len(concatenated((1, 4, 8), 1, disable_passes=("task_free_concat",)).kernel_tasks) == 4


@pytest.mark.parametrize(("shape", "reason"), [((2, 4, 8), "before its axis"), ((1, 3, 3), "multiple of 32")])
def test_other_concats_keep_their_task_and_say_why(shape, reason):
    plan = concatenated(shape, 1)
    assert len(plan.kernel_tasks) == 4
    assert reason in plan.ranks[0].decisions[0].detail


@pytest.mark.parametrize(("channels", "elided"), [(32, True), (24, False)])
def test_a_blocked_concat_is_free_unless_its_channels_are_padded(channels, elided):
    graph, x = start((1, channels, 3, 5))
    pieces = [op(graph, "TransData", op(graph, kind, x)) for kind in ("Sin", "Cos")]
    joined = op(graph, "Concat", *pieces, axis=1)
    for tensor in (*pieces, joined):
        tensor.layout = Layout(Format.NC1HWC0, 16)
    graph.outputs["y"] = op(graph, "TransData", joined)
    plan, values = plan_of(graph), data(x.shape)
    assert bool(plan.ranks[0].elided) == elided
    expected = np.concatenate([np.sin(values), np.cos(values)], 1)
    np.testing.assert_allclose(run_plan(plan, inputs={"x": values}).outputs["y"], expected, atol=1e-6)


def test_state_is_updated_in_place_and_never_crosses_pcie():
    graph, x = start((1, 16))
    cache = graph.add_input("cache", DType.FP32, (64, 16))
    graph.inputs["cache"].role = TensorRole.STATE
    graph.outputs["updated"] = op(graph, "ScatterUpdate", cache, constant(graph, [5]), x)
    plan, old = plan_of(graph), data((64, 16))
    assert plan.addresses["ScatterUpdate:0"] == plan.addresses["cache"] == (Region.STATE, 0, 4096)
    assert [task.name for task in plan.ranks[0].tasks if isinstance(task, CopyTask)] == ["x"]
    updated = run_plan(plan, inputs={"x": np.ones((1, 16)), "cache": old}).outputs["updated"]
    old[5] = 1
    np.testing.assert_array_equal(updated, old)


def test_outputs_may_be_inputs_constants_repeats_or_empty():
    graph, x = start()
    graph.add_input("unused", DType.INT8, (0, 3))
    nothing = op(graph, "Slice", x, starts=(0, 0), sizes=(0, 256))
    graph.outputs = {"x": x, "again": x, "seven": constant(graph, 7), "empty": op(graph, "Neg", nothing)}
    outputs = run_plan(plan_of(graph), inputs={"x": data(), "unused": np.zeros((0, 3))}).outputs
    assert (outputs["x"] == data()).all() and (outputs["again"] == data()).all()
    assert outputs["seven"] == 7 and outputs["empty"].shape == (0, 256)


def test_an_oversize_model_is_told_by_how_much():
    chip = load_chip(overrides={"dram.usable_bytes": 5 * BLOCK_BYTES - 3072})
    with pytest.raises(LimitError, match=r"3\.00 KiB more than .* --allow-oversize"):
        plan_of(residual(), chip)
    plan = plan_of(residual(), chip, allow_oversize=True)
    assert not plan.fits and "3.00 KiB more" in plan.warnings[0]


@pytest.mark.parametrize("soc", ["Ascend310P3", "Ascend910B2"])
@pytest.mark.parametrize("shared", [False, True])
def test_convolutions_join_and_split_channels_with_a_stride(soc, shared):
    graph = ge.Graph()

    def conv(x, channels, size=1):
        return ge.Relu(ge.Conv2D(x, graph.weight([channels, x.shape[1], size, size]), pads=size // 2))

    left, right = ge.Split(conv(graph.input("x", [3, 16, 5, 5]), 48), axis=1, sizes=[16, 32])
    pieces = [conv(left, 32, 3), conv(right, 16)]
    graph.output(y=conv(ge.Concat(pieces, axis=1), 16))
    if shared:
        graph.output(z=conv(pieces[0], 16, 3))
    free, copied = (npusim.compile(graph, soc, disable_passes=off) for off in ([], ["task_free_concat"]))
    assert [entry.op for entry in free.ranks[0].elided if "stride" in entry.reason] == ["Split", "Concat"][: 2 - shared]
    outputs = [run_plan(plan, values=True).outputs["y"] for plan in (free, copied)]
    assert outputs[0].any() and (outputs[0] == outputs[1]).all()
