"""What a kernel is called with: arrays, shapes, a graph's tensors and compile-time values."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from compiler.errors import OptionError
from compiler.frontends.builder import Handle
from compiler.frontends.builder.spelling import to_dtype
from compiler.ir import DType
from compiler.ir.dims import symbols_in
from compiler.ops import Array
from compiler.tile.language.scalars import Scalar
from compiler.tile.language.tensors import Size, Tensor, TileOpFormat, axis_of
from compiler.tile.tracing import Argument, annotations_of
from npusim.host.values.inputs import as_array


class Call:
    """A list or tuple of tensors counts as that many, named `name[0]`, `name[1]`, ..."""

    def __init__(self, function: Callable[..., Any], positional: tuple[Any, ...], named: Mapping[str, Any]) -> None:
        self._function, self._annotations = function, annotations_of(function)
        try:
            self._bound = inspect.signature(function).bind(*positional, **named)
        except TypeError as error:
            raise OptionError(f"The call to the kernel '{function.__name__}' is wrong: {error}.") from None
        self._bound.apply_defaults()
        self.given: dict[str, Any] = {}
        self.arguments: list[Argument] = []
        for name, value in self._bound.arguments.items():
            annotation = self._annotations.get(name)
            if isinstance(value, list | tuple) and value and all(self._is_tensor(x, annotation) for x in value):
                for position, item in enumerate(value):
                    self._add(f"{name}[{position}]", item, annotation)
            elif self._is_tensor(value, annotation):
                self._add(name, value, annotation)
            elif annotation is not None and value is not None:
                raise OptionError(f"'{name}' must be an array, a CPU torch tensor or a shape, not {value!r:.60}.")

    @property
    def has_values(self) -> bool:
        return all(x.array is not None for x in self.arguments)

    @property
    def blank(self) -> list[str]:
        """The tensors that are given as shapes."""
        return [x.name for x in self.arguments if x.array is None and not isinstance(self.given[x.name], Handle)]

    def run(self, tensors: Mapping[str, Tensor]) -> Any:
        values = dict(self._bound.arguments)
        for name, value in values.items():
            if name in tensors:
                values[name] = tensors[name]
            elif f"{name}[0]" in tensors:
                values[name] = [tensors[f"{name}[{position}]"] for position in range(len(value))]
        bound = inspect.BoundArguments(self._bound.signature, values)  # type: ignore[arg-type]
        return self._function(*bound.args, **bound.kwargs)

    def require_writable(self, name: str) -> None:
        if isinstance(value := self.given[name], np.ndarray) and not value.flags.writeable:
            raise OptionError(f"The kernel writes to '{name}', which is a read-only array. Pass a copy.")

    def write_back(self, name: str, array: Array) -> None:
        target = self.given[name]
        if isinstance(target, np.ndarray):
            target[...] = array
            return
        import torch

        native = array if hasattr(np, array.dtype.name) else array.astype(np.float32)
        target.detach().copy_(torch.from_numpy(np.ascontiguousarray(native)))

    @staticmethod
    def _is_tensor(value: Any, annotation: Tensor | None) -> bool:
        is_array = isinstance(value, np.ndarray | Tensor | Handle) or hasattr(value, "detach")
        return is_array or (annotation is not None and _is_shape(value))

    def _add(self, name: str, value: Any, annotation: Tensor | None) -> None:
        if isinstance(value, Tensor) and value.data is not None:
            stated, value = value, value.data
            annotation = annotation if annotation is not None and annotation.shape else _annotation_like(stated)
        array, dtype = None, getattr(value, "dtype", None) or (None if annotation is None else annotation.dtype)
        shape = tuple(getattr(value, "shape", value))
        if getattr(value, "is_meta", False):
            dtype = to_dtype(dtype)
        elif isinstance(value, np.ndarray) or hasattr(value, "detach"):
            array = as_array(value, f"'{name}'")
            dtype = DType.of(array.dtype)
        if symbols_in(shape) or not _is_shape(shape) or min(shape) < 1:
            raise OptionError(f"'{name}' needs a shape of positive whole numbers, known now, but has {list(shape)}.")
        if dtype is None:
            raise OptionError(f"'{name}' has no dtype in its annotation, so pass Tensor({list(shape)}, dtype) for it.")
        self.given[name] = value
        self.arguments.append(Argument(name, dtype, tuple(map(int, shape)), annotation, array))


def from_torch(
    tensor: Any,
    name: str = "",
    *,
    dynamic_axis: Sequence[int] | None = None,
    tensor_format: TileOpFormat | None = None,
    dtype: Any = None,
) -> Tensor:
    """A torch tensor or an array as a kernel's argument. With `dtype`, its bytes are taken to be of that dtype."""
    if not (isinstance(tensor, np.ndarray) or hasattr(tensor, "detach")):
        raise OptionError(f"from_torch takes a torch tensor or an array, not {tensor!r:.60}.")
    own = DType.of(tensor.dtype) if isinstance(tensor, np.ndarray) else to_dtype(tensor.dtype)
    result = Tensor(None, dtype or own, name, tensor_format)
    if result.dtype is not own:
        if result.dtype.bits != own.bits or not hasattr(np, own.numpy_name):
            raise OptionError(f"A tensor of {own} cannot be taken for {result.dtype}. Pass integers of its width.")
        tensor = as_array(tensor, "The tensor").view(result.dtype.numpy)
    dynamic = {axis_of(axis, tuple(tensor.shape)) for axis in dynamic_axis or ()}
    result.shape = [Scalar(size) if axis in dynamic else size for axis, size in enumerate(tensor.shape)]
    result.data = tensor
    return result


def _annotation_like(x: Tensor) -> Tensor:
    return Tensor([Size.DYNAMIC if isinstance(size, Scalar) else Size.STATIC for size in x.shape], format=x.format)


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(size, Integral) for size in value)
