"""Pieces that shape rules share. Symbolic sizes are compared at their bound, and again when they are bound."""

from compiler.errors import ShapeError
from compiler.ir import Attributes, Shape, Symbolic, TensorType


def require(condition: object, message: str) -> None:
    if not condition:
        raise ShapeError(message)


def same_size(a: int, b: int) -> bool:
    return int(a) == int(b)


def like_first(attributes: Attributes, x: TensorType, *others: TensorType | None) -> TensorType:
    return x


def broadcast(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim != 1:
                if not same_size(dim, result[axis]):
                    raise ShapeError(f"the shapes {[list(shape) for shape in shapes]} do not broadcast.")
                result[axis] = result[axis] if isinstance(result[axis], Symbolic) else dim
    return tuple(result)


def check_axes(axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Axes in the IR are counted from the front; frontends resolve negative ones."""
    if len(set(axes)) < len(axes) or not all(0 <= axis < rank for axis in axes):
        raise ShapeError(f"the axes {list(axes)} do not suit rank {rank}.")
    return axes


def with_dim(shape: Shape, axis: int, dim: int) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])
