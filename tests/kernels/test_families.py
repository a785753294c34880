"""What each family of kernels loads, stores and issues, worked out by hand."""

import pytest

from compiler.ir.program import Engine, Memory, Unit
from compiler.kernels.streaming import SLOW_PATH
from compiler.kernels.vector_work import ROUND_TRIP_OPERATIONS, SCALAR_OPERATIONS_PER_TILE
from compiler.target import load_chip
from tests.kernels.test_decoder_kernels import Lowered

OLD, NEW = load_chip("310P3"), load_chip("950PR")
MIB = 2**20


def test_an_elementwise_op_takes_a_repeat_for_256_bytes_and_widens_what_it_must():
    add, widened = (Lowered("Add", ([MIB], dtype), ([MIB], dtype)) for dtype in ("fp16", "bf16"))
    assert add.work[Unit.BINARY_REPEAT] == pytest.approx(2 * MIB / 256, rel=0.01)
    assert widened.work[Unit.BINARY_REPEAT] == pytest.approx(4 * MIB / 256, rel=0.01)
    assert widened.work[Unit.UNARY_REPEAT] == pytest.approx(3 * 4 * MIB / 256, rel=0.01)  # two casts in, one out


@pytest.mark.parametrize(
    ("chip", "op", "instructions"),
    [("910A", "Exp", 0), ("910A", "Sigmoid", 4), ("910B2", "Sigmoid", 0), ("310P3", "Exp", 10)],
)
def test_only_a_coarse_exponential_or_quotient_is_refined(chip, op, instructions):
    lowered = Lowered(op, ([MIB], "fp32"), chip=load_chip(chip))
    assert lowered.work.get(Unit.BINARY_REPEAT, 0) == pytest.approx(instructions * 4 * MIB / 256, rel=0.01)


def test_a_small_broadcast_operand_is_loaded_once_by_each_core():
    assert Lowered("Add", [4800, 1024], [1024]).loaded[1] == 48 * 2048


def test_a_product_issues_whole_fractals():
    assert Lowered("MatMul", [17, 40], [40, 33]).work[Unit.CUBE_STEP] == 2 * 3 * 3


def test_a_depthwise_convolution_uses_a_sixteenth_of_the_cube():
    lowered = Lowered("Conv", [1, 64, 18, 18], [64, 1, 3, 3], groups=64, chip=OLD)
    assert lowered.work[Unit.CUBE_STEP] * 16**3 == 16 * lowered.kernel.macs


def test_on_a_coupled_core_the_cube_waits_for_the_epilogue():
    def accumulators(chip):
        (phase,) = Lowered("MatMul", [64, 64], [64, 64], [64], chip=chip).kernel.program.phases
        return [buffer.slots for buffer in phase.buffers if buffer.memory is Memory.L0C]

    assert (accumulators(OLD), accumulators(NEW)) == ([1], [2])


def test_a_norm_takes_a_core_for_each_row_and_reads_twice_a_row_that_outgrows_ub():
    assert Lowered("RmsNorm", [6, 64], [64], axes=(1,)).kernel.program.cores == 6
    assert Lowered("Softmax", [48, 4096], axes=(1,)).loaded[0] == 48 * 4096 * 2
    assert Lowered("Softmax", [48, MIB], axes=(1,)).loaded[0] == pytest.approx(2 * 48 * MIB * 2, rel=0.01)


def test_long_rows_are_issued_one_by_one_except_on_the_950():
    def issues(length, chip=OLD):
        return Lowered("RmsNorm", [4096, length], [length], axes=(1,), chip=chip).work[Unit.VECTOR_ISSUE] / 4096

    assert issues(2048) > issues(1984) + 5 > 5 + issues(2048, NEW)


def test_a_reduction_reads_its_input_once():
    lowered = Lowered("ReduceSum", ([512, 1024], "fp32"), axes=(1,))
    assert (lowered.loaded[0], lowered.work[Unit.REDUCE_REPEAT]) == pytest.approx((2 * MIB, 512), rel=0.01)


def test_a_pool_visits_each_tap_of_each_window():
    lowered = Lowered("MaxPool", [1, 16, 64, 64], kernel=(2, 2), strides=(2, 2))
    assert lowered.work[Unit.WINDOW_REPEAT] == pytest.approx(4 * 16 * 32 * 32 * 2 / 256, rel=0.01)


def test_a_transpose_that_keeps_the_last_axis_only_copies():
    assert Lowered("Transpose", [64, 32, 128], perm=(1, 0, 2)).work[Unit.SHUFFLE_REPEAT] == 0
    assert Lowered("Transpose", [512, 512], perm=(1, 0)).work[Unit.SHUFFLE_REPEAT] == pytest.approx(2048, rel=0.01)


def test_a_slice_and_a_gather_of_rows_read_only_what_they_keep():
    assert Lowered("Slice", [1024, 1024], starts=(0, 0), sizes=(1024, 256)).read[0] == 1024 * 256 * 2
    assert Lowered("Gather", [50000, 512], ([8], "int64")).read[0] == 8 * 512 * 2


def test_a_resize_that_shrinks_skips_the_rows_between_its_taps():
    assert Lowered("Resize", [1, 4, 800, 64], sizes=(1, 4, 100, 64), mode="linear").read[0] == 4 * 200 * 64 * 2


@pytest.mark.parametrize(
    ("data", "indices", "dtype", "path"),
    [
        ([512, 1024], [512, 512], "fp16", "vector"),
        ([512, 1024], [256, 1024], "fp16", "scalar"),
        ([512, 1024], [512, 512], "int64", "scalar"),
        ([400000, 13], [300000, 13], "fp16", "aicpu"),
    ],
)
def test_single_elements_are_gathered_by_the_kernel_that_cann_picks(data, indices, dtype, path):
    lowered = Lowered("GatherElements", (data, dtype), (indices, "int32"), axis=1)
    elements = indices[0] * indices[1]
    assert (lowered.kernel.engine is Engine.AI_CPU) == (path == "aicpu")
    assert (SLOW_PATH in lowered.kernel.tiling) == (path == "scalar")
    assert lowered.work[Unit.GATHER_REPEAT] == pytest.approx(elements / 64 * (path == "vector"), rel=0.01)
    per_element = lowered.work[Unit.SCALAR_OPERATION] / elements
    assert per_element == pytest.approx(
        ROUND_TRIP_OPERATIONS * (path == "scalar"), abs=SCALAR_OPERATIONS_PER_TILE / 100
    )
    assert Lowered("GatherElements", (data, dtype), (indices, "int32"), axis=1, chip=NEW).work[Unit.GATHER_REPEAT] > 0


def test_a_sort_merges_four_runs_at_a_time():
    lowered = Lowered("TopKV2", ([48, 512], "fp32"), axis=1, k=512)
    assert lowered.work[Unit.SORT_REPEAT] == pytest.approx(3 * 48 * 512 / 64, rel=0.01)  # to 32, 128 and 512
