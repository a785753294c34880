"""atc's --insert_op_conf: blocks of `aipp_op { key: value }`, in protobuf's text format."""

import math
import re
import unicodedata
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from compiler.errors import OptionError, suggestion
from compiler.files import MAX_SETTINGS_BYTES, read_text
from compiler.ops.pixels import PLANES

_WORD = re.compile(r""""[^"\n]*"|'[^'\n]*'|(related_input_name\s*:\s*)([^\s"'{}]+)|(//.*)|\w+|=""")
_SIZES = """related_input_rank src_image_size_w src_image_size_h load_start_pos_w load_start_pos_h crop_size_w
    crop_size_h resize_output_w resize_output_h left_padding_size right_padding_size top_padding_size
    bottom_padding_size max_src_image_size input_edge_idx raw_rgbir_to_f16_n"""
_SWITCHES = "crop resize padding csc_switch rbuv_swap_switch ax_swap_switch single_line_mode support_rotation"
_KINDS: dict[str, Any] = {
    "aipp_mode": ("static", "dynamic"),
    "input_format": tuple(PLANES),
    "related_input_name": str,
    **dict.fromkeys(_SIZES.split(), range(2**31)),
    **dict.fromkeys(_SWITCHES.split(), bool),
    **{f"matrix_r{row}c{column}": range(-(2**15), 2**15) for row in range(3) for column in range(3)},
    **{f"{side}_bias_{channel}": range(256) for side in ("input", "output") for channel in range(3)},
    **{f"{name}_chn_{channel}": float for name in ("mean", "min", "var_reci") for channel in range(4)},
    **dict.fromkeys(("padding_value", "cpadding_value"), float),
}
_CHOICES = {choice.lower(): choice for kind in _KINDS.values() if isinstance(kind, tuple) for choice in kind}
_QUOTES = "\"'"


@dataclass(slots=True)
class Block:
    path: str
    line: int
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def error(self, key: str, problem: str) -> OptionError:
        """At the key's line, or at the block's if the key is absent."""
        return _error(self.path, self.lines.get(key, self.line), problem)


def read_blocks(path: str) -> list[Block]:
    from google.protobuf import text_format

    text = _WORD.sub(_as_protobuf_spells_it, unicodedata.normalize("NFKC", read_text(path, MAX_SETTINGS_BYTES)))
    try:
        parsed = text_format.Parse(text, _file_message()())
    except text_format.ParseError as error:
        raise _error(path, error.GetLine() or text.rstrip().count("\n") + 1, _problem(str(error))) from None
    if not parsed.aipp_op:
        raise _error(path, 1, "there is no block. Write: aipp_op { aipp_mode: static input_format: RGB888_U8 }.")
    blocks: list[Block] = []
    for number, line in enumerate(text.split("\n"), 1):
        for key in re.findall(r"\w+", line.partition("#")[0]):
            if key == "aipp_op":
                blocks.append(Block(path, number))
            elif blocks:
                blocks[-1].lines.setdefault(key, number)
    for block, message in zip(blocks, parsed.aipp_op):
        block.values = {own.name: _checked(block, own.name, value) for own, value in message.ListFields()}
    return blocks


def _as_protobuf_spells_it(word: re.Match[str]) -> str:
    """People also write capitals, `=`, `//` comments, and an input's name without quotes."""
    if word[1]:
        return f'{word[1]}"{word[2]}"'
    if word[3]:
        return ""
    if word[0].strip(_QUOTES).lower() in _CHOICES:
        return f'"{_CHOICES[word[0].strip(_QUOTES).lower()]}"'
    return word[0] if word[0][0] in _QUOTES else word[0].lower().replace("=", ":")


def _problem(message: str) -> str:
    if unknown := re.search(r'no field named "(.*?)"', message):
        return f"AIPP has no key '{unknown[1]:.40}'.{suggestion(unknown[1], ['aipp_op', *_KINDS])}"
    if wrong := re.search(r"Couldn't parse (float|integer): (.*)", message):
        return f"'{wrong[2]:.40}' must be a {'number' if wrong[1] == 'float' else 'whole number'}."
    if re.search(r'Expected "}"', message):
        return "a block has no closing brace."
    if "Expected string" in message:
        return f"npusim takes these modes and formats: {', '.join(_CHOICES.values())}."
    return f"it is not protobuf's text format: {message.partition(' : ')[2]:.200}"


def _checked(block: Block, key: str, value: Any) -> Any:
    kind = _KINDS[key]
    if isinstance(kind, tuple) and value not in kind:
        raise block.error(key, f"{key} is '{value:.40}'. npusim takes: {', '.join(kind)}.")
    if isinstance(kind, range) and value not in kind:
        raise block.error(key, f"{key} is {value}, but must be a whole number from {kind[0]} to {kind[-1]}.")
    if kind is float and not math.isfinite(value):
        raise block.error(key, f"{key} is {value}, but must be a number.")
    return value


@cache
def _file_message() -> Any:
    """The class of a whole file, made from `_KINDS`."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    spec = descriptor_pb2.FieldDescriptorProto
    types = {bool: spec.TYPE_BOOL, float: spec.TYPE_DOUBLE}
    schema = descriptor_pb2.FileDescriptorProto(name="aipp.proto")
    block = schema.message_type.add(name="Block")
    for number, (key, kind) in enumerate(_KINDS.items(), 1):
        held = spec.TYPE_INT64 if isinstance(kind, range) else types.get(kind, spec.TYPE_STRING)
        block.field.add(name=key, number=number, type=held, label=spec.LABEL_OPTIONAL)
    whole = schema.message_type.add(name="File")
    whole.field.add(name="aipp_op", number=1, type=spec.TYPE_MESSAGE, type_name="Block", label=spec.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("File"))


def _error(path: str, line: int, problem: str) -> OptionError:
    return OptionError(f"Line {line} of the AIPP file '{path}': {problem}")
