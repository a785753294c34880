import pytest

import npusim
from compiler.ir.program import Transfer, instructions
from compiler.timing.totals import totals
from npusim import ge
from tests.partition.graphs import CHIPS, branches, compiled, conv_relu_pool, mlp, moved_bytes


def refusal(graph, ops, soc=CHIPS[0], **options):
    found = []

    def partitioner(problem):
        found.append(problem.refusal([node for node in problem.nodes if node.op in ops]))
        return []

    npusim.compile(graph, soc, partition=partitioner, **options)
    return found[0]


def joined(plan):
    return max(plan.kernel_tasks, key=lambda task: len(task.nodes))


def test_cost_keeps_conv_relu_and_pool_on_chip():
    """The 64 x 56 x 56 fp16 result is neither stored nor loaded again: twice 401,408 bytes."""
    rules, cost = (npusim.compile(conv_relu_pool(), "310P3", partition=name) for name in ("rules", "cost"))
    nodes = {node.name: node for node in cost.graph.nodes}
    groups = [
        [nodes[task.nodes[at]].op for at in group.members]
        for task in cost.kernel_tasks
        for stage in task.stages
        for group in stage
    ]
    assert ["Conv", "Relu", "MaxPool"] in groups
    relu = next(node for node in cost.graph.nodes if node.op == "Relu").outputs[0]
    assert relu.nbytes == 401_408 and relu.name in rules.addresses and relu.name not in cost.addresses

    fused = compiled(conv_relu_pool(), [["Conv", "Relu", "MaxPool"]], "310P3")
    assert joined(fused).workspace is None
    # Each convolution picks its own tiling, so how often it loads its own operands is counted apart.
    own = [
        totals(task.kernel.program, 1).loaded
        for plan in (rules, fused)
        for task in plan.kernel_tasks
        if task.kernel.macs
    ]
    assert own[0].keys() == own[1].keys() == {0, 1}
    (loaded, stored), reloaded = moved_bytes(rules), own[1].total() - own[0].total()
    assert reloaded < 0.15 * relu.nbytes
    assert moved_bytes(cost) == moved_bytes(fused) == (loaded - relu.nbytes + reloaded, stored - relu.nbytes)


def test_a_split_chip_pays_for_the_crossing_from_cube_to_vector():
    rules, fused = npusim.compile(conv_relu_pool()), compiled(conv_relu_pool(), [["Conv", "Relu", "MaxPool"]])
    assert joined(fused).kernel.engine == "MIX" and joined(fused).workspace.nbytes
    assert moved_bytes(fused)[1] >= moved_bytes(rules)[1]


def test_overlapping_windows_convolve_the_shared_rows_twice():
    def loaded(window):
        task = joined(compiled(conv_relu_pool(window=window), [["Conv", "Relu", "MaxPool"]], "310P3"))
        return totals(task.kernel.program, 1).work["cube_step"]

    assert loaded(3) == pytest.approx(loaded(2) * (56 + 7) / 56, rel=0.03)  # 8 cores meet at 7 seams


@pytest.mark.parametrize("soc", CHIPS)
def test_chained_products_pass_their_result_in_l1(soc):
    graph = mlp(rows=3072, width=64, layers=2)
    apart, plan = npusim.compile(graph, soc), compiled(graph, [["MatMul", "Relu", "MatMul", "Relu"]], soc)
    task = joined(plan)
    assert len(task.kernel.program.phases) == 1 and task.workspace is None and "stay in L1" in task.kernel.tiling
    assert moved_bytes(apart)[1] - moved_bytes(plan)[1] == pytest.approx(3072 * 64 * 2, rel=0.01)
    loaded = totals(task.kernel.program, plan.chip.vectors_per_cube).loaded
    assert loaded[len(task.inputs) - 1] == plan.chip.cores.cube * 64 * 64 * 2  # every core reads the whole weight


def test_a_second_3x3_convolution_needs_a_barrier():
    with ge.Graph() as graph:
        y = graph.input("x", (1, 32, 28, 28))
        for _ in range(2):
            y = ge.Conv(y, graph.weight((32, 32, 3, 3)), pads=1)
        graph.output(y=y)
    apart, plan = npusim.compile(graph), compiled(graph, [["Conv", "Conv"]])
    assert len(joined(plan).kernel.program.phases) == 2
    assert joined(plan).workspace.nbytes == 32 * 28 * 28 * 2
    assert moved_bytes(plan) == moved_bytes(apart)
    slow = compiled(graph, [["Conv", "Conv"]], overrides={"timing.barrier_us": plan.chip.timing.barrier_us + 10})
    assert npusim.simulate(slow).latency_us == pytest.approx(npusim.simulate(plan).latency_us + 10)


def test_a_broadcast_result_needs_a_barrier():
    with ge.Graph() as graph:
        graph.output(y=graph.input("x", (512, 512)) * ge.Tanh(graph.input("scale", (512,))))
    assert len(joined(compiled(graph, [["Tanh", "Mul"]])).kernel.program.phases) == 2


def test_a_layout_change_folds_into_a_load_in_short_bursts():
    apart, plan = npusim.compile(mlp(layers=1), "310P3"), compiled(mlp(layers=1), [["TransData", "MatMul"]], "310P3")
    task = joined(plan)
    (phase,) = task.kernel.program.phases
    transfers = [each for each, _ in instructions(phase.blocks[0].body) if isinstance(each, Transfer)]
    assert task.inputs[0] == "x"
    assert {part.burst_bytes for each in transfers for part in each.parts if part.operand == 0} == {32}
    assert len(plan.kernel_tasks) <= len(apart.kernel_tasks)


def test_a_layout_change_folds_into_a_store_with_its_vector_work():
    apart = npusim.compile(mlp(layers=1), "310P3")
    plan = compiled(mlp(layers=1), [["MatMul", "Relu", "TransData"]], "310P3")

    def repeats(plan):
        return sum(totals(task.kernel.program, 1).work["unary_repeat"] for task in plan.kernel_tasks)

    assert len(joined(plan).kernel.program.phases) == 1
    assert moved_bytes(apart)[1] - moved_bytes(plan)[1] == 256 * 256 * 2
    assert repeats(plan) == pytest.approx(repeats(apart), rel=0.01)


@pytest.mark.parametrize("soc", CHIPS)
def test_siblings_run_side_by_side_on_disjoint_cores(soc):
    plan = npusim.compile(
        branches(), soc, partition="cost", forbid_cuts=["*"], disable_passes=["sibling_matmul_fusion"]
    )
    task = max(plan.kernel_tasks, key=lambda task: task.kernel.macs)
    assert max(map(len, task.stages)) > 1
    assert task.kernel.program.cores <= plan.chip.vector_cores
    fast, exact = (npusim.simulate(plan, fidelity=name).latency_us for name in ("fast", "exact"))
    assert fast == pytest.approx(exact, rel=0.05)


def test_the_aicpu_shares_no_kernel():
    with ge.Graph() as graph:
        graph.output(y=ge.Cast(ge.Exp(graph.input("x", (64,), "fp64")), dst_type="fp32"))
    assert "AICPU" in refusal(graph, ("Exp", "Cast"))
