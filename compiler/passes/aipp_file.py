"""atc's --insert_op_conf: blocks of `aipp_op { key: value }`, in protobuf's text format."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from compiler.errors import OptionError, suggestion
from compiler.files import MAX_SETTINGS_BYTES, read_text
from compiler.ops.pixels import PLANES

_TOKEN = re.compile(r"""#.*|//.*|"[^"\n]*"|'[^'\n]*'|[{}\n]|[^\s{}:,;=\[\]#]+""")
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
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
    tokens, blocks = _tokens(path), []
    for line, word in tokens:
        if word.lower() != "aipp_op" or next(tokens, (line, ""))[1] != "{":
            raise _error(path, line, f"it has '{word:.40}' where a block must start, as in: aipp_op {{ ... }}.")
        blocks.append(_block(Block(path, line), tokens))
    if not blocks:
        raise _error(path, 1, "there is no block. Write: aipp_op { aipp_mode: static input_format: RGB888_U8 }.")
    return blocks


def _block(block: Block, tokens: Iterator[tuple[int, str]]) -> Block:
    for line, word in tokens:
        if word == "}":
            return block
        if (key := word.lower()) not in _KINDS:
            raise _error(block.path, line, f"AIPP has no key '{word:.40}'.{suggestion(key, _KINDS)}")
        block.lines[key], text = line, next(tokens, (line, "}"))[1]
        if text == "}" or (text.lower() in _KINDS and key != "related_input_name"):
            raise block.error(key, f"{key} has no value.")
        if block.values.setdefault(key, value := _value(block, key, text.strip("\"'"))) != value:
            raise block.error(key, f"{key} is given a second value. Keep one.")
    raise block.error("", "the block that starts here has no closing brace.")


def _value(block: Block, key: str, text: str) -> Any:
    kind = _KINDS[key]
    if kind is str:
        return text
    if kind is bool or isinstance(kind, tuple):
        choices = _TRUTHS if kind is bool else {choice.lower(): choice for choice in kind}
        if text.lower() not in choices:
            raise block.error(
                key, f"{key} is '{text:.40}'. npusim takes: {', '.join(choices if kind is bool else kind)}."
            )
        return choices[text.lower()]
    number = float(text.rstrip("fF")) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?[fF]?", text) else None
    if kind is float and number is not None:
        return number
    if number is None or not number.is_integer() or int(number) not in kind:
        wanted = "a number" if kind is float else f"a whole number from {kind[0]} to {kind[-1]}"
        raise block.error(key, f"{key} is '{text:.40}', but must be {wanted}.")
    return int(number)


def _tokens(path: str) -> Iterator[tuple[int, str]]:
    line = 1
    for word in _TOKEN.findall(unicodedata.normalize("NFKC", read_text(path, MAX_SETTINGS_BYTES))):
        if word == "\n":
            line += 1
        elif not word.startswith(("#", "//")):
            yield line, word


def _error(path: str, line: int, problem: str) -> OptionError:
    return OptionError(f"Line {line} of the AIPP file '{path}': {problem}")
