"""Named arrays in .npz files, with no pickle."""

import io
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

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


def read_npz(path: PathLike) -> dict[str, np.ndarray[Any, Any]]:
    note_input(path)
    try:
        with zipfile.ZipFile(os.path.expanduser(path)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_NPZ_BYTES:
                raise LimitError(
                    f"'{path}' holds more than {MAX_NPZ_BYTES // 2**30} GiB of arrays. Use smaller inputs."
                )
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except FileNotFoundError:
        raise FileError(f"There is no file '{path}'. Check the path.") from None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(
            f"'{path}' is not an .npz file of numeric arrays ({error}). Write one with numpy.savez(FILE, name=array)."
        ) from None
