"""The plan file: a fixed header, the plan as compressed MessagePack, then the bytes of its weights."""

import os
import struct
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO

from compiler.errors import Error, FileError, LimitError, OptionError, PlanError
from compiler.files import PathLike, replacing
from compiler.ir import DType
from compiler.ir.constant import Absent, FileSlice, Inline, Recipe
from compiler.ops.constants import unpack_nibbles
from compiler.plan.checker import check_plan
from compiler.plan.encoding import decode_plan, encode_plan
from compiler.plan.plan import Plan

FORMAT_VERSION = 3
MAGIC = b"\x89NPUPLAN\r\n\x1a\n"
"""Its high bit and line endings show up a transfer in text mode."""
PLAN_FILE = "a plan"
MAX_DESCRIPTION_BYTES = 2**30
_HEADER = struct.Struct(f"<{len(MAGIC)}sIQQ")  # magic, version, description bytes, weight bytes
_CHECKSUM = struct.Struct("<I")  # CRC-32 of all that comes before it, at the end of the file
_HELD_WEIGHT_BYTES = 2**30
"""Weights up to this total are loaded with the plan, which then no longer needs its file."""
_CHUNK_BYTES = 2**24


def is_plan_file(path: PathLike) -> bool:
    try:
        if not os.path.isfile(path := os.path.expanduser(path)):
            return False
        with open(path, "rb") as file:
            return file.read(8) == MAGIC[:8]
    except (OSError, ValueError):
        return False


def _is_intact(path: PathLike) -> bool:
    """Whether it is a plan whose checksum holds, so that nobody has changed it."""
    if not is_plan_file(path):
        return False
    with open(path, "rb") as file:
        return _checksum_holds(file)


def _checksum_holds(file: BinaryIO) -> bool:
    file.seek(0)
    checksum = 0
    for chunk in _chunks(file, os.fstat(file.fileno()).st_size - _CHECKSUM.size):
        checksum = zlib.crc32(chunk, checksum)
    return file.read() == _CHECKSUM.pack(checksum)


def save_plan(plan: Plan, path: PathLike) -> list[str]:
    """Write the plan with the weights that exist; return a warning for each file that lacked its weights.

    Seeded weights stay seeds, and absent ones stay absent.
    """
    if not isinstance(plan, Plan):
        raise OptionError(f"save_plan takes a plan, then a path, not a {type(plan).__name__}. Use npusim.compile.")
    weights = _Weights()
    description = zlib.compress(encode_plan(plan, weights.store), 1)
    header = _HEADER.pack(MAGIC, FORMAT_VERSION, len(description), weights.nbytes)
    with replacing(path, PLAN_FILE, _is_intact) as scratch, open(scratch, "wb") as file:
        file.write(header + description)
        checksum = zlib.crc32(header + description)
        for chunk in weights.chunks():
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.write(_CHECKSUM.pack(checksum))
    return [
        f"'{name}' is missing or cut short, so the plan lacks {count:,} of its weights. It gives times, but no values."
        for name, count in Counter(recipe.path for recipe in weights.lacking).items()
    ]


def load_plan(path: PathLike) -> Plan:
    """Read a plan, and put it through the plan checker."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return _read(file, path)
    except FileNotFoundError:
        raise FileError(f"There is no file '{path}'. Check the path.") from None
    except OSError as error:
        raise FileError(f"Cannot read '{path}': {error.strerror}.") from None


class _Weights:
    """Equal bytes, and equal slices of a file, are stored once."""

    def __init__(self) -> None:
        self.places: dict[Inline | FileSlice, tuple[int, int]] = {}
        self.lacking: set[FileSlice] = set()
        self.nbytes = 0

    def store(self, recipe: Inline | FileSlice) -> Absent | tuple[int, int]:
        if recipe not in self.places:
            length = len(recipe.data) if isinstance(recipe, Inline) else recipe.length
            if isinstance(recipe, FileSlice) and not (
                os.access(recipe.path, os.R_OK)
                and os.path.isfile(recipe.path)
                and os.path.getsize(recipe.path) >= recipe.offset + length
            ):
                self.lacking.add(recipe)
                return Absent(f"'{os.path.basename(recipe.path)}' was missing or cut short when the plan was saved")
            self.places[recipe] = self.nbytes, length
            self.nbytes += length
        return self.places[recipe]

    def chunks(self) -> Iterator[bytes]:
        for recipe in self.places:
            if isinstance(recipe, Inline):
                yield recipe.data
            else:
                with open(recipe.path, "rb") as file:
                    file.seek(recipe.offset)
                    yield from _chunks(file, recipe.length)


def _chunks(file: BinaryIO, nbytes: int) -> Iterator[bytes]:
    for start in range(0, nbytes, _CHUNK_BYTES):
        yield file.read(min(_CHUNK_BYTES, nbytes - start))


def _read(file: BinaryIO, path: PathLike) -> Plan:
    def damaged(how: str) -> PlanError:
        return PlanError(f"The plan '{path}' is damaged: {how}. Copy it again, or compile the model again.")

    header = file.read(_HEADER.size)
    if not header.startswith(MAGIC[:8]):
        raise PlanError(f"'{path}' is not a plan file. Make one with `npusim compile MODEL -o PLAN`.")
    if len(header) < _HEADER.size:
        raise damaged("it is cut short")
    magic, version, description_bytes, weight_bytes = _HEADER.unpack(header)
    if magic != MAGIC:
        raise damaged("it was copied as text")
    if version > FORMAT_VERSION:
        raise PlanError(
            f"The plan '{path}' has format version {version}, and this npusim reads up to {FORMAT_VERSION}. "
            "Upgrade npusim, or compile the model again."
        )
    weights_start = _HEADER.size + description_bytes
    expected, size = weights_start + weight_bytes + _CHECKSUM.size, os.fstat(file.fileno()).st_size
    if size != expected:
        raise damaged(f"it has {size:,} bytes, and should have {expected:,}")
    if not _checksum_holds(file):
        raise damaged("its checksum does not match")

    def fetch(offset: int, length: int, dtype: DType, nibbles: int | None) -> Recipe:
        if not 0 <= offset <= offset + length <= weight_bytes:
            raise damaged("a weight lies outside it")
        if dtype.bits >= 8 and weight_bytes > _HELD_WEIGHT_BYTES:
            return FileSlice(os.path.abspath(file.name), weights_start + offset, length)
        file.seek(weights_start + offset)
        data = file.read(length)
        return Inline(data if nibbles is None else unpack_nibbles(data, dtype, nibbles).tobytes())

    try:
        file.seek(_HEADER.size)
        decompressor = zlib.decompressobj()
        description = decompressor.decompress(file.read(description_bytes), MAX_DESCRIPTION_BYTES)
        if decompressor.unconsumed_tail:
            raise LimitError(f"The plan '{path}' describes more than 1 GiB of tasks, which is the limit.")
        plan = decode_plan(description, version, fetch)
        check_plan(plan)
    except (Error, OSError, MemoryError):
        raise
    except Exception as error:  # whatever follows from contents that only look like a plan
        raise damaged(f"its contents are not a plan ({type(error).__name__}: {error})") from error
    return plan
