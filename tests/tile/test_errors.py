"""Each kernel here marks the line that must be blamed."""

import functools
import linecache
import re

import numpy as np
import pytest

import npusim
import npusim.tile as pypto

F32, F16 = pypto.DT_FP32, pypto.DT_FP16
Rows = pypto.Tensor([pypto.DYNAMIC, 64], F32)
CASES = {}


def fails(message):
    def register(body):
        CASES[body.__name__] = body, message
        return body

    return register


def double(x):
    return x + x  # blamed


@fails(r"write out of bounds: a tile of \[16, 64\] at \[96, 0\] does not fit 'out'.*at i = 6")
def tail_without_a_valid_shape(x, out):
    for i in pypto.loop(7):
        out[i * 16 :, :] = pypto.full([16, 64], 1.0, F32)  # blamed


@fails(r"write out of bounds.*\[-1, 0\]")
def negative_offset(x, out):
    for i in pypto.loop(100):
        pypto.assemble(x[i : i + 1], [i - 1, 0], out)  # blamed


@fails(r"read out of bounds: \[100, 0\].*at row = 100")
def view_starts_outside(x, out):
    for row in pypto.loop(0, 104, 4):
        out[row:, :] = pypto.view(x, [4, 64], [row, 0])  # blamed


@fails(r"read out of bounds: a valid shape of \[16, 64\]")
def valid_shape_too_large(x, out):
    out[:] = x + pypto.sum(pypto.view(x, [16, 64], [96, 0], valid_shape=[16, 64]), 0, True)  # blamed


@fails("the output 'out' is never written")
def plain_assignment(x, out):
    out = x + 1  # blamed  # noqa: F841


@fails("'out' is never written by this: a view")
def writes_to_a_view(x, out):
    out[0:100][:] = x  # blamed


@fails("the output 'out' is never written")
def writes_nothing(x, out):  # blamed
    pypto.exp(x)


@fails(r"read of unwritten data: element \[0, 0\] of 'total'")
def accumulator_never_started(x, out):
    total = pypto.tensor([100, 64], F32, "total")
    for _ in pypto.loop(3):
        total[:] = total + x  # blamed
    out[:] = total


@fails(r"read of unwritten data: element \[50, 0\]")
def half_written(x, out):
    local = pypto.tensor([100, 64], F32)
    local[0:50] = x[0:50]
    out[:] = local * 2  # blamed


@fails(r"read of unwritten data: element \[1, 0\]")
def read_ahead_of_the_write(x, out):
    local = pypto.tensor([100, 64], F32)
    for i in pypto.loop(100):
        local[i:, :] = x[i : i + 1]
        out[i:, :] = pypto.view(local, [1, 64], [(i + 1).min(99), 0]) + 1  # blamed


@fails(r"overlapping parallel writes: element \[16, 0\] of 'out' is written by different trips")
def parallel_assemble(x, out):
    for i in pypto.loop(0, 100, 16):
        pypto.assemble(x[i : i + 17], [i, 0], out, parallel=True)  # blamed


@fails(r"overlapping parallel writes: element \[49, 0\].*here and at line")
def two_parallel_assembles(x, out):
    pypto.assemble(x[:50], [0, 0], out, parallel=True)
    pypto.assemble(x[49:], [49, 0], out, parallel=True)  # blamed


@fails("overlapping parallel writes")
def parallel_loop(x, out):
    for _ in pypto.loop(2, parallel=True):
        out[:] = x + 1  # blamed


@fails("does not fit UB.*307,200 bytes.*196,608")
def vector_tile_too_large(x, out):
    pypto.set_vec_tile_shapes(100, 1024)
    wide = pypto.full([100, 384], 1.0, F32)
    out[:] = double(wide)[:, :64]


def product_with(*tile):
    def product(x, out):
        pypto.set_cube_tile_shapes(*tile)
        out[:] = pypto.matmul(*[pypto.full([1024, 1024], 1.0)] * 2, F32)[:100, :64]  # blamed

    return product


for message, tile in {
    "does not fit L0A": ([256, 256], [128, 128], [16, 16]),
    "does not fit L0B": ([16, 16], [128, 128], [256, 256]),
    "does not fit L0C": ([256, 256], [16, 16], [256, 256]),
    "does not fit L1": ([128, 128], [64, 1024], [128, 128]),
    "k must be a multiple of 16": ([16, 16], [8, 8], [16, 16]),
}.items():
    CASES[message] = product_with(*tile), message


@fails("L0 size must be positive and divide")
def cube_tile_does_not_divide(x, out):
    pypto.set_cube_tile_shapes([32, 48], [16, 16], [16, 16])  # blamed


@fails("no cube tile shape is set")
def matmul_without_a_tile(x, out):
    out[:] = x @ x[:64]  # blamed


@fails("this op has 3 axes")
def tile_of_too_low_a_rank(x, out):
    double(pypto.unsqueeze(x, 0))


@fails("1 to 5 positive sizes")
def tile_of_zero(x, out):
    pypto.set_vec_tile_shapes(0, 64)  # blamed


