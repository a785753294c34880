import random

import pytest
from msgspec.structs import replace

from compiler.ir import DType, Graph
from compiler.ir.program import Blocks
from compiler.kernels import Lowering, Subgraph
from compiler.kernels.checks import problems
from compiler.kernels.emit import deal
from compiler.ops import add_node
from compiler.target import load_chip
from compiler.timing.l2 import Residency
from compiler.timing.prices import lead_us
from npusim.device.timer import rehearse
from tests.kernels.random_kernels import CHIPS, random_subgraph


@pytest.mark.parametrize("soc", CHIPS)
def test_random_kernels_fit_cover_their_work_and_respect_their_bounds(soc):
    chip, generator = load_chip(soc), random.Random(soc)
    for _ in range(40):
        subgraph = random_subgraph(generator)
        kernel = Lowering(chip).lower(subgraph)
        assert problems(kernel, subgraph, chip) == []
        cold = Residency((0.0,) * len(kernel.program.accesses), 0.0)
        fast, exact = (rehearse(kernel.program, cold, chip, fidelity).duration_us for fidelity in ("fast", "exact"))
        assert fast == pytest.approx(exact, rel=0.05), (subgraph.nodes, subgraph.inputs)
        read_bytes = sum(access.read_bytes for access in kernel.program.accesses)
        working_us = fast - lead_us(kernel.program, 0, chip)
        assert working_us > kernel.macs / chip.peak_macs_per_us()
        assert working_us > read_bytes / (1000 * chip.dram.bandwidth_gb_s)


def matmul(m, n, k):
    graph = Graph()
    operands = [graph.add_input("a", DType.FP16, (m, k)), graph.add_input("b", DType.FP16, (k, n))]
    return Subgraph.of([add_node(graph, "MatMul", operands)], ())


def test_a_large_gemm_takes_the_documented_tile_and_stays_a_loop():
    kernel = Lowering(load_chip("910B2")).lower(matmul(16384, 16384, 16384))
    assert kernel.tiling.startswith("m128 n256 k64")
    assert len(repr(kernel.program)) < 10_000


def test_equal_subgraphs_share_a_kernel():
    chip = load_chip("910B2")
    lowering = Lowering(chip)
    assert lowering.lower(matmul(300, 500, 700)) is lowering.lower(matmul(300, 500, 700))


def test_the_tiler_follows_the_chips_timing():
    """Under a slow port, the tiling chosen for it beats the usual one."""
    chip = load_chip("910B2")
    slow = replace(chip, timing=replace(chip.timing, cube_port_efficiency=0.05))
    programs = [Lowering(each).lower(matmul(300, 500, 700)).program for each in (chip, slow)]
    usual_us, own_us = (rehearse(program, Residency((1.0,) * 4, 0.0), slow).duration_us for program in programs)
    assert own_us < 0.95 * usual_us


def test_the_checker_catches_missing_work_and_tiles_that_do_not_fit():
    chip = load_chip("910B2")
    kernel = Lowering(chip).lower(matmul(512, 512, 512))
    found = " ".join(problems(kernel, matmul(512, 512, 8192), chip))
    assert "multiply-accumulates" in found and "bytes of 'a'" in found
    assert "L1" in problems(kernel, matmul(512, 512, 512), load_chip(chip, {"core.l1_bytes": 1024}))[0]


def test_dealing_gives_each_item_to_one_core_in_turn():
    blocks = deal([(5, "big"), (4, "small")], 4, tuple)
    assert blocks == (Blocks(1, ((2, "big"), (1, "small"))), Blocks(3, ((1, "big"), (1, "small"))))
