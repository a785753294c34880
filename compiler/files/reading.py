"""Reading files as people save them, within limits of size and nesting."""

import codecs
import json
import math
import os
import re
import tomllib
from itertools import islice
from typing import Any

from compiler.errors import FileError, LimitError, reason_of
from compiler.files.inputs import PathLike, note_input

MAX_TEXT_BYTES = 512 * 2**20
MAX_SETTINGS_BYTES = 16 * 2**20
MAX_KEY_PARTS = 32

_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "gb18030", "cp1252"]
"""Those that users have. Of several that fit a file, the first is taken: a short file says too little to rank them."""
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|(?://|#).*|,(?=(?:\s|(?://|#)[^\n]*\n)*[]}])')
"""A string, which stays; or a comment or a trailing comma, which go."""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])[ \t]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{MAX_KEY_PARTS}}}", re.MULTILINE)


def read_bytes(path: PathLike, max_bytes: int, first_lines: int | None = None) -> bytes:
    note_input(path)
    try:
        with open(os.path.expanduser(path), "rb") as file:
            if first_lines:
                start = b"".join(islice(iter(lambda: file.readline(MAX_SETTINGS_BYTES), b""), first_lines))
                return start + file.read(start.startswith(codecs.BOM_UTF16_LE))  # the second byte of its last newline
            too_large = os.fstat(file.fileno()).st_size > max_bytes
            data = bytearray()
            while not too_large and (chunk := file.read(2**22)):  # a pipe reports no size
                data += chunk
                too_large = len(data) > max_bytes
    except FileNotFoundError:
        raise FileError(f"There is no file '{path}'. Check the path.") from None
    except IsADirectoryError:
        raise FileError(f"'{path}' is a folder. Name a file in it.") from None
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot read '{path}': {reason_of(error)}.") from None
    if too_large:
        raise LimitError(f"'{path}' is larger than {max_bytes / 2**20:,.0f} MiB, the limit for this kind of file.")
    return bytes(data)


def read_text(path: PathLike, max_bytes: int = MAX_TEXT_BYTES, first_lines: int | None = None) -> str:
    """The text of a file in one of `_ENCODINGS`, with no BOM and with `\\n` ending its lines."""
    from charset_normalizer import from_bytes

    readings = from_bytes(read_bytes(path, max_bytes, first_lines), cp_isolation=_ENCODINGS, threshold=math.inf)
    reading = min(readings, key=lambda own: _ENCODINGS.index(own.encoding), default=None)
    if reading is None or "\0" in str(reading):
        raise FileError(f"'{path}' is not a text file. Save it as plain text in UTF-8.")
    return str(reading).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: PathLike) -> dict[str, Any]:
    text = read_text(path, MAX_SETTINGS_BYTES)
    if deep := _DEEP_KEY.search(text):  # the parser's memory grows with the square of a key's parts
        line = text.count("\n", 0, deep.start()) + 1
        raise LimitError(f"'{path}', line {line}: a key has more than {MAX_KEY_PARTS} parts, which is the limit.")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"'{path}' is not valid TOML: {error}.") from None
    if _depth(table) > MAX_KEY_PARTS:
        raise LimitError(f"'{path}' nests its tables more than {MAX_KEY_PARTS} deep, which is the limit.")
    return table


def read_json(path: PathLike, max_bytes: int = MAX_TEXT_BYTES) -> Any:
    text = read_text(path, max_bytes)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"'{path}' is not valid JSON: {error}.") from None


def without_comments(text: str) -> str:
    """JSON as people edit it, without its `//` and `#` comments and its trailing commas. Lines keep their numbers."""
    return _COMMENT.sub(lambda found: found[1] or "", text)


def _depth(table: dict[str, Any]) -> int:
    """How deep tables and lists lie inside each other."""
    depth = 0
    level: list[Any] = [table]
    while level:
        inside = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inside if isinstance(item, dict | list)]
        depth += 1
    return depth