@fails("cannot index a Python list")
def list_index(x, out):
    for i in pypto.loop(2):
        out[:] = [x, x][i]  # blamed


@fails("must be plain integers")
def dynamic_view_shape(x, out):
    out[:] = pypto.view(x, [x.shape[0], 64], [0, 0])  # blamed


@fails("makes a cycle")
def view_and_assemble_back(x, out):
    local = x + 0
    for i in pypto.loop(100):
        pypto.assemble(local[i : i + 1] + 1, [i, 0], local)  # blamed


@fails("3 does not divide 8")
def unroll_factors(x, out):
    for _ in pypto.loop_unroll(100, unroll_list=[8, 3]):  # blamed
        pass


@fails("lives for one trip")
def rebinding_in_a_loop(x, out):
    for _ in pypto.loop(3):
        x = x + 1
    out[:] = x  # blamed


@fails("break and return")
def early_exit(x, out):
    for i in pypto.loop(100):  # blamed
        if i > 3:
            break


@fails("returns nothing")
def returns_a_tensor(x, out):  # blamed
    return x + 1


@fails("Cast it first")
def wrong_dtype(x, out):
    out[:] = pypto.cast(x, F16)  # blamed


@fails(r"Add cannot take fp32\[100, 64\] and fp32\[100, 3\]")
def shapes_do_not_broadcast(x, out):
    out[:] = x + x[:, :3]  # blamed


@fails("cannot swap axes 0 and 1 of 4")
def transpose_of_rank_four(x, out):
    pypto.transpose(pypto.reshape(x, [10, 10, 8, 8]), 0, 1)  # blamed


@fails("divided by zero")
def division_by_zero(x, out):
    for i in pypto.loop(3):
        out[8 // i :, :] = x[:1]  # blamed


@pytest.mark.parametrize("with_values", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_mistakes_are_reported_at_the_users_line(name, with_values):
    body, message = CASES[name]

    @functools.wraps(body, assigned=())
    def kernel(x: Rows, out: Rows):
        pypto.set_vec_tile_shapes(16, 64)
        return body(x, out)

    x, out = np.ones((2, 100, 64), np.float32) if with_values else ((100, 64), (100, 64))
    with pytest.raises(pypto.KernelError) as caught:
        pypto.frontend.jit(kernel)(x, out)
    assert re.search(message, str(caught.value))
    assert caught.value.file == __file__
    assert "# blamed" in linecache.getline(__file__, caught.value.line)
    assert f"{__file__}:{caught.value.line}" in str(caught.value)
    assert not with_values or (out == 1).all()


def test_an_offset_that_comes_from_data_is_checked_when_values_are_computed():
    @pypto.frontend.jit
    def kernel(x, at, out):
        for i in pypto.loop(2):
            out[at[i] :, :] = x[i : i + 1]

    with pytest.raises(pypto.KernelError, match=r"write out of bounds.*\[4, 0\].*at i = 1"):
        kernel(np.ones((2, 8)), np.array([0, 4]), np.ones((4, 8)))


def test_in_place_lets_a_kernel_keep_part_of_an_output():
    def kernel(x, cache):
        cache[2:, :] = x

    x, cache = np.ones((1, 8), np.float32), np.full((4, 8), 5, np.float32)
    assert "in_place" in pypto.frontend.jit(kernel)(x, cache).warnings[0]
    assert not pypto.frontend.jit(in_place=["cache"])(kernel)(x, cache).warnings
    assert cache[:, 0].tolist() == [5, 5, 1, 5]


@pypto.frontend.jit
def increment(x: Rows, out: Rows):
    pypto.set_vec_tile_shapes(64, 64)
    out[:] = x + 1


def test_a_tile_is_checked_against_the_chosen_chip():
    increment((100, 64), (100, 64))
    with pytest.raises(pypto.KernelError, match="does not fit UB"):
        increment.with_options(overrides={"core.ub_bytes": 16384})((100, 64), (100, 64))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: increment((4, 63), (4, 63)), r"'x' is declared as Tensor\(\[DYNAMIC, 64\], fp32\)"),
        (lambda: increment(np.ones((4, 64)), (4, 64)), "the call gives fp64"),
        (lambda: increment((4, 64)), "missing a required argument"),
        (lambda: increment("x.npy", (4, 64)), "must be an array"),
        (lambda: increment((0, 64), (0, 64)), "positive whole numbers"),
        (lambda: increment((2**26, 64), (2**26, 64)), r"2\^31 - 1 elements"),
        (lambda: increment(*np.broadcast_to(np.float32(1), (2, 4, 64))), "read-only"),
        (lambda: increment.with_options(fidelty="exact"), "Did you mean 'fidelity'"),
        (lambda: pypto.frontend.jit(in_place=["y"])(lambda x: None), "no parameter"),
        (lambda: pypto.zeros(8, 8), "only inside a kernel"),
        (lambda: pypto.asemble, "Did you mean 'assemble'"),
        (lambda: pypto.tune(increment, (4, 64), (4, 64), space={"rows": [1]}), "no parameter 'rows'"),
    ],
)
def test_bad_calls_name_the_cause(call, message):
    with pytest.raises(npusim.Error, match=message):
        call()
