"""A picture as a vision tower gets it, after its preprocessor has resized it."""

import math
import re
from typing import NamedTuple

from compiler.errors import OptionError
from workloads.llm.blocks import Tower

USUAL_SIZE = "720x1280"


class Picture(NamedTuple):
    tiles: int
    rows: int
    columns: int
    """This and the one before count the patches of a tile."""
    tokens: int


def size_of(text: str) -> tuple[int, int]:
    """From HxW, or one number for a square."""
    match = re.fullmatch(r"\s*([1-9][0-9]{0,4})\s*(?:[x×*,]\s*([1-9][0-9]{0,4}))?\s*", str(text), re.IGNORECASE)
    if not match:
        raise OptionError(
            f"A picture's size is its height and width, each from 1 to 99,999 pixels, such as 720x1280, "
            f"not '{text!s:.40}'."
        )
    return int(match[1]), int(match[2] or match[1])


def picture_of(tower: Tower, size: str) -> Picture:
    height, width = size_of(size)
    if tower.side:
        tiles, side = _tiles(tower, height, width), tower.side // tower.patch
        return Picture(tiles, side, side, tiles * (side // tower.merge) ** 2)
    unit, (least, most) = tower.patch * tower.merge, tower.pixels
    rows, columns = round(height / unit), round(width / unit)
    if rows * columns * unit**2 > most:
        rows, columns = (max(1, math.floor(own * math.sqrt(most / height / width) / unit)) for own in (height, width))
    elif rows * columns * unit**2 < least:
        rows, columns = (math.ceil(own * math.sqrt(least / height / width) / unit) for own in (height, width))
    return Picture(1, rows * tower.merge, columns * tower.merge, rows * columns)


def most_tokens(tower: Tower) -> int:
    """Those of the largest picture."""
    if not tower.side:
        return tower.pixels[1] // (tower.patch * tower.merge) ** 2
    return (tower.most_tiles + (tower.most_tiles > 1)) * (tower.side // tower.patch // tower.merge) ** 2


def _tiles(tower: Tower, height: int, width: int) -> int:
    """The grid that is nearest in shape; of equal ones, the largest that the picture half fills. Then a thumbnail."""
    counts = range(1, min(tower.most_tiles, 256) + 1)
    best, least = 1, math.inf
    for count, across in sorted(
        (rows * across, across) for rows in counts for across in counts if rows * across in counts
    ):
        error = abs(width / height - across**2 / count)
        if error < least - 1e-12 or (error < least + 1e-12 and 2 * height * width > count * tower.side**2):
            best, least = count, error
    return best + (best > 1)
