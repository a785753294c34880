"""The shapes of a model's inputs: what it declares, with its dynamic axes bound by what the user gives."""

import math
from collections.abc import Mapping, Sequence

from onnx import ValueInfoProto

from compiler.errors import LimitError, ShapeError, UnsupportedError, suggestion
from compiler.frontends.onnx.tensors import dtype_of
from compiler.ir import Shape, Symbolic, TensorType
from compiler.ir.dims import bounds
from compiler.ops.registry import MAX_ELEMENTS

Declared = list[int | str]
"""A size, or the name of a dynamic axis ("" if it has none)."""


def input_types(inputs: Sequence[ValueInfoProto], given: Mapping[str, Shape]) -> dict[str, TensorType]:
    """An axis that the user leaves out takes the size given for another of the same name."""
    declared = {info.name: _declared(info) for info in inputs}
    if unknown := [name for name in given if name not in declared]:
        raise ShapeError(f"The model has no input '{unknown[0]}'.{suggestion(unknown[0], declared)}")
    named: dict[str, int] = {}
    shapes = {name: _checked(name, axes, given[name], named) for name, axes in declared.items() if name in given}
    unbound = {}
    for name, axes in declared.items():
        if name not in shapes:
            sizes = None if axes is None else [named.get(axis, axis) if type(axis) is str else axis for axis in axes]
            if sizes is None or any(isinstance(size, str) for size in sizes):
                unbound[name] = sizes
            else:
                shapes[name] = tuple(size for size in sizes if isinstance(size, int))
    if unbound:
        raise ShapeError(_unbound_message(unbound, given))
    for name, shape in shapes.items():
        if math.prod(map(int, shape)) > MAX_ELEMENTS:
            raise LimitError(f"The size of input '{name}', {list(shape)}, overflows 64 bits.")
    dtypes = {info.name: dtype_of(info.type.tensor_type.elem_type, f"input '{info.name}'") for info in inputs}
    return {name: TensorType(dtype, shapes[name]) for name, dtype in dtypes.items()}


def _declared(info: ValueInfoProto) -> Declared | None:
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedError(f"Input '{info.name}' has the type {kind}; only tensors can be inputs.")
    if not info.type.tensor_type.HasField("shape"):
        return None
    dims = info.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param for dim in dims]


def _checked(name: str, axes: Declared | None, shape: Shape, named: dict[str, int]) -> Shape:
    """Like atc, the user's shape overrides a declared size."""
    sizes = [size if isinstance(size, Symbolic) else int(size) for size in shape]
    if any(size < 0 for size in sizes):
        raise ShapeError(f"The shape {sizes} of input '{name}' is negative. Give a size, or a range such as 1~8.")
    if axes is not None and len(axes) != len(sizes):
        raise ShapeError(f"Input '{name}' has {len(axes)} axes, {_text(axes)}, but the shape {sizes} was given.")
    for position, axis in enumerate(axes or ()):
        if isinstance(axis, str) and axis not in ("", "?"):
            first = named.setdefault(axis, sizes[position])
            if bounds(first) == bounds(sizes[position]):
                sizes[position] = first
    return tuple(sizes)


def _text(axes: Declared) -> str:
    return f"[{', '.join(str(axis) or '?' for axis in axes)}]"


def _unbound_message(unbound: Mapping[str, Declared | None], given: Mapping[str, Shape]) -> str:
    def spelt(axis: int | str, position: int) -> str:
        if isinstance(axis, str):
            return "1" if position == 0 or "batch" in axis.lower() else "128"
        return "~".join(map(str, dict.fromkeys(bounds(axis))))

    def label(name: str, axes: Declared | None) -> list[str]:
        if axes is None:
            return [f"every axis of '{name}'"]
        return [
            f"'{axis}'" if axis else f"axis {i} of '{name}'" for i, axis in enumerate(axes) if isinstance(axis, str)
        ]

    labels = dict.fromkeys(text for name, axes in unbound.items() for text in label(name, axes))
    shapes = {**given, **{name: ["", ""] if axes is None else axes for name, axes in unbound.items()}}
    flag = ";".join(f"{name}:{','.join(map(spelt, axes, range(len(axes))))}" for name, axes in shapes.items())
    return (
        f"The model has unbound dimensions: {', '.join(labels)}. "
        f'Give their sizes, for example with --input-shape "{flag}" (input_shapes in Python).'
    )
