"""Kernels: each family chooses a tiling and emits a tile program."""

from compiler.kernels.aicpu import aicpu_reason
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.kernels.lowering import Lowering
from compiler.kernels.templates import engine_of

__all__ = ["Kernel", "Lowering", "Subgraph", "aicpu_reason", "engine_of"]
