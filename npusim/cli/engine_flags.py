"""Commands that also take the flags of vLLM and SGLang, and `--prefill-` before any flag of a server."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import click

from compiler.declared import flag_of
from npusim.serving.keywords import POOL_KEYWORDS
from npusim.serving.launch.flags import Given, Known, flags_of, is_flag, read_flag
from npusim.serving.launch.resolving import RESPELT, SCRIPTS, programs_for
from npusim.serving.options import PREFILL_PREFIX

_EPILOG = """It also takes the flags of `vllm serve`, `vllm bench serve` and SGLang's `launch_server`. With --prefill-
before a server's flag, as in --prefill-tp 2, a pool of its own prefills and sends its caches over the links."""

scripts_option = click.option(
    "--from", SCRIPTS, metavar="FILE", multiple=True, help="Read options from this launch script. Repeatable."
)


class WithEngineFlags(click.Command):
    """Those flags reach the command's function as further keywords."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.epilog = _EPILOG

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        own = {
            name: option
            for option in self.get_params(context)
            if isinstance(option, click.Option) and option.name not in RESPELT
            for name in (*option.opts, *option.secondary_opts)
        }
        engine = next((after for word, after in pairwise(words) if word == "--engine"), None)
        engine = "sglang" if "--engine=sglang" in words else engine
        kept: list[str] = []
        found: dict[str, Any] = {}
        at = 0
        while at < len(words):
            option = own.get(words[at].partition("=")[0])
            if option or not is_flag(words[at]) or not (given := _foreign(words[at:], own, engine)):
                count = 2 if option and not option.is_flag and "=" not in words[at] else 1
                kept += words[at : at + count]
                at += count
                continue
            earlier = found.get(given.name)
            found[given.name] = [*earlier, *given.value] if isinstance(earlier, list) else given.value
            at += given.words
        left = super().parse_args(context, kept)
        for name, value in found.items():
            context.params[name] = value
            context.set_parameter_source(name, click.core.ParameterSource.COMMANDLINE)
        return left


def _foreign(words: Sequence[str], own: dict[str, click.Option], engine: str | None) -> Given | None:
    first, load, other = map(flags_of, programs_for(engine))
    name = words[0].partition("=")[0].partition(".")[0].removeprefix("--").replace("-", "_")
    if name in other and name not in first and name not in load:
        return read_flag(words, other)
    pool = name.removeprefix("no_")
    if pool.startswith(PREFILL_PREFIX) and name not in first:
        flags = other | first | {key: Known("" if _is_switch(key, own) else "=", False) for key in POOL_KEYWORDS}
        flags["cudagraph_capture_sizes"] = Known("*", False)
        given = read_flag([words[0].replace("prefill-", "", 1).replace(PREFILL_PREFIX, "", 1), *words[1:]], flags)
        return given and given._replace(name=PREFILL_PREFIX + given.name)
    return read_flag(words, load | first)


def _is_switch(keyword: str, own: dict[str, click.Option]) -> bool:
    return flag_of(keyword) in own and own[flag_of(keyword)].is_flag
