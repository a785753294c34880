"""atc's `--input-shape` syntax and its gear flags, as shapes with bounded symbols."""

import operator
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from compiler.errors import OptionError
from compiler.ir import Shape, symbol

MAX_GEARS = 100
MAX_SIZE = 2**48
Gears = tuple[dict[str, int], ...]
_Range = tuple[int, int]
_OPEN = (-1, -1)
_EXAMPLE = 'as in "x:1,3,224,224;y:1~8"'


def parse_shapes(
    input_shape: str | Mapping[str, Any] | None,
    *,
    dynamic_batch_size: str | Sequence[Any] | None = None,
    dynamic_image_size: str | Sequence[Any] | None = None,
    dynamic_dims: str | Sequence[Any] | None = None,
) -> tuple[dict[str, Shape], Gears]:
    """Shapes by input name, and the sizes of their symbols for each gear.

    `input_shape` is atc's text, or a mapping whose dimensions are sizes, -1, "1~8" or pairs such as (1, 8).
    """
    ranges = _ranges(input_shape)
    flags = {
        "--dynamic_batch_size": dynamic_batch_size,
        "--dynamic_image_size": dynamic_image_size,
        "--dynamic_dims": dynamic_dims,
    }
    given = {flag: value for flag, value in flags.items() if value is not None}
    if len(given) > 1:
        raise OptionError(f"{' and '.join(given)} exclude each other. Keep one.")
    open_axes = [(name, axis) for name, dims in ranges.items() for axis, dim in enumerate(dims) if dim == _OPEN]
    symbols: dict[tuple[str, int], str] = {}
    gears: Gears = ()
    if given:
        ((flag, value),) = given.items()
        if any(isinstance(dim, tuple) and dim != _OPEN for dims in ranges.values() for dim in dims):
            raise OptionError(f"{flag} cannot be combined with a range. Write -1 where the gears apply.")
        symbols = _gear_symbols(flag, open_axes, ranges)
        gears = _gears(flag, value, list(dict.fromkeys(symbols.values())))
    elif open_axes:
        raise OptionError(
            f"Axis {open_axes[0][1]} of '{open_axes[0][0]}' has no upper bound, and memory is planned for the bound. "
            "Give a range such as 1~8, or gears with --dynamic_batch_size, --dynamic_image_size or --dynamic_dims."
        )

    def dimension(name: str, axis: int, dim: int | _Range) -> int:
        if not isinstance(dim, tuple):
            return dim
        if dim != _OPEN:
            return symbol(f"{name}.{axis}", *dim)
        sizes = [gear[symbols[name, axis]] for gear in gears]
        return symbol(symbols[name, axis], min(sizes), max(sizes))

    return {name: tuple(dimension(name, *pair) for pair in enumerate(dims)) for name, dims in ranges.items()}, gears


def shapes_text(shapes: Mapping[str, Any]) -> str:
    """A mapping that `parse_shapes` takes, as atc's text."""

    def spelt(dim: int | _Range) -> str:
        return "-1" if dim == _OPEN else f"{dim[0]}~{dim[1]}" if isinstance(dim, tuple) else str(dim)

    return ";".join(f"{name}:{','.join(map(spelt, dims))}" for name, dims in _ranges(shapes).items())


def items(text: str, separator: str) -> list[str]:
    """Full-width punctuation, quotes, brackets and a trailing separator all read as the plain form."""
    plain = unicodedata.normalize("NFKC", text).strip().strip("\"'[]()")
    return [item.strip() for item in plain.strip().removesuffix(separator).split(separator)] if plain.strip() else []


