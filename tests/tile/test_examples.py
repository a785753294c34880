import itertools

import numpy as np
import pytest

import npusim.tile as pypto
from npusim.tile import examples

rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def blank(*shape, dtype=np.float32):
    return np.full(shape, np.nan, dtype)


@pytest.mark.parametrize("shape", [(70,), (5, 70), (3, 33, 17), (4, 4, 4), (2, 18, 3, 20)])
def test_movedim_equals_moveaxis_for_every_source_and_destination(shape):
    x = normal(*shape)
    for source, destination in itertools.product(range(len(shape)), range(-len(shape), 0)):
        expected = np.moveaxis(x, source, destination)
        out = blank(*expected.shape)
        examples.movedim(x, out, source, destination, side=16)
        np.testing.assert_array_equal(out, expected)


def test_movedim_moves_several_axes_of_a_tensor_of_rank_six():
    x = normal(2, 3, 1, 4, 2, 5, dtype=np.float16)
    expected = np.moveaxis(x, [0, 5], [3, 1])
    out = blank(*expected.shape, dtype=np.float16)
    examples.movedim(x, out, [0, 5], [3, 1])
    np.testing.assert_array_equal(out, expected)


@pypto.frontend.jit
def slab_by_slab(x: pypto.Tensor([pypto.DYNAMIC, ...], pypto.DT_FP32), out: pypto.Tensor([], pypto.DT_FP32)):
    """The usual wrong movedim: each slab goes back to where it came from."""
    pypto.set_vec_tile_shapes(1, 8, 16)
    for i in pypto.loop(x.shape[0]):
        pypto.assemble(pypto.view(x, [1, *x.shape[1:]], [i, 0, 0]), [i, 0, 0], out)


@pytest.mark.parametrize(("batch", "length"), [(4, 8), (8, 4)])
def test_the_movedim_that_moves_no_axis_is_reported(batch, length):
    with pytest.raises(pypto.KernelError, match=r"write out of bounds(.|\n)*pypto\.assemble"):
        slab_by_slab((batch, length, 16), (length, batch, 16))


def test_the_wrong_movedim_is_called_a_plain_copy_where_it_happens_to_fit():
    x, out = normal(4, 4, 16), blank(4, 4, 16)
    (warning,) = slab_by_slab(x, out).warnings
    assert "no axis moves" in warning
    np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize("shape", [(1, 1), (256, 128), (300, 131)])
def test_transpose(shape):
    x, out = normal(*shape, dtype=np.float16), blank(*shape[::-1], dtype=np.float16)
    examples.transpose(x, out)
    np.testing.assert_array_equal(out, x.T)


@pytest.mark.parametrize("rows", [1, 128, 201])
def test_unbind(rows):
    x, outs = normal(rows, 3, 20), [blank(rows, 20) for _ in range(3)]
    examples.unbind(x, outs)
    np.testing.assert_array_equal(outs, np.moveaxis(x, 1, 0))


@pytest.mark.parametrize("shape", [(1, 7), (32, 64), (21, 5000)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3)])
def test_softmax(shape, dtype, tolerance):
    x, out = normal(*shape, dtype=dtype), blank(*shape, dtype=dtype)
    examples.softmax(x, out)
    powers = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(out, powers / powers.sum(1, keepdims=True), rtol=tolerance, atol=1e-7)


def rms_norm(x, gamma):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * gamma


@pytest.mark.parametrize("shape", [(1, 40), (16, 64), (23, 4500)])
def test_rms_norm(shape):
    x, gamma, out = normal(*shape), normal(shape[1]), blank(*shape)
    examples.rms_norm(x, gamma, out)
    np.testing.assert_allclose(out, rms_norm(x, gamma), rtol=1e-5)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 3, 5), (256, 256, 512), (300, 333, 530)])
def test_matmul(m, k, n):
    a, b, out = normal(m, k, dtype=np.float16), normal(k, n, dtype=np.float16), blank(m, n)
    result = examples.matmul(a, b, out)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), atol=1e-3)
    assert result.rows("kernels")[0]["macs"] == m * k * n


@pytest.mark.parametrize("batch", [1, 64, 77])
def test_lstm_cell(batch):
    inputs, hidden = 24, 140
    x, h, c = normal(batch, inputs), normal(batch, hidden), normal(batch, hidden)
    w_x, w_h, bias = normal(inputs, 4 * hidden) / 5, normal(hidden, 4 * hidden) / 10, normal(4 * hidden)
    h_out, c_out = blank(batch, hidden), blank(batch, hidden)
    examples.lstm_cell(x, h, c, w_x, w_h, bias, h_out, c_out)
    i, f, g, o = np.split(x @ w_x + h @ w_h + bias, 4, 1)
    state = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
    np.testing.assert_allclose(c_out, state, atol=1e-5)
    np.testing.assert_allclose(h_out, np.tanh(state) / (1 + np.exp(-o)), atol=1e-5)


@pytest.mark.parametrize("tokens", [1, 64, 75])
def test_attention_prologue(tokens):
    width, heads, kv_heads, size = 48, 4, 2, 16
    x, gamma, w = normal(tokens, width), normal(width), normal(width, (heads + 2 * kv_heads) * size) / 7
    angles = np.tile(normal(tokens, size // 2), 2)
    slots = rng.permutation(100)[:tokens].astype(np.int32)
    q_out, k_cache, v_cache = blank(tokens, heads, size), normal(100, kv_heads * size), normal(100, kv_heads * size)
    k_expected, v_expected = k_cache.copy(), v_cache.copy()
    examples.attention_prologue(x, gamma, w, np.cos(angles), np.sin(angles), slots, q_out, k_cache, v_cache)

    qkv = (rms_norm(x, gamma) @ w).reshape(tokens, -1, size)
    turned = np.concatenate([-qkv[..., size // 2 :], qkv[..., : size // 2]], -1)
    rotated = qkv * np.cos(angles)[:, None] + turned * np.sin(angles)[:, None]
    k_expected[slots] = rotated[:, heads:-kv_heads].reshape(tokens, -1)
    v_expected[slots] = qkv[:, -kv_heads:].reshape(tokens, -1)
    for found, expected in ((q_out, rotated[:, :heads]), (k_cache, k_expected), (v_cache, v_expected)):
        np.testing.assert_allclose(found, expected, atol=1e-5)
