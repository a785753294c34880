"""The servers and benchmarks that launch scripts start, as the keywords of one serving run."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from compiler.errors import FileError, OptionError
from compiler.files import PathLike
from npusim.serving.keywords import POOL_KEYWORDS
from npusim.serving.launch.flags import Program, flags_of, is_flag, read_flag, values_after
from npusim.serving.launch.launches import Launch, Missing, as_sglang_draws
from npusim.serving.launch.shell import UNSET, Command, Word, read_commands

_SGLANG_BENCH = "sglang.bench_serving"
_STARTS: dict[tuple[str, ...], Program] = {
    ("vllm", "serve"): "vllm",
    ("vllm.entrypoints.openai.api_server",): "vllm",
    ("vllm", "bench", "serve"): "bench",
    ("sglang", "serve"): "sglang",
    ("sglang.launch_server",): "sglang",
    (_SGLANG_BENCH,): "bench",
}
_NOT_STARTING = ("echo", "printf", "pkill", "pgrep", "grep")
_OF_DECODING = (
    *("max_num_batched_tokens", "max_num_seqs", "mla_preprocess"),
    *("cudagraph_mode", "cudagraph_capture_sizes", "max_cudagraph_capture_size"),
)
"""A decode pool's values of these say nothing about a prefill pool's."""
_ONE_CHIP = {"tp": 1, "pp": 1, "dp": 1, "ep": False, "replicas": 1}


def read_launches(path: PathLike) -> list[Launch]:
    launches: list[Launch] = []
    for command in read_commands(path):
        if command.words and re.match(r"--\w", (first := command.words[0]).text):
            raise FileError(
                f"'{path}', line {first.line}: {first.text:.40} starts a command. End the line before with \\."
            )
        launches += _launches(path, command)
    if not launches:
        raise FileError(f"'{path}' has no `vllm serve`, `vllm bench serve` or `sglang.launch_server` command.")
    return launches


def _launches(path: PathLike, command: Command) -> Iterator[Launch]:
    """None or one. What goes before it, such as `nohup` or `env`, only starts it."""
    names = [os.path.basename(word.text) for word in command.words]
    for at in range(len(names)) if names and names[0] not in _NOT_STARTING else ():
        for start, program in _STARTS.items():
            if tuple(names[at : at + len(start)]) != start:
                continue
            launch = Launch(program, f"'{path}', line {command.words[at].line}")
            given = (word.text.partition("=") for word in command.words[:at] if re.match(r"\w+=", word.text))
            environment = command.environment | {name: value for name, _, value in given}
            for name, value in environment.items() if program != "bench" else ():
                launch.add(f"${name}", value)
            _add_words(launch, path, command.words[at + len(start) :])
            launch.settle()
            if start == (_SGLANG_BENCH,):
                launch.values = as_sglang_draws(launch.values)
            yield launch
            return


def _add_words(launch: Launch, path: PathLike, words: Sequence[Word]) -> None:
    texts, at = [word.text for word in words], 0
    while at < len(words):
        where = f"'{path}', line {words[at].line}"
        if not is_flag(texts[at]):
            if launch.program != "bench" and "_model" not in launch.values:
                launch.add("model", texts[at], where)
            elif unset := UNSET.search(texts[at]):
                raise FileError(f"{where}: {unset[1]} has no value there, and may hold flags. Set it in the script.")
            else:
                raise FileError(f"{where}: '{texts[at]:.40}' is neither a flag nor the value of one.")
            at += 1
            continue
        try:
            given = read_flag(texts[at:], flags_of(launch.program))
        except OptionError as error:
            raise FileError(f"{where}: {error}") from None
        if given:
            launch.add(given.name, given.value, where)
        else:  # of another release
            launch.ignored.append(texts[at].partition("=")[0][:60])
        at += given.words if given else 1 + len(values_after(texts[at:]))


def merged(launches: Sequence[Launch], overridden: set[str]) -> dict[str, Any]:
    """`overridden` are the keywords that the command line gives, in which launches may therefore disagree."""
    by_role: dict[str, list[Launch]] = {}
    for launch in launches:
        role = "load" if launch.program == "bench" else launch.values.pop("_role", "server")
        if isinstance(role, Missing):
            raise FileError(f"{role.problem}. Set it in the script.")
        by_role.setdefault(role, []).append(launch)
    if "server" in by_role and (other := by_role.get("prefill") or by_role.get("decode")):
        raise FileError(f"{by_role['server'][0].where}: this server has no kv_role, and that of {other[0].where} has.")
    values = {role: _agreed(role, own, overridden) for role, own in by_role.items()}
    load, prefill = values.get("load", {}), values.get("prefill")
    main = values.get("server") or values.get("decode") or {}
    if prefill is None and "decode" not in values:
        return {name: value for name, value in main.items() if "." not in name or name[0] != "_"} | load
    return _of_pools(prefill, main, [*by_role.get("prefill", ()), *by_role.get("decode", ())], overridden) | load


def _agreed(role: str, launches: Sequence[Launch], overridden: set[str]) -> dict[str, Any]:
    """Equal servers are the hosts of one, if they say so, and otherwise replicas."""
    values: dict[str, Any] = {}
    firsts: dict[str, Launch] = {}
    prefix = "prefill_" * (role == "prefill")
    for launch in launches:
        for name, value in launch.values.items():
            earlier = values.setdefault(name, value)
            first = firsts.setdefault(name, launch)
            if isinstance(earlier, Missing):
                values[name], firsts[name] = value, launch
            elif not isinstance(value, Missing) and str(earlier) != str(value) and prefix + name not in overridden:
                raise _contradiction(name, first, earlier, launch, value)
    if role != "load" and len(launches) > 1 and not any(launch.is_part for launch in launches):
        for name in values.keys() - overridden:
            if lacking := next((launch for launch in launches if name not in launch.values), None):
                raise _contradiction(name, firsts[name], values[name], lacking, "the default")
    if role != "load" and (servers := sum(not launch.is_follower for launch in launches)) > 1:
        values.setdefault("replicas", servers)
    return values


def _contradiction(name: str, first: Launch, earlier: Any, launch: Launch, value: Any) -> FileError:
    name = name.lstrip("_").rpartition(".")[2]
    return FileError(
        f"{launch.where}: {name} is {value} here, and {earlier} in {first.where}. "
        "Keep one, or give it on the command line."
    )


def _of_pools(
    prefill: dict[str, Any] | None, decode: dict[str, Any], launches: Sequence[Launch], overridden: set[str]
) -> dict[str, Any]:
    """Each server's kv-transfer-config also tells the other pool's layout, so one script can be enough."""
    pools = {"prefill": dict(prefill or {}), "decode": dict(decode)}
    for values in (prefill or {}, decode):
        for name, value in values.items():
            role, _, size = name[1:].partition(".")
            if name[0] != "_" or not size:
                continue
            stated = pools[role].get(size, Missing(""))
            is_settled = isinstance(value, Missing) or "prefill_" * (role == "prefill") + size in overridden
            if isinstance(stated, Missing):
                pools[role][size] = value
            elif str(stated) != str(value) and not is_settled:
                where = launches[-1].where
                raise FileError(f"{where}: the {role} pool's {size} is {stated}, but kv-transfer-config says {value}.")
    own, main = (
        {key: value for key, value in pools[role].items() if key == "_model" or key[0] != "_"} for role in pools
    )
    shared = {name: own.pop(name) for name in list(own) if name not in POOL_KEYWORDS}
    for name in (shared.keys() & main.keys()) - overridden - {"_model", "overrides.system.hccl.vector"}:
        if str(shared[name]) != str(main[name]):
            raise _contradiction(name, launches[0], shared[name], launches[-1], main[name])
    if prefill is not None:  # what its own script leaves out is the default, not the decode pool's
        own = dict.fromkeys(main.keys() & set(POOL_KEYWORDS)) | _ONE_CHIP | own
    else:
        own = dict.fromkeys(main.keys() & set(_OF_DECODING)) | own
    return shared | main | {"prefill": own or {"pp": 1}}