def _ranges(input_shape: str | Mapping[str, Any] | None) -> dict[str, list[int | _Range]]:
    if isinstance(input_shape, str):
        shapes: dict[str, Any] = {}
        for entry in filter(str.strip, re.split("[;；]", input_shape.strip().strip("\"'"))):
            name, colon, dims = entry.replace("：", ":").rpartition(":")
            if not colon or not (name := name.strip()):
                raise OptionError(f"The input shape '{entry.strip()}' lacks its input's name. Write it {_EXAMPLE}.")
            if name in shapes:
                raise OptionError(f"The input '{name}' is given two shapes. Keep one.")
            shapes[name] = dims
        input_shape = shapes
    if not isinstance(input_shape, Mapping | None):
        raise OptionError(f"Input shapes must be a mapping from input name to shape, or text {_EXAMPLE}.")
    result = {}
    for name, shape in (input_shape or {}).items():
        if not hasattr(shape, "__iter__"):
            raise OptionError(f"The shape of '{name}' must be a sequence of sizes, not {shape!r}.")
        result[name] = [_dimension(name, dim) for dim in (items(shape, ",") if isinstance(shape, str) else shape)]
    return result


def _dimension(name: str, dim: Any) -> int | _Range:
    parts = dim.split("~") if isinstance(dim, str) else dim if isinstance(dim, tuple | list) else [dim]
    sizes = [_integer(part) for part in parts]
    match sizes:
        case [-1]:
            return _OPEN
        case [int(size)] if 0 <= size <= MAX_SIZE:
            return size
        case [int(lower), int(upper)] if 0 <= lower <= upper <= MAX_SIZE:
            return lower, upper
    raise OptionError(
        f"The shape of '{name}' has the dimension {dim!r}. Write a size up to 2^48, "
        f"or a range with both of its bounds, the lower first, {_EXAMPLE}."
    )


def _integer(value: Any) -> int | None:
    try:
        return value if isinstance(value, int) else int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        return None


def _gear_symbols(
    flag: str, open_axes: list[tuple[str, int]], ranges: Mapping[str, Sequence[Any]]
) -> dict[tuple[str, int], str]:
    if not open_axes:
        raise OptionError(f'{flag} needs a -1 in --input-shape, as in "x:-1,3,224,224".')
    if flag == "--dynamic_dims":
        return {(name, axis): f"{name}.{axis}" for name, axis in open_axes}
    if flag == "--dynamic_batch_size":
        for name, axis in open_axes:
            if axis:
                raise OptionError(f"{flag} allows -1 only in the first position of '{name}'. Use --dynamic_dims.")
        return dict.fromkeys(open_axes, "batch")
    symbols: dict[tuple[str, int], str] = {}
    for name in dict(open_axes):
        axes = [axis for other, axis in open_axes if other == name]
        if len(ranges[name]) != 4 or axes not in ([2, 3], [1, 2]):
            raise OptionError(f"{flag} needs -1 for the height and width of '{name}', in NCHW or NHWC, and no other.")
        symbols |= {(name, axes[0]): "height", (name, axes[1]): "width"}
    return symbols


def _gears(flag: str, value: str | Sequence[Any], names: list[str]) -> Gears:
    if isinstance(value, str):
        value = items(value, "," if flag == "--dynamic_batch_size" else ";")
    gears = []
    for entry in value if hasattr(value, "__iter__") else [value]:
        parts = items(entry, ",") if isinstance(entry, str) else entry if hasattr(entry, "__iter__") else [entry]
        sizes = [_integer(part) or 0 for part in parts]
        if len(sizes) != len(names) or not all(0 < size <= MAX_SIZE for size in sizes):
            raise OptionError(f"The gear {entry!r} of {flag} needs a positive size for each of: {', '.join(names)}.")
        gears.append(dict(zip(names, sizes)))
    if not 2 <= len(gears) <= MAX_GEARS:
        raise OptionError(f"{flag} needs 2 to {MAX_GEARS} gears, not {len(gears)}. For one size, use --input-shape.")
    if len({tuple(gear.values()) for gear in gears}) < len(gears):
        raise OptionError(f"{flag} lists a gear twice. Remove the repeat.")
    return tuple(gears)
