"""What converters share."""

from typing import Any

from compiler.errors import UnsupportedError
from compiler.frontends.builder import Handle, apply, current_builder
from compiler.ir import DType, Shape, dims


def supported(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"{what} is not supported.")


def for_inference(training: bool) -> None:
    if training:
        raise UnsupportedError("the model is in training mode. Call model.eval() before exporting it.")


def tensor(value: Any, dtype: DType) -> Handle:
    """A tensor or a number, as a tensor of this dtype."""
    return value.to(dtype) if isinstance(value, Handle) else current_builder().const(value, dtype)


def data_size(op: str, upper: int) -> int:
    """A size that the next node decides from its data."""
    builder = current_builder()
    builder.warn(
        f"The size of {op} in '{builder.layer or 'the model'}' depends on the data; it is {dims.at_its_bound(upper)}."
    )
    return dims.data_size(builder.node_count, builder.layer or op, upper)


def seed() -> int:
    """A new one for each random op."""
    current_builder().warn("The model's random numbers differ from PyTorch's.")
    return current_builder().node_count


def optional(value: Handle | None, dtype: DType) -> list[Handle]:
    return [] if value is None else [value.to(dtype)]


def expanded(x: Handle, shape: Shape) -> Handle:
    """Broadcast to a shape; no copy is made if that only adds axes of size 1."""
    if x.shape == shape[len(shape) - x.rank :] and all(dim == 1 for dim in shape[: len(shape) - x.rank]):
        return x.reshape(shape)
    return apply("Expand", x, shape=shape)


def arange(count: int, start: Any = 0, step: Any = 1, dtype: DType = DType.INT64) -> Handle:
    return apply("Range", tensor(start, dtype), tensor(step, dtype), count=count)


def filled(shape: Shape, value: Any, dtype: DType) -> Handle:
    return apply("Fill", tensor(value, dtype).reshape(()), shape=shape)


def joined(parts: list[Handle], axis: int) -> Handle:
    return apply("Concat", parts, axis=axis) if len(parts) > 1 else parts[0]


def along(x: Handle, dim: int, index: Any) -> Handle:
    return x[(slice(None),) * (dim % x.rank) + (index,)]


def promoted(*operands: Any) -> DType:
    """torch's rule: the highest kind wins; within it, tensors with axes outrank those without, and then numbers."""

    def standing(x: Any) -> tuple[int, int, int, DType]:
        if isinstance(x, Handle):
            return 2 if x.dtype.is_float else int(x.dtype is not DType.BOOL), 1 + bool(x.rank), x.dtype.bits, x.dtype
        kind = 2 if isinstance(x, float) else int(not isinstance(x, bool))
        return kind, 0, 0, (DType.BOOL, DType.INT64, DType.FP32)[kind]

    standings = [*map(standing, operands)]
    rivals = {entry[3] for entry in standings if entry[:3] == max(standings)[:3]}
    return rivals.pop() if len(rivals) == 1 else DType.FP32 if max(standings)[0] == 2 else DType.INT64
