"""Convolution and its gradient, as products on the Cube: output positions by output channels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from compiler.ir import DType, Shape
from compiler.tile.errors import KernelError
from compiler.tile.language.cube import ReLuType, clamped, extras_of
from compiler.tile.language.operations import record, result_types
from compiler.tile.language.options import get_option, set_option
from compiler.tile.language.scalars import fixed, fixed_shape
from compiler.tile.language.tensors import Tensor, dtype_of, live

_L0_TILE = (128, 64, 128)
"""m, k and n, where the kernel leaves them open."""


class TileL1Info(NamedTuple):
    """The rows and columns that are loaded follow from those of the output, so `tileHin` and `tileWin` are hints."""

    tileHin: int = 1
    tileHout: int = 1
    tileWin: int = 16
    tileWout: int = 16
    tileCinFmap: int = 16
    tileCinWeight: int = 16
    tileN: int = 16
    tileBatch: int = 1


class TileL0Info(NamedTuple):
    tileH: int = 1
    tileW: int = 16
    tileK: int = 16
    tileN: int = 16


class ConvBpTileL1Info(NamedTuple):
    tileML1: int = 16
    tileKL1: int = 16
    tileNL1: int = 16


class ConvBpTileL0Info(NamedTuple):
    tileML0: int = 16
    tileKL0: int = 16
    tileNL0: int = 16


def set_conv_tile_shapes(tile_l1_info: TileL1Info, tile_l0_info: TileL0Info | None = None) -> None:
    set_option("conv_tile_shapes", (tile_l1_info, tile_l0_info))


def set_convbp_input_tile_shapes(tile_l1_info: ConvBpTileL1Info, tile_l0_info: ConvBpTileL0Info | None = None) -> None:
    set_option("convbp_tile_shapes", (tile_l1_info, tile_l0_info))


def get_conv_tile_shapes() -> tuple[TileL1Info, TileL0Info, bool]:
    l1, l0 = get_option("conv_tile_shapes", (TileL1Info(), None))
    return l1, l0 or TileL0Info(), l0 is not None


def get_convbp_input_tile_shapes() -> tuple[ConvBpTileL1Info, ConvBpTileL0Info]:
    l1, l0 = get_option("convbp_tile_shapes", (ConvBpTileL1Info(), None))
    return l1, l0 or ConvBpTileL0Info()


def conv(
    input_conv: Tensor,
    weight: Tensor,
    out_dtype: Any,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    *,
    groups: int = 1,
    transposed: bool = False,
    output_paddings: Sequence[int] = (),
    extend_params: Mapping[str, Any] | None = None,
) -> Tensor:
    """Over 1 to 3 axes, channels first. `paddings` lists what goes before and after each axis in turn."""
    if transposed or any(output_paddings):
        raise KernelError("as in PyPTO, conv cannot be transposed. Use conv_backward_input.")
    extras, (l1, l0) = extras_of(extend_params, ("bias_tensor", "relu_type")), _tiles("conv", TileL1Info)
    settings = _settings(input_conv, weight, out_dtype, strides, paddings, dilations, groups)
    settings["relu"] = extras.get("relu_type") is ReLuType.RELU
    operands = [input_conv, weight, *(live(x) for x in [extras.get("bias_tensor")] if x is not None)]
    if operands[2:] and operands[2].sizes != weight.sizes[:1]:
        raise KernelError(f"the bias needs the shape {weight.shape[:1]}, not {operands[2].shape}.")
    depth = min(l1.tileCinFmap, l1.tileCinWeight) * math.prod(weight.sizes[2:])
    inner = l0 and (l0.tileH * l0.tileW, l0.tileK, l0.tileN)
    return _recorded("Conv", operands, settings, (l1.tileHout * l1.tileWout, depth, l1.tileN), inner)


def conv_backward_input(
    grad_output: Tensor,
    input_size: Sequence[int],
    weight: Tensor,
    out_dtype: Any,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    *,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv` with respect to its input, whose shape is `input_size`."""
    (l1, l0), sizes = _tiles("convbp", ConvBpTileL1Info), fixed_shape(input_size, "input_size")
    settings = _settings(grad_output, weight, out_dtype, strides, paddings, dilations, groups) | {"output_padding": ()}
    least = result_types("ConvTranspose", settings, [grad_output, weight])[0].shape
    extra = tuple(size - own for size, own in zip(sizes[2:], least[2:]))
    fits = sizes[:2] == least[:2] and len(sizes) == len(least) and all(0 <= a < b for a, b in zip(extra, strides))
    if groups != 1 or not fits:
        raise KernelError(f"this needs one group, and an input_size from {list(least)} to less than a stride more.")
    return _recorded("ConvTranspose", [grad_output, weight], settings | {"output_padding": extra}, l1, l0)


def _tiles(name: str, kind: type) -> Any:
    l1, l0 = get_option(f"{name}_tile_shapes", (None, None))
    if not isinstance(l1, kind) or min(fixed_shape((*l1, *(l0 or ())), "a tile")) < 1:  # type: ignore[misc]
        call = "set_conv_tile_shapes" if name == "conv" else "set_convbp_input_tile_shapes"
        raise KernelError(f"call {call} first, with a {kind.__name__} of positive sizes.")
    return l1, l0


def _settings(x: Tensor, weight: Tensor, out_dtype: Any, *window: Any) -> dict[str, Any]:
    strides, paddings, dilations = map(fixed_shape, window, ("strides", "paddings", "dilations"))
    if live(x).dtype is not live(weight).dtype or not x.dtype.is_float or fixed(window[3], "groups") < 1:
        raise KernelError(f"a convolution needs a group, and operands of one float dtype, not {x} and {weight}.")
    geometry = {"strides": strides, "pads": paddings[::2] + paddings[1::2], "dilations": dilations, "groups": window[3]}
    return geometry | {"out_dtype": dtype_of(out_dtype), "sum_dtype": DType.FP32, "relu": False}


def _recorded(op: str, operands: list[Tensor], settings: dict[str, Any], l1: Shape, l0: Shape | None) -> Tensor:
    x, weight = operands[:2]
    types, spatial = result_types(op, settings, operands), tuple(range(2, x.dim))
    channels, groups = (1, None) if op == "Conv" else (None, 1), settings["groups"]
    axes = [(0, None, *spatial), (*channels, *(None for _ in spatial)), (1,)][: len(operands)]
    tile = [size for inner, outer in zip(l0 or _L0_TILE, l1) for size in (min(inner, outer), outer)]
    _, outputs, *image = types[0].shape
    sizes = math.prod(image), x.sizes[1] // groups * math.prod(weight.sizes[2:]), outputs // groups
    return record(op, operands, settings, types=types, axes=axes, tile=clamped((*tile, 0), sizes, x.dtype))[0]
