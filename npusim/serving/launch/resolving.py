"""A model and keywords as a user gives them, with scripts and real engines' flags, as npusim's own."""

import os
from collections.abc import Mapping
from typing import Any

from compiler.declared import flag_of
from compiler.errors import OptionError
from compiler.target.values import flattened
from npusim.options.settings import OPTIONS
from npusim.serving.launch.flags import Program, flags_of
from npusim.serving.launch.hub import downloaded, is_hub_name
from npusim.serving.launch.launches import Launch, Missing
from npusim.serving.launch.scripts import merged, read_launches
from npusim.serving.options import PREFILL_PREFIX, SERVING_OPTIONS

SCRIPTS = "scripts"
"""The keyword behind --from."""
RESPELT = ("max_model_len", "max_num_batched_tokens", "cudagraph_capture_sizes", "goodput", "quantization")
"""npusim's own keywords whose values may be written as vLLM reads them."""
_TABLES = ("params", "overrides")


def programs_for(engine: Any) -> tuple[Program, ...]:
    """Those whose flags are taken, the first winning where two have the same."""
    return ("sglang", "bench", "vllm") if str(engine).lower() == "sglang" else ("vllm", "bench", "sglang")


def program_of(name: str, engine: Any = None) -> Program | None:
    """That whose flag a keyword is, if it is not simply npusim's."""
    flag = name.partition(".")[0]
    if flag in RESPELT:
        return "bench" if flag == "goodput" else "vllm"
    if flag in OPTIONS or flag in SERVING_OPTIONS:
        return None
    return next((program for program in programs_for(engine) if flag in flags_of(program)), None)


def resolved(model: Any, keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What is given here wins over the scripts, as `model` wins over a script's path."""
    given = {name: value for name, value in keywords.items() if value is not None}
    paths = given.pop(SCRIPTS, ())
    launches = [
        own for path in ([paths] if isinstance(paths, str | os.PathLike) else paths) for own in read_launches(path)
    ]
    values, ignored = _translated(given)
    if model:
        values["_model"] = model
    scripted = merged(launches, set(values))
    if "requests" in values:
        scripted = {name: value for name, value in scripted.items() if not name.startswith(("random_", "num_prefixes"))}
    if str(values.get("num_speculative_tokens")) == "0":
        scripted = {
            name: value for name, value in scripted.items() if name not in ("speculative_method", "draft_model")
        }
    values = scripted | values
    of_prefill = {
        name: value for name, value in values.get("prefill", {}).items() if PREFILL_PREFIX + name not in values
    }
    _refuse_missing(values | {PREFILL_PREFIX + name: value for name, value in of_prefill.items()})
    if not (model := values.pop("_model", None)):
        raise OptionError("Name a MODEL: a built-in language model, a config.json or its folder, or a name on the hub.")
    if ignored := list(dict.fromkeys([*(name for launch in launches for name in launch.ignored), *ignored])):
        values["ignored_options"] = ignored
    if is_hub_name(values.get("draft_model")):
        values["draft_model"] = downloaded(values["draft_model"])
    return downloaded(model) if is_hub_name(model) else model, _with_tables(values)


def _translated(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Keywords as a launch has them, and the flags among them that are not simulated."""
    values: dict[str, Any] = {}
    launches: dict[tuple[str, Program], Launch] = {}
    for name, value in given.items():
        prefix = "" if program_of(name) or not name.startswith(PREFILL_PREFIX) else PREFILL_PREFIX
        if program := program_of(name.removeprefix(prefix), given.get("engine")):
            launches.setdefault((prefix, program), Launch(program)).add(name.removeprefix(prefix), value)
        elif name in _TABLES and isinstance(value, Mapping):
            values |= {
                f"{name}.{key}": own for key, own in (flattened(value) if name == "overrides" else value).items()
            }
        else:
            values[name] = value
    own = set(values)
    for (prefix, _), launch in launches.items():
        launch.settle()
        if launch.values.pop("_role", None):
            raise OptionError("A role says which pool a script's server is in. Use --from, or the --prefill- options.")
        for name, value in launch.values.items():
            if name == "engine":
                values.setdefault(name, value)
            elif prefix + name in own and not isinstance(value, Missing) and str(values[prefix + name]) != str(value):
                raise OptionError(f"Two options give {prefix}{name}, as {values[prefix + name]} and {value}. Keep one.")
            elif name[0] != "_":
                values.setdefault(prefix + name, value)
    return values, [name for launch in launches.values() for name in launch.ignored]


def _refuse_missing(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(value, Missing):
            table, _, key = name.partition(".")
            flag = {"_model": "MODEL", "params": f"--param {key}=", "overrides": f"--set {key}="}.get(table)
            raise OptionError(f"{value.problem}. Give {flag or flag_of(name)} on the command line.")


def _with_tables(values: Mapping[str, Any]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for name, value in values.items():
        table, dot, key = name.partition(".")
        if dot and table in _TABLES:
            keywords.setdefault(table, {})[key] = value
        else:
            keywords[name] = value
    return keywords
