"""Example kernels. Each takes any sizes, tails included, and its tile sizes as compile-time values."""

# mypy: disable-error-code="valid-type, attr-defined, index, operator"

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import npusim.tile as pypto

Rows = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC])
Matrix = pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC])
Dynamic = pypto.Tensor([pypto.DYNAMIC, ...])
Static = pypto.Tensor([pypto.STATIC, ...])


@pypto.frontend.jit
def movedim(
    x: Dynamic, out: Dynamic, source: int | Sequence[int], destination: int | Sequence[int], side: int = 64
) -> None:
    """As `numpy.moveaxis`. The tile and its offsets are both permuted. A tile has up to `side` x `side` elements."""
    order = list(np.moveaxis(np.empty(range(x.dim)), source, destination).shape)
    if not all(out.shape[position] == x.shape[axis] for position, axis in enumerate(order)):
        raise pypto.KernelError(f"out must have the shape {[x.shape[axis] for axis in order]}, not {out.shape}.")
    # A tile spans two axes: the input's last, and the last of the others in the output. So both sides move in runs.
    across = x.dim - 1
    down = next((axis for axis in reversed(order) if axis != across), None)
    tile = [side if axis in (across, down) else 1 for axis in range(x.dim)]

    def visit(offsets: list[Any]) -> None:
        if (axis := len(offsets)) < x.dim:
            for offset in pypto.loop(0, x.shape[axis], tile[axis], unroll_list=[8]):
                visit([*offsets, offset])
            return
        block = pypto.view(x, tile, offsets)
        if down is not None and order.index(across) < order.index(down):
            pypto.set_vec_tile_shapes(side, side)
            block = pypto.transpose(pypto.reshape(block, [side, side]), 0, 1)
        block = pypto.reshape(block, [tile[axis] for axis in order])
        pypto.assemble(block, [offsets[axis] for axis in order], out)

    visit([])


@pypto.frontend.jit
def transpose(x: Matrix, out: Matrix, rows: int = 128, columns: int = 128) -> None:
    pypto.set_vec_tile_shapes(rows, columns)
    for row in pypto.loop(0, x.shape[0], rows):
        for column in pypto.loop(0, x.shape[1], columns):
            block = pypto.view(x, [rows, columns], [row, column])
            pypto.assemble(pypto.transpose(block, 0, 1), [column, row], out)


@pypto.frontend.jit
def unbind(x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC, pypto.STATIC]), outs: Rows, rows: int = 64) -> None:
    """As `torch.unbind(x, 1)`: `outs` is a list, with a tensor for each index of axis 1."""
    for row in pypto.loop(0, x.shape[0], rows):
        for index in range(x.shape[1]):
            outs[index][row:, :] = x[row : row + rows, index]


@pypto.frontend.jit
def softmax(x: Rows, out: Rows, rows: int = 8) -> None:
    """Along the last axis, in fp32."""
    count, width = x.shape
    pypto.set_vec_tile_shapes(rows, min(width, 2048))
    for row in pypto.loop(0, count, rows, unroll_list=[4]):
        block = pypto.view(x, [rows, width], [row, 0], valid_shape=[(count - row).min(rows), width])
        wide = pypto.cast(block, pypto.DT_FP32)
        powers = pypto.exp(wide - pypto.amax(wide, -1, keepdim=True))
        out[row:, :] = pypto.cast(powers / pypto.sum(powers, -1, keepdim=True), out.dtype)


@pypto.frontend.jit
def rms_norm(x: Rows, gamma: Static, out: Rows, epsilon: float = 1e-6, rows: int = 4) -> None:
    """The largest unroll factor takes `rows` rows at a time, and single rows finish the tail."""
    width = x.shape[1]
    for row, count in pypto.loop_unroll(x.shape[0], unroll_list=[rows]):
        pypto.set_vec_tile_shapes(count, min(width, 4096))
        out[row:, :] = _normalised(x[row : row + count], gamma, epsilon)


@pypto.frontend.jit
def matmul(a: Matrix, b: Matrix, out: Matrix, m: int = 128, n: int = 256, k: int = 64) -> None:
    """One task for each `m` x `n` tile of the result."""
    pypto.set_cube_tile_shapes([m, m], [k, 4 * k], [n, n])
    for row in pypto.loop(0, a.shape[0], m):
        for column in pypto.loop(0, b.shape[1], n):
            out[row:, column:] = pypto.matmul(a[row : row + m, :], b[:, column : column + n], out.dtype)


