"""A real program's flags: their names, their abbreviations, and the words that each takes."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from compiler.errors import OptionError
from npusim.serving.launch.shell import UNSET

Program = Literal["vllm", "bench", "sglang"]
_SHORT = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-n": "nnodes",
    "-r": "node_rank",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpl": "data_parallel_size_local",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-O": "optimization_level",
}
_NUMBER = re.compile(r"-[\d.]+")


class Known(NamedTuple):
    takes: Literal["", "=", "*"]
    """No value, one, or several."""
    is_harmless: bool


class Given(NamedTuple):
    """A flag with its value."""

    name: str
    """With underscores. A key of a JSON value follows after a dot."""
    value: Any
    words: int
    """How many it took, with itself."""


@cache
def flags_of(program: Program) -> dict[str, Known]:
    lists = tomllib.loads(Path(__file__).with_name("flags.toml").read_text(encoding="utf-8"))[program]
    flags = {}
    for kind, text in lists.items():
        for word in text.replace("-", "_").split():
            takes: Any = word[-1] if word[-1] in "=*" else ""
            flags[word.rstrip("=*")] = Known(takes, kind == "harmless")
    return flags


def is_flag(word: str) -> bool:
    return word.startswith("-") and not _NUMBER.fullmatch(word)


def read_flag(words: Sequence[str], flags: Mapping[str, Known]) -> Given | None:
    """The first of these words, with its values. None if the program has no such flag."""
    spelt, has_value, value = words[0].partition("=")
    if re.fullmatch(r"-O\d", spelt):
        return Given(_SHORT["-O"], spelt[2], 1)
    spelt, dot, key = spelt.partition(".")
    name = _SHORT.get(spelt) or spelt.removeprefix("--").replace("-", "_")
    if name not in flags and (plain := name.removeprefix("no_")) in flags and not flags[plain].takes:
        return Given(plain, False, 1)
    if name not in flags:
        longer = [own for own in flags if name and own.startswith(name)]
        if len(longer) > 1:
            choices = ", ".join(f"--{own.replace('_', '-')}" for own in longer[:6])
            raise OptionError(f"{spelt} is short for several flags: {choices}{', ...' * (len(longer) > 6)}.")
        if not longer:
            return None
        name = longer[0]
    takes, name = flags[name].takes, name + dot + key
    if has_value or not takes:
        return Given(name, value if has_value else True, 1)
    values = values_after(words)
    if not values and takes == "=":
        raise OptionError(f"{spelt} needs a value.")
    return Given(name, values, 1 + len(values)) if takes == "*" else Given(name, values[0], 2)


def values_after(words: Sequence[str]) -> list[str]:
    return list(words[1 : next((at for at in range(1, len(words)) if is_flag(words[at])), len(words))])


def entries(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A flag that holds a JSON object, as one entry for each of its keys. Any other is one entry."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        bare = re.compile(rf'("(?:[^"\\]|\\.)*")|{UNSET.pattern}', re.DOTALL)
        try:
            value = json.loads(bare.sub(lambda found: found[1] or f'"{found[0]}"', value))
        except (ValueError, RecursionError) as error:
            raise OptionError(f"--{name.replace('_', '-')} is not valid JSON: {error}.") from None
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from entries(f"{name}.{key}", inner)
    else:
        yield name, value
