"""From what people type to what the IR wants: op names, dtypes, axes counted from the end, -1 in a shape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from compiler.errors import ModelError, ShapeError, UnsupportedError, suggestion
from compiler.ir import Attributes, DType, Shape, TensorType
from compiler.ops import OPS, Family, Op

_OP_ALIASES = {
    "AvgPool": "AveragePool",
    "BatchMatMul": "MatMul",
    "BatchMatMulV2": "MatMul",
    "Clone": "TensorMove",
    "ConcatV2": "Concat",
    "MatMulV3": "MatMul",
    "Permute": "Transpose",
    "Select": "Where",
    "TransposeD": "Transpose",
}
_ATTRIBUTE_ALIASES = {
    "adj_x1": "transpose_a",
    "adj_x2": "transpose_b",
    "concat_dim": "axis",
    "dim": "axis",
    "dst_type": "to",
    "keep_dims": "keepdims",
    "ksize": "kernel",
    "transpose_x1": "transpose_a",
    "transpose_x2": "transpose_b",
}
_DTYPES = {
    **{dtype.value: dtype for dtype in DType},
    **{dtype.numpy_name: dtype for dtype in DType},
    "half": DType.FP16,
    "float": DType.FP32,
    "double": DType.FP64,
    "fp8": DType.FP8_E4M3,
}
# CANN takes these as a constant second input, so they may be given by position.
_SECOND_ARGUMENT = {"Reshape": "shape", "Expand": "shape", "Transpose": "perm", "Tile": "repeats"}
_TOP_K = ("TopK", "TopKV2", "TopKD")


def find_op(name: str) -> Op:
    """The op with this IR name, or else this CANN name."""
    if op := OPS.get(_OP_ALIASES.get(name, name)):
        return op
    by_cann_name = {op.cann_type: op for op in reversed(OPS.values()) if op.cann_type}
    if name not in by_cann_name:
        raise UnsupportedError(f"There is no op '{name}'.{suggestion(name, [*OPS, *by_cann_name, *_OP_ALIASES])}")
    return by_cann_name[name]


def to_dtype(spelling: Any) -> DType:
    """Takes `fp16`, `float16`, `DT_FLOAT16`, and numpy's and torch's dtypes."""
    if isinstance(spelling, DType):
        return spelling
    name = spelling.__name__ if isinstance(spelling, type) else str(spelling)
    name = name.lower().removeprefix("torch.").removeprefix("dt_")
    if name not in _DTYPES:
        raise UnsupportedError(f"There is no dtype '{spelling}'.{suggestion(name, [dtype.value for dtype in DType])}")
    return _DTYPES[name]


def positional_attribute(op: Op) -> str | None:
    """The attribute that plain integers in second position stand for."""
    return "axes" if op.family is Family.REDUCE else "k" if op.name in _TOP_K else _SECOND_ARGUMENT.get(op.name)


def from_front(axis: int, rank: int) -> int:
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise ShapeError(f"The axis {axis!r} does not suit a tensor of rank {rank}.")
    return int(axis) % rank


def resolve_attributes(op: Op, given: Mapping[str, Any], inputs: Sequence[TensorType | None]) -> Attributes:
    """The IR's attributes. One that the op lacks, or needs and was not given, is an error."""
    attributes = {key if key in op.defaults else _ATTRIBUTE_ALIASES.get(key, key): _plain(given[key]) for key in given}
    shape = inputs[0].shape if inputs and inputs[0] else ()
    for key in ("to", "out_dtype", "indices_dtype", "dtype", "sent_as"):
        if attributes.get(key) is not None:
            attributes[key] = to_dtype(attributes[key])
    _resolve_axes(op, attributes, len(shape))
    if op.family in (Family.CONV, Family.POOL):
        _resolve_window(attributes, len(shape) - 2)
    if op.name in ("Reshape", "Expand") and isinstance(wanted := _as_tuple(attributes.get("shape")), tuple):
        attributes["shape"] = (_reshaped if op.name == "Reshape" else _expanded)(shape, wanted)
    _check_names(op, attributes, inputs)
    return attributes


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, list | range) or type(value) is tuple else value


def _as_tuple(value: Any) -> Any:
    return (value,) if isinstance(value, int) else value


def _resolve_axes(op: Op, attributes: dict[str, Any], rank: int) -> None:
    if op.family in (Family.NORM, Family.REDUCE) and "groups" not in attributes and "axis" not in op.defaults:
        axes = attributes.pop("axis", attributes.get("axes"))
        attributes["axes"] = axes if axes is not None else tuple(range(rank)) if op.family is Family.REDUCE else -1
    if op.family is Family.SORT or op.name in ("TopK", "SwiGlu"):
        attributes.setdefault("axis", -1)
    if attributes.get("axis") is not None:
        attributes["axis"] = from_front(attributes["axis"], rank)
    if attributes.get("axes") is not None:
        attributes["axes"] = tuple(sorted(from_front(axis, rank) for axis in _as_tuple(attributes["axes"])))
    if "perm" in attributes:
        attributes["perm"] = tuple(from_front(axis, rank) for axis in _as_tuple(attributes["perm"]))


def _resolve_window(attributes: dict[str, Any], rank: int) -> None:
    """One number stands for every axis, and CANN's leading ones for batch and channels are dropped."""
    for key in {"kernel", "strides", "dilations", "pads", "output_padding"} & attributes.keys():
        value = _as_tuple(attributes[key])
        value = value * rank if len(value) == 1 else value
        if key == "pads":
            value = value * 2 if len(value) == rank else value
        elif len(value) == rank + 2 and value[:2] == (1, 1):
            value = value[2:]
        attributes[key] = value


def _reshaped(old: Shape, wanted: Shape) -> Shape:
    if -1 not in wanted:
        return wanted
    known = math.prod(dim for dim in wanted if dim != -1)
    if wanted.count(-1) > 1 or known <= 0:
        raise ShapeError(f"The shape {list(wanted)} leaves the size of -1 open; give all sizes but one.")
    return tuple(math.prod(old) // known if dim == -1 else dim for dim in wanted)


def _expanded(old: Shape, wanted: Shape) -> Shape:
    padded = (1,) * len(wanted) + old
    return tuple(kept if dim == -1 else dim for dim, kept in zip(wanted, padded[len(old) :]))


class _Watched(dict[str, Any]):
    """Attributes that note which of them a shape rule reads."""

    def __init__(self, attributes: Attributes) -> None:
        super().__init__(attributes)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def _check_names(op: Op, attributes: dict[str, Any], inputs: Sequence[TensorType | None]) -> None:
    """An op's attributes are those with defaults and those that its shape rule reads."""
    watched = _Watched({**op.defaults, **attributes})
    try:
        op.infer(watched, *inputs)
    except ShapeError:
        return  # adding the node reports it, with the node's name
    except KeyError as error:
        raise ModelError(f"{op.name} needs the attribute {error}.") from None
    except (TypeError, AttributeError, IndexError, ValueError, ZeroDivisionError):
        described = [f"{x.dtype}{list(x.shape)}" if x else "none" for x in inputs]
        message = f"{op.name} cannot take the inputs ({', '.join(described)}) with the attributes {attributes}."
        raise ModelError(message) from None
    known = op.defaults.keys() | watched.read
    for key in sorted(attributes.keys() - known):
        if key not in ("axis", "axes") or (op.family is not Family.NORM and op.name != "SwiGlu"):
            raise ModelError(f"{op.name} has no attribute '{key}'.{suggestion(key, sorted(known))}")
        del attributes[key]  # filled in for its kind, but this op has no use for it
