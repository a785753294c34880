"""Reading a model file without reading its weights.

Protobuf would copy every weight into memory. So the file is first skimmed at the level of its wire format: the bytes
of each large initializer are left out of what is parsed, and their place in the file is noted.
"""

import gzip
import mmap
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from compiler.errors import FileError, LimitError, ModelError
from compiler.ir.constant import FileSlice

MAX_FILE_BYTES = 2**31
"""Protobuf's own limit. Larger models keep their weights in external files."""
MAX_UNZIPPED_BYTES = 2**29
_SMALL_BYTES = 1024
_GRAPH, _INITIALIZER, _FLOAT_DATA, _RAW_DATA = 7, 5, 4, 9  # field numbers in onnx.proto

Buffer = bytes | mmap.mmap


@dataclass
class ModelFile:
    model: onnx.ModelProto
    path: Path | None = None
    skipped: dict[int, FileSlice] = field(default_factory=dict)
    """Where the values are, by position among the main graph's initializers."""


def read_model(path: Path) -> ModelFile:
    file = ModelFile(onnx.ModelProto(), path)
    try:
        with path.open("rb") as stream:
            start = stream.read(64)
            _check_start(path, start)
            if path.stat().st_size > MAX_FILE_BYTES:
                raise LimitError(f"'{path}' is over ONNX's limit of 2 GiB. Export it with external data.")
            if start.startswith(b"\x1f\x8b"):
                file.model.ParseFromString(_unzip(path, stream))
            else:
                with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    file.model.ParseFromString(_skim(data, str(path.resolve()), file.skipped))
    except (DecodeError, EOFError, zlib.error, gzip.BadGzipFile, UnicodeDecodeError):
        raise ModelError(f"'{path}' is truncated, or is not an ONNX model. Download or export it again.") from None
    except OSError as error:
        raise FileError(f"Cannot read '{path}': {error.strerror}.") from None
    return file


def _check_start(path: Path, start: bytes) -> None:
    if not start:
        raise ModelError(f"'{path}' is empty. Download or export it again.")
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"'{path}' is a Git LFS pointer, not the model. Run `git lfs pull` to fetch the model.")
    if start.startswith(b"PK\x03\x04"):
        raise ModelError(f"'{path}' is a zip archive, not an ONNX model. Unpack it, or export the model to ONNX.")


def _unzip(path: Path, stream: BinaryIO) -> bytes:
    stream.seek(0)
    chunks: list[bytes] = []
    with gzip.GzipFile(fileobj=stream) as unzipped:
        while chunk := unzipped.read(2**22):
            if not chunks:
                _check_start(path, chunk)
            chunks.append(chunk)
            if len(chunks) * 2**22 > MAX_UNZIPPED_BYTES:
                limit = MAX_UNZIPPED_BYTES >> 20
                raise LimitError(f"'{path}' unpacks to over the limit of {limit} MiB. Unpack it with gunzip first.")
    return b"".join(chunks)


def _skim(data: Buffer, path: str, skipped: dict[int, FileSlice]) -> bytes:
    def initializer(start: int, end: int, position: int) -> bytes:
        fields = list(_fields(data, start, end))
        values = [entry for entry in fields if entry[0] in (_RAW_DATA, _FLOAT_DATA)]
        if len(values) == 1 and values[0][3] - values[0][2] > _SMALL_BYTES:
            skipped[position] = FileSlice(path, values[0][2], values[0][3] - values[0][2])
            fields.remove(values[0])
        return b"".join(data[first:last] for _, first, _, last in fields)

    def graph(start: int, end: int) -> Iterator[bytes]:
        for number, first, body, last in _fields(data, start, end):
            if number == _INITIALIZER:
                yield _message(number, initializer(body, last, next(positions)))
            else:
                yield data[first:last]

    positions = iter(range(len(data)))
    return b"".join(
        _message(number, b"".join(graph(body, last))) if number == _GRAPH else data[first:last]
        for number, first, body, last in _fields(data, 0, len(data))
    )


def _fields(data: Buffer, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field of a message: its number, and where its tag starts, its body starts and it ends."""
    while at < end:
        tag, body = _varint(data, at, end)
        match tag & 7:
            case 0:
                last = _varint(data, body, end)[1]
            case 2:
                length, body = _varint(data, body, end)
                last = body + length
            case 1 | 5 as kind:
                last = body + (8 if kind == 1 else 4)
            case _:
                raise DecodeError
        if last > end or tag < 8:
            raise DecodeError
        yield tag >> 3, at, body, last
        at = last


def _varint(data: Buffer, at: int, end: int) -> tuple[int, int]:
    if at < end and (value := data[at]) < 128:
        return value, at + 1
    value = 0
    for index, byte in enumerate(data[at : min(at + 10, end)]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise DecodeError


def _message(number: int, body: bytes) -> bytes:
    head, length = bytearray([number << 3 | 2]), len(body)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes(head) + bytes([length]) + body
