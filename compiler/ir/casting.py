"""`astype`, bit for bit, but several times faster between fp32 and fp16, which numpy converts one element at a time."""

from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]
_SMALL = 4096
"""Below this many elements numpy's own loop wins."""
_CHUNK = 2**15
"""Elements handled at once, so that the temporaries stay in the CPU's cache."""
_OVERFLOW = int(np.float32(65520).view(np.uint32))
_SMALLEST_NORMAL = np.float32(2**-14)
_EXPONENT = 0x7F800000


def convert(array: _Array, dtype: Any) -> _Array:
    """The array in a numpy dtype; the same array if it has that dtype already."""
    if array.size >= _SMALL:
        if array.dtype == np.float32 and dtype == np.float16:
            return _in_chunks(array, np.empty(array.shape, np.float16), _narrow)
        if array.dtype == np.float16 and dtype == np.float32:
            return _in_chunks(array, np.empty(array.shape, np.float32), _widen)
    return array.astype(dtype, copy=False)


def _in_chunks(source: _Array, result: _Array, function: Any) -> _Array:
    if source.flags.f_contiguous and not source.flags.c_contiguous:
        return convert(source.T, result.dtype).T
    flat_source, flat_result = source.ravel(), result.reshape(-1)
    for start in range(0, source.size, _CHUNK):
        function(flat_source[start : start + _CHUNK], flat_result[start : start + _CHUNK])
    return result


def _narrow(x: _Array, out: _Array) -> None:
    """Adding 2^13 times its own power of two makes the FPU round a value to 11 bits, left at the bottom of the sum."""
    magnitude = np.abs(x)
    if magnitude.view(np.uint32).max() >= _OVERFLOW:  # infinities and NaNs sort above it too
        out[:] = x
        return
    power = np.maximum(magnitude, _SMALLEST_NORMAL).view(np.uint32)
    power &= _EXPONENT
    power += 13 << 23
    magnitude += power.view(np.float32)
    bits = magnitude.view(np.uint32)  # the low half now holds the significand, its leading 1 included
    power >>= 13
    bits += power
    bits -= (127 - 14 + 13) << 10
    np.right_shift(x.view(np.uint32), 16, out=power)
    power &= 0x8000
    bits |= power
    out.view(np.uint16)[:] = bits


def _widen(x: _Array, out: _Array) -> None:
    """Move the fields into place, then correct the exponent's bias by a product, which also normalises subnormals."""
    if (x.view(np.uint16) & 0x7FFF).max() >= 0x7C00:
        out[:] = x
        return
    bits = out.view(np.int32)
    bits[:] = x.view(np.int16)
    bits <<= 13
    bits &= ~0x70000000
    out *= np.float32(2.0**112)
