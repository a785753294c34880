"""The room that a tile takes on a core."""

import math
from collections.abc import Sequence

from compiler.ir import DType, round_up
from compiler.ir.layout import BLOCK_BYTES


def padded_bytes(dtype: DType, shape: Sequence[int]) -> int:
    """In UB, each row starts on a block."""
    return math.prod(shape[:-1]) * round_up(dtype.nbytes(shape[-1]), BLOCK_BYTES)
