"""PyPTO's tuning calls and enumerations. They change neither values nor times."""

from enum import Enum
from types import SimpleNamespace
from typing import Any

from compiler.tile.language.tracer import current

RunMode = Enum("RunMode", "NPU SIM", start=0)
PrecisionType = Enum("PrecisionType", "INTRINSIC HIGH_PRECISION")
CachePolicy = Enum("CachePolicy", "PREFETCH NONE_CACHEABLE")
TopKAlgo = Enum("TopKAlgo", "MERGE_SORT RADIX_SELECT")
TransMode = Enum("TransMode", "CAST_NONE CAST_RINT CAST_ROUND")


def set_semantic_label(label: str) -> None:
    """Names the ops that follow in the list of tasks."""
    tracer = current()
    tracer.settings = tracer.settings._replace(label=str(label))


def hint(*values: Any, **options: Any) -> None:
    """Accepted, and ignored."""


set_pass_options = set_runtime_options = set_host_options = set_codegen_options = set_debug_options = hint
set_verify_options = set_matrix_size = hint
experimental = SimpleNamespace(set_operation_options=hint, set_operation_config=hint)
