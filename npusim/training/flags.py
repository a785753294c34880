"""A model and keywords as a user gives them, with launch scripts and any of Megatron's flags, as npusim's own."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from compiler.declared import flag_of
from compiler.errors import FileError, OptionError, UnsupportedError, suggestion
from compiler.files import PathLike
from npusim.serving.launch.flags import is_flag, values_after
from npusim.serving.launch.resolving import SCRIPTS
from npusim.serving.launch.shell import UNSET, Word, read_commands
from npusim.training.options import NAMES, OF_SETTINGS, TRAINING_OPTIONS

_PROGRAM = re.compile(r"(pretrain|posttrain|finetune|train)\w*\.py")
_OFF_IN_MEGATRON = (
    *("bf16", "sequence_parallel", "use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"),
    *("use_flash_attn", "use_fused_rmsnorm", "use_fused_swiglu", "use_fused_rotary_pos_emb", "moe_grouped_gemm"),
)
MEGATRON_DEFAULTS: dict[str, Any] = dict.fromkeys(_OFF_IN_MEGATRON, False) | {"moe_token_dispatcher_type": "allgather"}
"""Where they differ from the usual recipe."""


class Foreign(NamedTuple):
    group: str
    """Its list in flags.toml."""
    takes: str
    only: Any = None


class Request(NamedTuple):
    keywords: dict[str, Any]
    """Those of `Training` and of the settings."""
    sizes: dict[str, Any]
    """Flags that describe the model."""
    ignored: list[str]
    warnings: list[str]


class _Unset(NamedTuple):
    problem: str


@cache
def foreign_flags() -> dict[str, Foreign]:
    lists = tomllib.loads(Path(__file__).with_name("flags.toml").read_text(encoding="utf-8"))
    flags = {name.replace("-", "_"): Foreign("only", "=", value) for name, value in lists.pop("only").items()}
    for group, text in lists.items():
        for word in text.replace("-", "_").split():
            flags[word.rstrip("=*")] = Foreign(group, word[-1] if word[-1] in "=*" else "")
    return flags


def name_of(word: str) -> str:
    return word.partition("=")[0].lstrip("-").replace("-", "_")


def request_of(keywords: Mapping[str, Any]) -> Request:
    """What is given here wins over the scripts."""
    given = {NAMES.get(name, name): value for name, value in keywords.items() if value is not None}
    paths = given.pop(SCRIPTS, ())
    request, scripted = Request({}, {}, [], []), dict[str, Any]()
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        scripted = MEGATRON_DEFAULTS | scripted | _read_script(path, request.ignored)
    values = scripted | given
    if scripted and (
        unstated := [flag_of(name) for name in ("attention_dropout", "hidden_dropout") if name not in values]
    ):
        request.warnings.append(f"Without {' and '.join(unstated)} 0, Megatron drops a tenth. Dropout is not timed.")
    if scripted and "bf16" in given and "fp16" not in given:
        values["fp16"] = False
    elif scripted and given.get("fp16") and "bf16" not in given:
        values["bf16"] = False
    for name, value in values.items():
        _sort(name, value, request)
    if request.ignored:
        request.warnings.append(f"npusim does not know these flags, so they are ignored: {', '.join(request.ignored)}.")
    return request


def _sort(name: str, value: Any, request: Request) -> None:
    foreign = foreign_flags().get(name)
    if foreign and (foreign.group == "harmless" or value is False):
        return
    if isinstance(value, _Unset):
        raise OptionError(f"{value.problem}. Give {flag_of(name)} on the command line.")
    if name in TRAINING_OPTIONS or name in OF_SETTINGS:
        request.keywords[name] = value
    elif not foreign:
        known = [*NAMES, *OF_SETTINGS, *foreign_flags()]
        raise OptionError(f"Training has no option '{name}'.{suggestion(name, known)}")
    elif foreign.group == "model":
        request.sizes[name] = value
    elif foreign.group == "shorter":
        request.warnings.append(
            f"With {flag_of(name)}, the data decides lengths. Each sequence is timed as one full text."
        )
    elif foreign.group == "refused":
        raise UnsupportedError(f"{flag_of(name)} changes a step's time, and is not simulated. Leave it out.")
    elif not re.fullmatch(rf"{foreign.only}(\.0*)?", str(value).lower()):
        raise UnsupportedError(
            f"{flag_of(name)} {value} changes a step's time, and is not simulated. Give {flag_of(name)} {foreign.only}."
        )


def _read_script(path: PathLike, ignored: list[str]) -> dict[str, Any]:
    launches = [
        (command.words[:at], command.words[at + 1 :])
        for command in read_commands(path)
        for at, word in enumerate(command.words)
        if _PROGRAM.fullmatch(os.path.basename(word.text)) and command.words[0].text not in ("echo", "pkill")
    ]
    if len(launches) != 1:
        raise FileError(f"'{path}' must start one program such as pretrain_gpt.py, but it starts {len(launches)}.")
    ((before, after),) = launches
    launcher = dict(_flags(path, before))
    sizes = [launcher.get("nproc_per_node", 1), launcher.get("nnodes", 1)]
    is_known = "nproc_per_node" in launcher and all(str(size).isdecimal() for size in sizes)
    unknown = _Unset(f"'{path}' does not say how many chips it uses")
    for word in after:
        if (unset := UNSET.fullmatch(word.text)) and not is_flag(after[max(0, after.index(word) - 1)].text):
            raise FileError(f"'{path}', line {word.line}: {unset[1]} has no value there, and may hold flags. Set it.")
    return {"chips": int(sizes[0]) * int(sizes[1]) if is_known else unknown} | keywords_of(path, after, ignored)


def keywords_of(path: PathLike, words: Sequence[Word], ignored: list[str]) -> dict[str, Any]:
    """Those of a program's arguments. Flags that are not known are added to `ignored`."""
    values = {}
    for name, value in _flags(path, words):
        if name not in foreign_flags() and name.removeprefix("no_") in NAMES and name not in NAMES:
            name, value = name.removeprefix("no_"), False
        if name in NAMES or name in foreign_flags():
            values[NAMES.get(name, name)] = value
        else:
            ignored.append(flag_of(name)[:60])
    return values


def _flags(path: PathLike, words: Sequence[Word]) -> Iterator[tuple[str, Any]]:
    texts = [word.text for word in words]
    for at, word in enumerate(words):
        if not is_flag(word.text):
            continue
        values = [word.text.partition("=")[2]] if "=" in word.text else values_after(texts[at:])
        if unset := UNSET.search("".join(values)):
            yield name_of(word.text), _Unset(f"'{path}', line {word.line}: {unset[1]} has no value")
        else:
            yield name_of(word.text), values if len(values) > 1 else values[0] if values else True
