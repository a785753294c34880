"""JSON for everything that npusim writes."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # numpy's scalars and arrays
        return value.tolist()
    if isinstance(value, int):  # a symbolic dimension counts at its bound
        return int(value)
    if isinstance(value, tuple):
        return list(value)
    return getattr(value, "__name__", None) or type(value).__name__  # a user's pass or partitioner


_ENCODER = msgspec.json.Encoder(enc_hook=_plain)
json_lines = _ENCODER.encode_lines


def json_bytes(value: Any) -> bytes:
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:  # a file's name that is not UTF-8
        import json

        return json.dumps(msgspec.to_builtins(value, enc_hook=_plain), ensure_ascii=False).encode("utf-8", "replace")


def json_text(value: Any) -> str:
    return json_bytes(value).decode()


def plain(value: Any) -> Any:
    """The value as it reads back from JSON."""
    return msgspec.json.decode(json_bytes(value))
