"""PyPTO's options. A kernel reads back what it has set, but only tile shapes change values or times."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from enum import Enum
from functools import wraps
from typing import Any

from compiler.errors import suggestion
from compiler.tile.errors import KernelError
from compiler.tile.language.cube import set_cube_tile_shapes
from compiler.tile.language.operations import set_vec_tile_shapes
from compiler.tile.language.scalars import Scalar, fixed
from compiler.tile.language.tracer import TileSizes, change, in_force, restoring

RunMode = Enum("RunMode", "NPU SIM", start=0)
PrecisionType = Enum("PrecisionType", "INTRINSIC HIGH_PRECISION")
CachePolicy = Enum("CachePolicy", "PREFETCH NONE_CACHEABLE")
TopKAlgo = Enum("TopKAlgo", "MERGE_SORT RADIX_SELECT")
TransMode = Enum("TransMode", "CAST_NONE CAST_RINT CAST_ROUND")
PassConfigKey = Enum("PassConfigKey", "KEY_DUMP_GRAPH")

GROUPS = tuple(f"{x}_options" for x in ("pass", "runtime", "host", "codegen", "debug", "verify", "operation"))
_SHAPES = ("vec_tile_shapes", "cube_tile_shapes", "conv_tile_shapes", "convbp_tile_shapes", "matrix_size")


class options:
    """Sets options and tile shapes for a `with` block, or for each call of the function or kernel that it decorates."""

    def __init__(self, name: str = "", **values: Any) -> None:
        for key in values.keys() - {*GROUPS, *_SHAPES}:
            raise KernelError(f"options has no '{key}'.{suggestion(key, (*GROUPS, *_SHAPES))}")
        self._values = {key: value for key, value in values.items() if value is not None}
        self._open: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as scope:
            scope.enter_context(restoring())
            for key, value in self._values.items():
                _apply(key, value)
            self._open.append(scope.pop_all())

    def __exit__(self, *error: object) -> None:
        self._open.pop().close()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if hasattr(function, "_decorated"):  # a kernel stays a kernel
            return function._decorated(self)

        @wraps(function)
        def call(*positional: Any, **named: Any) -> Any:
            with self:
                return function(*positional, **named)

        return call


def _apply(key: str, value: Any) -> None:
    if not issubclass(type(value), Mapping if key in GROUPS else Sequence):
        raise KernelError(f"{key} must be a {'dict' if key in GROUPS else 'list'}, not {value!r:.60}.")
    if key == "vec_tile_shapes":
        set_vec_tile_shapes(value)
    elif key == "cube_tile_shapes":
        if len(value) not in (3, 4):
            raise KernelError(
                "cube_tile_shapes lists the arguments of set_cube_tile_shapes: m, k, n and maybe split k."
            )
        set_cube_tile_shapes(*value)
    else:
        set_option(key, {**get_option(key, {}), **value} if key in GROUPS else (*value, None)[:2])


def set_option(key: Any, value: Any) -> None:
    change(options={**in_force().options, key: value})


def get_option(key: Any, default: Any) -> Any:
    return in_force().options.get(key, default)


def reset_options() -> None:
    change(**TileSizes()._asdict())


def _group(name: str) -> tuple[Callable[..., None], Callable[[], dict[str, Any]]]:
    key = f"{name}_options"
    return lambda *_, **values: _apply(key, values), lambda: dict(get_option(key, {}))


set_pass_options, get_pass_options = _group("pass")
set_runtime_options, get_runtime_options = _group("runtime")
set_host_options, get_host_options = _group("host")
set_codegen_options, get_codegen_options = _group("codegen")
set_debug_options, get_debug_options = _group("debug")
set_verify_options, get_verify_options = _group("verify")
set_operation_options, get_operation_options = _group("operation")


def set_pass_default_config(key: PassConfigKey, value: Any) -> None:
    set_option(key, value)


def get_pass_default_config(key: PassConfigKey, default_value: Any = None) -> Any:
    return get_option(key, default_value)


def set_pass_config(strategy: str, identifier: str, key: PassConfigKey, value: Any) -> None:
    set_option((strategy, identifier), {**get_pass_configs(strategy, identifier), key: value})


def get_pass_config(strategy: str, identifier: str, key: PassConfigKey, default_value: Any = None) -> Any:
    return get_pass_configs(strategy, identifier).get(key, get_option(key, default_value))


def get_pass_configs(strategy: str, identifier: str) -> dict[PassConfigKey, Any]:
    return dict(get_option((strategy, identifier), {}))


def set_matrix_size(*size: Any, **named: Any) -> None:
    """A hint about operands in NZ format, which is timed as ND."""


def set_semantic_label(label: str) -> None:
    """Names the ops that follow in the list of tasks."""
    change(label=str(label))


def assume_divisible(expr: Scalar | int, divisor: int) -> Scalar:
    """A promise to PyPTO's compiler. Sizes are known here, so it is checked where no loop index is involved."""
    value = Scalar(expr)
    if fixed(divisor, "the divisor") < 1 or (not value.expression.terms and value.expression.constant % divisor):
        raise KernelError(f"{value} is assumed to be divisible by {divisor}, and is not.")
    return value
