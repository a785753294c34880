"""The load and the engine, as `serve`, `capacity` and `sweep` take them. Flags are spelled as vLLM's."""

from collections.abc import Callable
from typing import Any

import click

from npusim.cli.options import group


def _option(name: str, kind: Any, help: str, default: object = None, *others: str) -> Callable[[Any], Any]:
    """The default is only shown, since the engine or the request file may have its own."""
    shown = "" if default is None else f"  [default: {default}]"
    return click.option(name, *others, type=kind, metavar="N" if kind is int else "X", help=help + shown)


def _switch(name: str, help: str) -> Callable[[Any], Any]:
    return click.option(f"--{name}/--no-{name}", default=None, help=f"{help}  [default: the engine's]")


load_options = group(
    _option("--random-input-len", int, "Tokens in a prompt.", 1024),
    _option("--random-output-len", int, "Tokens in an answer.", 128),
    _option("--random-range-ratio", float, "Lengths are drawn from within this share on either side.", 0),
    _option("--random-prefix-len", int, "Further tokens with which every prompt starts.", 0),
    click.option("--requests", metavar="FILE", help="A Mooncake, Azure or Vidur trace, in place of random requests."),
    _option("--num-prompts", int, "Requests to send.", "1000, or the whole file"),
    _option("--request-rate", float, "Requests a second.", "all at once, or the file's times"),
    _option("--burstiness", float, "1 is a Poisson process; less is burstier.", 1),
    _option("--max-concurrency", int, "The most requests that are sent and not yet answered."),
    _option("--seed", int, "For lengths and arrivals.", 0),
)

engine_options = group(
    click.option(
        "--engine", metavar="NAME|FILE", help="vllm-ascend, ideal, or an engine file.  [default: vllm-ascend]"
    ),
    _option("--max-num-batched-tokens", int, "Tokens in a step.", "the engine's"),
    _option("--max-num-seqs", int, "Sequences that run at once on a data-parallel rank.", "the engine's"),
    click.option("--enforce-eager", is_flag=True, help="Use no graphs: the host launches every kernel."),
    _switch("enable-chunked-prefill", "Let a prompt take several steps."),
    _switch("enable-prefix-caching", "Compute the start that prompts share only once."),
    _switch("async-scheduling", "Prepare a step while the one before runs."),
    _option("--gpu-memory-utilization", float, "The share of a chip's memory that the engine uses.", "the engine's"),
    _option("--kv-cache-tokens", int, "The KV cache of a data-parallel rank.", "all memory that is left"),
    _option("--num-speculative-tokens", int, "Tokens drafted for each sequence and step.", 0),
    _option("--acceptance-length", float, "Tokens that a sequence then gains in a step, on average."),
)

pool_options = group(
    _option("--prefill-tp", int, "Prefill on a pool of its own with this --tp, and send caches over the links."),
    _option("--prefill-pp", int, "That pool's --pp.", 1),
    _option("--prefill-dp", int, "That pool's --dp.", 1),
)
