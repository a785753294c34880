"""Between an array in its origin view and its bytes in memory. Padding is zero; of two nibbles the low one is first."""

import math

import numpy as np

from compiler.ir import DType, Format, Layout, Shape, ceil_div
from compiler.ir.layout import FRACTAL, packed_groups, storage_shape
from compiler.ops import Array


def stored_bytes(dtype: DType, shape: Shape, layout: Layout) -> int:
    return dtype.nbytes(math.prod(storage_shape(shape, layout)))


def pack(array: Array, layout: Layout) -> Array:
    """The stored bytes, which may share the array's memory."""
    stored = _to_storage(array.view(f"u{array.dtype.itemsize}"), layout).ravel().view(np.uint8)
    if DType.of(array.dtype).bits >= 8:
        return stored
    nibbles = _padded(stored & 15, 0, 2)
    return nibbles[::2] | nibbles[1::2] << 4


def unpack(data: Array, dtype: DType, shape: Shape, layout: Layout) -> Array:
    """The array in its origin view, which may share the bytes' memory."""
    stored_shape = storage_shape(shape, layout)
    if dtype.bits < 8:
        data = np.stack([data & 15, data >> 4], -1).reshape(-1)[: math.prod(stored_shape)]
    stored = data.view(f"u{dtype.numpy.itemsize}").reshape(stored_shape)
    return _from_storage(stored, shape, layout).view(dtype.numpy)


def _padded(x: Array, axis: int, multiple: int) -> Array:
    if not x.shape[axis] % multiple:
        return x
    return np.pad(x, [(0, -size % multiple if index == axis else 0) for index, size in enumerate(x.shape)])


def _blocked(x: Array, axis: int, size: int) -> Array:
    """The axis, padded, as two: blocks, then positions in a block."""
    x = _padded(x, axis, size)
    return x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])


def _merged(x: Array, axis: int, size: int) -> Array:
    """The inverse of `_blocked`, for an axis of this size."""
    x = x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    return x[(slice(None),) * axis + (slice(size),)]


def _to_storage(x: Array, layout: Layout) -> Array:
    kind, c0, groups = layout
    if kind is Format.NC1HWC0:
        return np.moveaxis(_blocked(x, 1, c0), 2, -1)
    if kind is Format.FRACTAL_NZ:
        return _blocked(_padded(x, x.ndim - 2, FRACTAL), x.ndim - 1, c0).swapaxes(-3, -2)
    if kind is Format.FRACTAL_Z:
        outputs, inputs, window = x.shape[0] // groups, x.shape[1], math.prod(x.shape[2:])
        packed = packed_groups(groups, inputs, outputs, c0)
        x = _blocked(x.reshape(groups, outputs, inputs, window), 0, packed)
        if packed > 1:  # the groups of a block lie on its diagonal
            dense = np.zeros((len(x), packed, outputs, packed, inputs, window), x.dtype)
            dense[:, range(packed), :, range(packed)] = x.swapaxes(0, 1)
            x = dense
        x = x.reshape(len(x), packed * outputs, packed * inputs, window)
        return _blocked(_padded(x, 1, FRACTAL), 2, c0).transpose(0, 2, 4, 1, 3)
    return x


def _from_storage(x: Array, shape: Shape, layout: Layout) -> Array:
    kind, c0, groups = layout
    if kind is Format.NC1HWC0:
        return _merged(np.moveaxis(x, -1, 2), 1, shape[1])
    if kind is Format.FRACTAL_NZ:
        rank = len(shape)
        return _merged(_merged(x, rank - 1, shape[-2]).swapaxes(-3, -2), rank - 1, shape[-1])
    if kind is Format.FRACTAL_Z:
        outputs, inputs, window = shape[0] // groups, shape[1], math.prod(shape[2:])
        packed = packed_groups(groups, inputs, outputs, c0)
        x = x.reshape(ceil_div(groups, packed), ceil_div(packed * inputs, c0), window, x.shape[1] * FRACTAL, c0)
        x = _merged(x.transpose(0, 3, 1, 4, 2), 2, packed * inputs)[:, : packed * outputs]
        if packed > 1:
            x = x.reshape(len(x), packed, outputs, packed, inputs, window)[:, range(packed), :, range(packed)]
            x = x.swapaxes(0, 1).reshape(-1, outputs, inputs, window)[:groups]
        return x.reshape(shape)
    return x
