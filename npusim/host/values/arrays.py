"""Named arrays in .npz files, with no pickle."""

import io
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from compiler.errors import FileError, LimitError
from compiler.files import PathLike, note_input
from compiler.ir import DType

MAX_NPZ_BYTES = 16 * 2**30


def npz_bytes(arrays: Mapping[str, np.ndarray[Any, Any]]) -> bytes:
    """Any name will do, and equal arrays give equal bytes. Dtypes that numpy lacks are widened, which is exact."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            array = np.asarray(array)
            if not hasattr(np, array.dtype.name):
                array = array.astype(np.float32 if DType.of(array.dtype).is_float else np.int8)
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return buffer.getvalue()


class Outline(NamedTuple):
    """What an array's header says."""

    shape: tuple[int, ...]
    nbytes: int


def read_npz(path: PathLike, content: bytes | None = None) -> dict[str, np.ndarray[Any, Any]]:
    """`content` is the file's, if that has been read already."""
    with _opened(path, content) as members:
        return {name: np.lib.format.read_array(member, allow_pickle=False) for name, member in members}


def outlines_in(path: PathLike) -> dict[str, Outline]:
    """It unpacks no data, so arrays that do not suit a model are refused at once, however large they are."""
    outlines = {}
    with _opened(path) as members:
        for name, member in members:
            major, _ = np.lib.format.read_magic(member)
            read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            shape, _, dtype = read_header(member)
            outlines[name] = Outline(shape, math.prod(shape) * dtype.itemsize)
    return outlines


@contextmanager
def _opened(path: PathLike, content: bytes | None = None) -> Iterator[Iterator[tuple[str, IO[bytes]]]]:
    note_input(path)
    try:
        with zipfile.ZipFile(os.path.expanduser(path) if content is None else io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_NPZ_BYTES:
                raise LimitError(
                    f"'{path}' holds more than {MAX_NPZ_BYTES // 2**30} GiB of arrays. Use smaller inputs."
                )
            yield ((name.removesuffix(".npy"), archive.open(name)) for name in archive.namelist())
    except FileNotFoundError:
        raise FileError(f"There is no file '{path}'. Check the path.") from None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(
            f"'{path}' is not an .npz file of numeric arrays ({error}). Write one with numpy.savez(FILE, name=array)."
        ) from None
