from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import npusim.tile as pypto

rng = np.random.default_rng(1)
X, Y = rng.standard_normal((2, 11, 24)).astype(np.float32)
F32, F16, I32, I8 = pypto.DT_FP32, pypto.DT_FP16, pypto.DT_INT32, pypto.DT_INT8
Rows = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC])


def by_rows(body, expected, *inputs):
    """Runs `body` on windows of four rows, the last of which overhangs."""

    @pypto.frontend.jit
    def kernel(xs: Rows, out: Rows):
        pypto.set_vec_tile_shapes(2, 8, 8)
        for i in pypto.loop(0, out.shape[0], 4):
            out[i:, :] = body(*(pypto.view(x, [4, x.shape[1]], [i, 0]) for x in xs))

    out = np.ones_like(expected)
    kernel(list(inputs), out)
    np.testing.assert_allclose(out.astype(np.float64), expected.astype(np.float64), rtol=2e-5, atol=1e-6)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


OPS = {
    "operators": (lambda x, y: (2 - x) * y / (1 + x * x) + -y, lambda x, y: (2 - x) * y / (1 + x * x) - y),
    "functions": (
        lambda x, y: pypto.div(pypto.sub(pypto.mul(x, y), 1), pypto.add(pypto.exp(y), 2)),
        lambda x, y: (x * y - 1) / (np.exp(y) + 2),
    ),
    "methods": (
        lambda x, y: x.abs().sqrt().maximum(y).sigmoid(),
        lambda x, y: 1 / (1 + np.exp(-np.maximum(abs(x) ** 0.5, y))),
    ),
    "power": (lambda x, y: x**2 + x // 0.5 + y % 0.75, lambda x, y: x**2 + x // 0.5 + y % 0.75),
    "folds": (
        lambda x, y: pypto.concat([x.sum(1, True), y.amax(-1, True), x.amin(1).unsqueeze(1)], 1),
        lambda x, y: np.stack([x.sum(1), y.max(1), x.min(1)], 1),
    ),
    "clip": (lambda x, y: pypto.clip(pypto.clone(x), -0.5, pypto.Element(F32, 0.25)), lambda x, y: x.clip(-0.5, 0.25)),
    "where": (
        lambda x, y: pypto.where(pypto.logical_not(pypto.ge(x, y)) & (x != 0), x, 7.0),
        lambda x, y: np.where(x < y, x, 7),
    ),
    "round": (lambda x, y: pypto.round(x * 3) + pypto.round(y, 1), lambda x, y: np.round(x * 3) + np.round(y, 1)),
    "softmax": (lambda x, y: pypto.softmax(x, -1), lambda x, y: softmax(x)),
    "cumsum": (lambda x, y: pypto.cumsum(x, 1), lambda x, y: x.cumsum(1)),
    "topk": (lambda x, y: pypto.topk(x, 3, -1, True)[0], lambda x, y: -np.sort(-x)[:, :3]),
    "positions": (lambda x, y: pypto.topk(x, 3, largest=False)[1], lambda x, y: np.argsort(x)[:, :3].astype(np.int32)),
    "gather": (
        lambda x, y: pypto.gather(y, 1, pypto.topk(x, 2)[1]),
        lambda x, y: np.take_along_axis(y, np.argsort(-x)[:, :2], 1),
    ),
    "scatter": (
        lambda x, y: pypto.scatter_(pypto.zeros(4, 24), 1, pypto.topk(x, 1)[1], 1.0),
        lambda x, y: (x == x.max(1, keepdims=True)).astype(np.float32),
    ),
    "expand": (lambda x, y: pypto.expand_clone(x[:, 2:3], [4, 5]), lambda x, y: x[:, 2:3].repeat(5, 1)),
    "arange": (
        lambda x, y: x + pypto.arange(1.0, 13.0, 0.5) + pypto.full([1, 24], 2, F32),
        lambda x, y: x + np.arange(3, 15, 0.5, np.float32),
    ),
    "permute": (
        lambda x, y: x.reshape([4, 2, -1]).permute([0, 2, 1]).reshape([4, 24]),
        lambda x, y: x.reshape(-1, 2, 12).transpose(0, 2, 1).reshape(-1, 24),
    ),
    "slices": (lambda x, y: x[..., -8:] + y[:, 4:12], lambda x, y: x[:, -8:] + y[:, 4:12]),
    "bytes": (lambda x, y: pypto.view(x, dtype=I8), lambda x, y: x.view(np.int8)),
    "saturation": (
        lambda x, y: pypto.cast(x * 100, I8, pypto.CastMode.CAST_RINT),
        lambda x, y: np.rint(x * 100).clip(-128, 127).astype(np.int8),
    ),
    "truncation": (lambda x, y: pypto.cast(x * 9, I32), lambda x, y: (x * 9).astype(np.int32)),
    "bf16": (
        lambda x, y: pypto.cast(x, pypto.DT_BF16) * 3,
        lambda x, y: x.astype(ml_dtypes.bfloat16) * ml_dtypes.bfloat16(3),
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_ops_match_numpy_on_whole_and_overhanging_windows(name):
    body, reference = OPS[name]
    by_rows(body, reference(X, Y), X, Y)


def test_only_the_valid_corner_is_folded_and_fillpad_fills_the_rest():
    @pypto.frontend.jit
    def kernel(x, largest, padded):
        pypto.set_vec_tile_shapes(8, 8)
        window = pypto.view(x, [8, 32], [8, 0], valid_shape=[2, 20])
        largest[:] = pypto.amax(window, 0, keepdim=True)
        padded[:] = pypto.fillpad(window, "constant", "-inf")

    x, largest, padded = -abs(X), np.zeros((1, 20), np.float32), np.zeros((8, 32), np.float32)
    kernel(x, largest, padded)
    np.testing.assert_array_equal(largest[0], x[8:10, :20].max(0))
    np.testing.assert_array_equal(padded, np.pad(x[8:10, :20], ((0, 6), (0, 12)), constant_values=-np.inf))


def test_each_op_rounds_to_its_dtype():
    x = np.full((11, 8), 2048, np.float16)
    by_rows(lambda x: x + 1 + 1, x, x)


@pytest.mark.parametrize(("a_trans", "b_trans"), [(False, False), (True, False), (False, True)])
def test_batched_matmul_with_transposes_and_split_k(a_trans, b_trans):
    @pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.SIM}, pass_options={"vec_nbuffer_setting": {-1: 2}})
    def kernel(a, b, out):
        pypto.set_pass_options(sg_set_scope=1)
        pypto.experimental.set_operation_options(combine_axis=True)
        pypto.set_matrix_size([20, 70, 9])
        pypto.set_cube_tile_shapes([16, 32], [32, 32], [32, 32], enable_split_k=True)
        out[:] = pypto.matmul(a, b, I32, a_trans=a_trans, b_trans=b_trans)

    a, b = rng.integers(-128, 128, (3, 20, 70), np.int8), rng.integers(-128, 128, (70, 9), np.int8)
    out = np.zeros((3, 20, 9), np.int32)
    if a_trans:
        with pytest.raises(pypto.KernelError, match="m must be a multiple of 32"):
            kernel(a.mT, b, out)
        return
    assert kernel(a, b.T if b_trans else b, out).source["tasks"] == 3 * 3
    np.testing.assert_array_equal(out, a.astype(np.int32) @ b)


def test_matmul_applies_bias_scale_and_relu():
    @pypto.frontend.jit
    def kernel(a, b, bias, out):
        pypto.set_cube_tile_shapes([32, 32], [32, 64], [32, 32])
        extras = {"bias_tensor": bias, "scale": 0.125, "relu_type": pypto.ReLuType.RELU}
        out[:] = pypto.matmul(a, b, F16, a_trans=True, extend_params=extras)

    a, b = rng.integers(-9, 9, (2, 40, 12), np.int8)
    bias, out = rng.integers(-99, 99, (1, 12), np.int32), np.zeros((12, 12), np.float16)
    kernel(a, b, bias, out)
    np.testing.assert_array_equal(out, np.maximum(a.T.astype(int) @ b + bias, 0) / 8)


@pytest.mark.parametrize("count", [1, 7, 8, 29])
def test_loop_unroll_gives_each_factor_as_much_as_it_can(count):
    @pypto.frontend.jit
    def kernel(out: pypto.Tensor([pypto.DYNAMIC, 3], I32)):
        pypto.set_vec_tile_shapes(8, 8)
        for i, factor in pypto.loop_unroll(0, out.shape[0], 1, name="rows", idx_name="i", unroll_list=[2, 8, 2]):
            values = (factor, pypto.is_loop_begin(i), pypto.is_loop_end(i))
            pypto.assemble([(pypto.full([factor, 1], x, I32), [i, at]) for at, x in enumerate(values)], out)

    out = np.zeros((count, 3), np.int32)
    kernel(out)
    factors = [8] * (count // 8) + [2] * (count % 8 // 2) + [1] * (count % 2)
    trips = [(factor, at == 0, at == len(factors) - 1) for at, factor in enumerate(factors)]
    np.testing.assert_array_equal(out, np.repeat(trips, factors, 0))


def test_symbolic_arithmetic_and_branches_match_python():
    def rule(i, least, most):
        if i % 3 == 0 and i > 2:
            return most(i // 2, 5)
        if not i < 12 or i == 1:
            return -i
        return least(i * i, 40) - 7

    @pypto.frontend.jit
    def kernel(out):
        for i in pypto.loop(19, -1, -1):
            out[i] = rule(i, pypto.min, pypto.max)

    out = np.zeros(20, np.int32)
    kernel(out)
    assert out.tolist() == [rule(i, min, max) for i in range(20)]


def test_overlapping_writes_keep_their_order():
    @pypto.frontend.jit
    def kernel(out):
        pypto.set_vec_tile_shapes(8)
        for i in pypto.loop(5):
            pypto.assemble(pypto.full([4], i, I32), [2 * i], out)

    out = np.zeros(12, np.int32)
    kernel(out)
    assert out.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 4]


def test_a_slice_whose_length_varies_gets_a_valid_shape():
    @pypto.frontend.jit
    def kernel(x: Rows, out: Rows):
        pypto.set_vec_tile_shapes(4, 24)
        for i in pypto.loop(pypto.ceildiv(x.shape[0], 4)):
            end = (i * 4 + 4).min(x.shape[0])
            tile = x[i * 4 : end]
            assert tile.shape == [4, 24]
            out[i * 4 : end] = tile * 2

    out = np.zeros_like(X)
    kernel(X, out)
    np.testing.assert_array_equal(out, X * 2)


def test_an_in_place_reshape_shares_memory_and_a_parameter_can_be_updated():
    @pypto.frontend.jit
    def kernel(x):
        pypto.set_vec_tile_shapes(64)
        flat = pypto.reshape(x, [-1], inplace=True)
        for i in pypto.loop(2):
            flat[i * 24 :] = flat[i * 24 : i * 24 + 24] + 1

    x = X.copy()
    kernel(x)
    np.testing.assert_array_equal(x, np.concatenate([X[:2] + 1, X[2:]]))


def test_short_tiles_packed_into_a_local_tensor_set_its_valid_shape():
    @pypto.frontend.jit
    def kernel(x, out):
        pypto.set_vec_tile_shapes(8, 24)
        packed = pypto.tensor([16, 24], F32)
        for i in pypto.loop(3):
            packed[i * 3 :, :] = pypto.view(x, [4, 24], [i * 4, 0], valid_shape=[3, 24])
        out[:] = packed + 1

    out = np.zeros((9, 24), np.float32)
    kernel(X, out)
    np.testing.assert_array_equal(out, np.delete(X, [3, 7], 0) + 1)


@pytest.mark.parametrize("count", [3, 8, 11])
def test_a_local_tensor_filled_row_by_row_ends_where_the_tail_does(count):
    def body(x):
        local = pypto.tensor([4, 24], F32)
        for row in range(4):
            local[row : row + 1, 0:] = pypto.view(x, [1, 24], [row, 0]) * 2
        mask = pypto.scatter_(pypto.full([4, 24], 0.0, F32, valid_shape=[4, 24]), 1, pypto.topk(x, 1)[1], 1.0)
        return pypto.where(pypto.logical_not(mask), local, 0.0)

    x = X[:count]
    by_rows(body, np.where(x == x.max(1, keepdims=True), 0, x * 2), x)


@pytest.mark.parametrize("flag", [0, 1])
def test_a_branch_on_a_computed_value_is_timed_one_way_and_run_the_right_way(flag):
    @pypto.frontend.jit
    def kernel(flags, x, y, first, second):
        pypto.set_vec_tile_shapes(8, 24)
        if (flags * 2)[0] > 0:
            first[:] = x + 1
        else:
            window = x[0:11]
            window[:] = y + 1
            second[:] = window

    outs = np.zeros((2, *X.shape), np.float32)
    (warning,) = kernel(np.array([flag], np.int32), X, Y, *outs).warnings
    assert "timed at its bound" in warning
    np.testing.assert_array_equal(outs, [(X + 1) * flag, (Y + 1) * (1 - flag)])


def test_a_window_that_is_written_to_becomes_a_copy():
    def body(x, y):
        x[:] = y * 2
        return x

    by_rows(body, Y * 2, X, Y)


def test_a_window_keeps_what_it_saw():
    @pypto.frontend.jit
    def swap(x):
        first, second = x[0:1], x[1:2]
        x[0:, :] = second
        x[1:, :] = first

    x = X[:2].copy()
    swap(x)
    np.testing.assert_array_equal(x, X[1::-1])


@pytest.mark.parametrize("same_array", [True, False])
def test_a_cache_may_be_passed_again_as_its_own_result(same_array):
    @pypto.frontend.jit
    def kernel(cache, rows, slots, cache_out):
        pypto.set_vec_tile_shapes(1, 1, 1, 24)
        for i in pypto.loop(3):
            row = pypto.reshape(rows[i], [1, 1, 1, 24])
            cache_out.move(pypto.scatter_update(cache, -2, slots[i : i + 1], row))

    cache, slots = np.zeros((2, 4, 1, 24), np.float32), np.array([[6], [0], [3]])
    cache_out = cache if same_array else np.ones_like(cache)
    kernel(cache, X[:3], slots, cache_out)
    expected = np.zeros((8, 24), np.float32)
    expected[[6, 0, 3]] = X[:3]
    np.testing.assert_array_equal(cache_out.reshape(8, 24), expected)


def test_index_select_reads_rows_of_a_table():
    @pypto.frontend.jit
    def kernel(table, index, out):
        pypto.set_vec_tile_shapes(2, 24)
        out[:] = pypto.index_select(table * 2, 0, index)

    out = np.zeros((3, 24), np.float32)
    kernel(X, np.array([10, 0, 10]), out)
    np.testing.assert_array_equal(out, X[[10, 0, 10]] * 2)


@dataclass
class Tiles:
    block: int


@pypto.frontend.jit
def paged_attention(q, keys, values, table, lengths: pypto.Tensor([pypto.DYNAMIC], I32), out, tiles):
    heads, size = q.shape[1:]
    pypto.set_vec_tile_shapes(16, 64, 64)
    pypto.set_cube_tile_shapes([16, 16], [16, 64], [16, 16])
    for b in pypto.loop(lengths.shape[0]):
        total, weight, peak = (pypto.tensor([heads, width], F32) for width in (size, 1, 1))
        for j in pypto.loop((lengths[b] + tiles.block - 1) // tiles.block, unroll_list=[4, 1]):
            valid = [(lengths[b] - j * tiles.block).min(tiles.block), size]
            k, v = (
                pypto.view(x, [tiles.block, size], [table[b, j].max(0) * tiles.block, 0], valid_shape=valid)
                for x in (keys, values)
            )
            scores = pypto.matmul(q[b], k, F32, b_trans=True)
            if pypto.is_loop_begin(j):
                peak[:] = pypto.amax(scores, -1, True)
                powers = pypto.exp(scores - peak)
                weight[:], total[:] = pypto.sum(powers, -1, True), powers @ v
            else:
                highest = pypto.maximum(peak, pypto.amax(scores, -1, True))
                powers, decay = pypto.exp(scores - highest), pypto.exp(peak - highest)
                peak[:] = highest
                weight[:] = weight * decay + pypto.sum(powers, -1, True)
                total[:] = total * decay + powers @ v
            if pypto.cond(pypto.is_loop_end(j)):
                out[b] = total / weight


def paged_arguments(lengths):
    q, (keys, values) = rng.standard_normal((len(lengths), 4, 16)), rng.standard_normal((2, 24 * 8, 16))
    table = rng.permutation(24).reshape(len(lengths), -1).astype(np.int32)
    q, keys, values = (x.astype(np.float32) for x in (q, keys, values))
    return q, keys, values, table, np.array(lengths, np.int32), np.zeros_like(q), Tiles(8)


def test_paged_attention_reads_its_lengths_and_blocks_from_tensors():
    q, keys, values, table, lengths, out, _ = arguments = paged_arguments([5, 64, 43])
    result = paged_attention(*arguments)
    for b, length in enumerate(lengths):
        k, v = (x.reshape(24, 8, 16)[table[b]].reshape(-1, 16)[:length] for x in (keys, values))
        np.testing.assert_allclose(out[b], softmax(q[b] @ k.T) @ v, atol=1e-5)
    assert result.rows("kernels")[0]["macs"] == 2 * 4 * 16 * lengths.sum()
    assert not result.warnings
    assert paged_attention(*paged_arguments([5, 9, 8])).latency_us < result.latency_us


def test_lengths_alone_may_be_arrays_in_a_timing_run_but_cannot_be_shapes():
    arguments = paged_arguments([5, 64, 43])
    shapes = [pypto.Tensor(x.shape, x.dtype) for x in arguments[:-1]]
    timed = paged_attention(*shapes[:4], arguments[4], shapes[5], Tiles(8))
    assert timed.latency_us == paged_attention(*arguments).latency_us
    with pytest.raises(pypto.KernelError, match="Pass the integer tensor as an array"):
        paged_attention(*shapes, Tiles(8))


def test_torch_tensors_receive_the_result():
    torch = pytest.importorskip("torch")

    @pypto.frontend.jit
    def kernel(x: pypto.Tensor[[pypto.DYNAMIC, ...], pypto.DT_BF16], out: "pypto.Tensor([], pypto.DT_BF16)", by=2.0):
        pypto.set_vec_tile_shapes(8, 32)
        out[:] = x * by

    x, out = torch.from_numpy(X).bfloat16().requires_grad_(), torch.zeros(24, 11, dtype=torch.bfloat16)
    kernel(x, out=out.T, by=0.5)
    assert torch.equal(out.T, x * 0.5)
    assert not kernel(x.to("meta"), out.T).outputs


def test_a_valid_shape_can_be_read_and_follows_views_ops_and_new_axes():
    @pypto.frontend.jit
    def kernel(x: Rows, out: Rows):
        pypto.set_vec_tile_shapes(2, 8, 8)
        assert x.valid_shape[1] == 24
        for i in pypto.loop(0, x.shape[0], 4):
            block = pypto.view(x, [4, 24], [i, 0])
            rows = pypto.unsqueeze(pypto.sum(block.exp(), -1, True), 0).valid_shape[1]
            out[i:, :] = pypto.view(pypto.full([4, 24], rows, I32), [4, 24], [0, 0], valid_shape=block.valid_shape)

    out = np.zeros((11, 24), np.int32)
    kernel(X, out)
    pypto.runtime._device_synchronize()
    assert out[:, 0].tolist() == [4] * 8 + [3] * 3


def test_a_valid_shape_that_only_a_run_can_know_is_refused():
    def body(block):
        total = pypto.tensor([4, 24], F32)
        total[:] = block
        return pypto.view(block, [4, 24], [0, 0], valid_shape=total.valid_shape)

    with pytest.raises(pypto.KernelError, match="known only when the kernel runs"):
        by_rows(body, X, X)


@pytest.mark.filterwarnings("error")
def test_memory_that_was_never_written_draws_no_warning():
    torch = pytest.importorskip("torch")

    @pypto.frontend.jit
    def kernel(x: pypto.Tensor(), y: pypto.Tensor()):
        pypto.set_vec_tile_shapes(8, 64)
        y[:] = pypto.cast(x, y.dtype)

    for dtype, signalling in ((torch.bfloat16, 0x7F81), (torch.float16, 0x7C01)):
        x, y = torch.full((8, 64), signalling, dtype=torch.int16).view(dtype), torch.zeros(8, 64)
        kernel(x, y)
        assert y.isnan().all()