@pypto.frontend.jit
def lstm_cell(
    x: Rows, h: Rows, c: Rows, w_x: Static, w_h: Static, bias: Static, h_out: Rows, c_out: Rows, rows: int = 32
) -> None:
    """Weights are [inputs, 4 * hidden] and [hidden, 4 * hidden], with the gates in the order i, f, g, o."""
    hidden = h.shape[1]
    pypto.set_cube_tile_shapes([rows, rows], [64, 256], [128, 128])
    pypto.set_vec_tile_shapes(rows, 128)
    for row in pypto.loop(0, x.shape[0], rows):
        gates = []
        for gate in range(4):
            columns = slice(gate * hidden, (gate + 1) * hidden)
            extras = {"bias_tensor": pypto.reshape(bias[columns], [1, hidden])}
            from_x = pypto.matmul(x[row : row + rows], w_x[:, columns], pypto.DT_FP32, extend_params=extras)
            gates.append(from_x + pypto.matmul(h[row : row + rows], w_h[:, columns], pypto.DT_FP32))
        i, f, g, o = gates
        state = pypto.sigmoid(f) * pypto.cast(c[row : row + rows], pypto.DT_FP32) + pypto.sigmoid(i) * pypto.tanh(g)
        c_out[row:, :] = pypto.cast(state, c_out.dtype)
        h_out[row:, :] = pypto.cast(pypto.sigmoid(o) * pypto.tanh(state), h_out.dtype)


@pypto.frontend.jit
def attention_prologue(
    x: Rows,
    gamma: Static,
    w_qkv: Static,
    cos: Rows,
    sin: Rows,
    slots: pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32),
    q_out: Dynamic,
    k_cache: Rows,
    v_cache: Rows,
    rows: int = 32,
) -> None:
    """RMSNorm, the QKV projection, rotary embedding of q and k, and k and v written to their slots of a cache.

    `q_out` is [tokens, heads, size], the caches are [slots, kv heads * size], and cos and sin are [tokens, size].
    """
    (_, heads, size), kv_width = q_out.shape, k_cache.shape[1]
    q_width = heads * size
    pypto.set_cube_tile_shapes([rows, rows], [64, 256], [128, 128])
    for row in pypto.loop(0, x.shape[0], rows):
        tokens = slice(row, row + rows)
        pypto.set_semantic_label("norm")
        pypto.set_vec_tile_shapes(2, min(x.shape[1], 4096))
        normalised = _normalised(x[tokens], gamma, 1e-6)
        pypto.set_semantic_label("projection")
        qkv = pypto.matmul(normalised, w_qkv, x.dtype)
        pypto.set_semantic_label("rotation")
        q, k = (_rotated(part, cos[tokens], sin[tokens]) for part in (qkv[:, :q_width], qkv[:, q_width:-kv_width]))
        q_out[row:, :, :] = q
        index = pypto.reshape(slots[tokens], [rows, 1])
        pypto.set_vec_tile_shapes(4, kv_width)
        pypto.scatter_update(k_cache, -2, index, pypto.reshape(k, [rows, kv_width]))
        pypto.scatter_update(v_cache, -2, index, qkv[:, -kv_width:])


def _normalised(x: pypto.Tensor, gamma: pypto.Tensor, epsilon: float) -> pypto.Tensor:
    wide = pypto.cast(x, pypto.DT_FP32)
    scale = pypto.rsqrt(pypto.sum(wide * wide, -1, keepdim=True) * (1 / x.shape[-1]) + epsilon)
    return pypto.cast(wide * scale * pypto.cast(pypto.unsqueeze(gamma, 0), pypto.DT_FP32), x.dtype)


def _rotated(x: pypto.Tensor, cos: pypto.Tensor, sin: pypto.Tensor) -> pypto.Tensor:
    """[tokens, heads * size] to [tokens, heads, size], with the two halves of each head turned about each other."""
    tokens, size = cos.shape
    pypto.set_vec_tile_shapes(4, math.ceil(2048 / size), size)
    heads = pypto.cast(pypto.reshape(x, [tokens, -1, size]), pypto.DT_FP32)
    turned = pypto.concat([-heads[..., size // 2 :], heads[..., : size // 2]], -1)
    cos, sin = (pypto.cast(pypto.unsqueeze(table, 1), pypto.DT_FP32) for table in (cos, sin))
    return pypto.cast(heads * cos + turned * sin, x.dtype)
