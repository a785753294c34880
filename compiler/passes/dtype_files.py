"""atc's three files that set the dtypes of single layers: keep_dtype, customize_dtypes and modify_mixlist."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from compiler.errors import OptionError, suggestion
from compiler.files import MAX_SETTINGS_BYTES, read_text
from compiler.files.reading import without_comments
from compiler.ir import DType

_BY_TYPE = re.compile(r"optype\s*(:+)\s*(.*)", re.IGNORECASE)
_CUSTOM = re.compile(r"(.+?)\s*:+\s*inputdtype\s*:(.+?)[,;]\s*outputdtype\s*:(.+)", re.IGNORECASE)
_QUOTED = re.compile(r'\s*("(?:[^"\\]|\\.)*")[\s,;]*(#.*)?')
_FLOATS = {
    **dict.fromkeys(("float16", "fp16"), DType.FP16),
    **dict.fromkeys(("float32", "float", "fp32"), DType.FP32),
    **dict.fromkeys(("bfloat16", "bf16"), DType.BF16),
}
_LISTS, _EDITS = ("black-list", "white-list", "gray-list"), ("to-add", "to-remove")
_MIXLIST_EXAMPLE = 'Write {"black-list": {"to-add": ["ReduceSum"]}, "white-list": {"to-remove": ["Conv2D"]}}.'


class Selector(NamedTuple):
    name: str
    by_type: bool
    place: str
    """Where the user wrote it, as the start of a sentence."""


class Custom(NamedTuple):
    selector: Selector
    input: DType
    output: DType


class MixEdit(NamedTuple):
    selector: Selector
    list_name: str
    add: bool


def selector(text: str, place: str) -> Selector:
    """A layer's name, or `OpType::NAME`."""
    if not (typed := _BY_TYPE.fullmatch(text.replace("：", ":"))):
        return Selector(text, False, place)
    if typed[1] != "::" or not re.fullmatch(r"\w+", typed[2]):
        raise OptionError(f"{place} has '{text:.80}'. Write an op's type as OpType::Relu, one to a line.")
    return Selector(typed[2], True, place)


def read_kept(path: str) -> list[Selector]:
    return [selector(text, place) for text, place in _lines(path, "keep-dtype")]


def kept_text(layers: Iterable[str]) -> str:
    """A keep-dtype file. A name that a bare line would not give back, such as `#total`, is written as a JSON string."""
    lines = [layer if _entry_of(layer) == layer and layer.isprintable() else json.dumps(layer) for layer in layers]
    return "".join(f"{line}\n" for line in lines)


def read_custom(path: str) -> Iterator[Custom]:
    for text, place in _lines(path, "customize-dtypes"):
        if not (parts := _CUSTOM.fullmatch(unicodedata.normalize("NFKC", text))):
            raise OptionError(f"{place} is not of the form NAME::InputDtype:float16,float16,OutputDtype:float32.")
        yield Custom(selector(parts[1], place), _first_float(parts[2], place), _first_float(parts[3], place))


def _first_float(names: str, place: str) -> DType:
    """Indices and masks among an op's operands keep their dtypes."""
    spelt = [name.strip().lower().removeprefix("dt_") for name in names.split(",")]
    for name in spelt:
        if name not in _FLOATS and not re.fullmatch(r"u?int\d+|bool", name):
            raise OptionError(f"{place} has the dtype '{name:.40}'.{suggestion(name, _FLOATS)}")
    if not (floats := [_FLOATS[name] for name in spelt if name in _FLOATS]):
        raise OptionError(f"{place} asks for {spelt[0]}. A layer can be set to float16, bfloat16 or float32.")
    return floats[0]


def _lines(path: str, kind: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_text(path, MAX_SETTINGS_BYTES).split("\n"), 1):
        if text := _entry_of(line):
            yield text, f"Line {number} of the {kind} file '{path}'"


def _entry_of(line: str) -> str:
    """What a line says, without its comment and the marks around it."""
    if quoted := _QUOTED.fullmatch(line):
        with suppress(ValueError):
            return str(json.loads(quoted[1]))
    return re.sub(r"(^|\s)#.*", "", line).strip().strip(",;").strip().strip("\"'")


def read_mixlist(path: str) -> Iterator[MixEdit]:
    text = without_comments(unicodedata.normalize("NFKC", read_text(path, MAX_SETTINGS_BYTES)))
    reached = 0

    def place(word: Any = None) -> str:
        """Words are asked for in the order of the file."""
        nonlocal reached
        if isinstance(word, str):
            reached = max(reached, text.find(json.dumps(word, ensure_ascii=False), reached))
        return f"Line {text.count(chr(10), 0, reached) + 1} of the mix list '{path}'"

    def refuse(problem: str) -> NoReturn:
        raise OptionError(f"{place()} {problem} {_MIXLIST_EXAMPLE}")

    def entries(table: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if not isinstance(table, tuple):
            refuse(f"needs an object with the keys {' or '.join(keys[:2])}.")
        for key, value in table:
            place(key)
            if (plain := key.strip().lower().replace("_", "-").replace("grey", "gray")) not in keys:
                refuse(f"has the key '{key:.40}'.{suggestion(plain, keys)}")
            yield plain, value

    try:
        document = json.loads(text, object_pairs_hook=tuple)
    except (json.JSONDecodeError, RecursionError) as error:
        reached = getattr(error, "pos", 0)
        refuse(f"is not valid JSON: {getattr(error, 'msg', 'it nests too deeply').lower()}.")
    for list_name, edits in entries(document, _LISTS):
        for edit, names in entries(edits, _EDITS):
            for name in names if isinstance(names, list) else [names]:
                if not isinstance(name, str):
                    refuse(f"has {name!r:.40} where the type of an op belongs.")
                yield MixEdit(Selector(name.strip(), True, place(name)), list_name, edit == "to-add")
