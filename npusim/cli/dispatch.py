"""Finding the subcommand, and turning what it raises into an exit status."""

import errno
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

import click

from compiler.errors import OUT_OF_MEMORY, Error, LimitError, printable_lines, suggestion
from compiler.files import guarded
from npusim import __version__
from npusim.batch.process import tune_process

COMMANDS = {
    "run": "Compile and simulate a model; write a run folder.",
    "compile": "Compile a model to a plan file.",
    "serve": "Simulate a benchmark against a language model's server.",
    "capacity": "Find the fewest chips that serve a load within latency limits.",
    "train": "Simulate a training step on many chips, or find its quickest layout.",
    "suite": "Run many workloads into one table.",
    "sweep": "Run a model over a grid of chips, sizes and options.",
    "diff": "Show what changed between two runs or suites.",
    "export": "Turn a run or suite into traces, a report, a baseline or profiler files.",
    "replay": "Predict the kernels of a real profile.",
    "calibrate": "Fit a chip, an engine or the partition cost model.",
    "list": "List chips, workloads, suites, ops or passes.",
}
CALIBRATIONS = {
    "device": "Fit a chip's parameters to measured profiles.",
    "engine": "Fit an engine's host times to results of `vllm bench serve`.",
    "partition": "Fit the partition cost model, to the simulator or to your profiles.",
}
BAD_INPUT, INTERNAL_ERROR, INTERRUPTED = 2, 70, 130
_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _LazyGroup(click.Group):
    def __init__(self, name: str, summaries: Mapping[str, str], prefix: str = "", **settings: Any) -> None:
        super().__init__(name, **settings)
        self.summaries = summaries
        self.prefix = prefix

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.summaries)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in self.summaries:
            return None
        if name == "calibrate":
            return _LazyGroup(name, CALIBRATIONS, "calibrate_", help=COMMANDS[name])
        return import_module(f"{__package__}.{self.prefix}{name}").command

    def resolve_command(self, context: click.Context, args: list[str]) -> Any:
        if args[0] not in self.summaries and not context.resilient_parsing:
            context.fail(f"There is no command '{args[0]}'.{suggestion(args[0], self.summaries)}")
        return args[0], self.get_command(context, args[0]), args[1:]

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(self.summaries.items()))


def _hyphenated(token: str) -> str:
    """atc writes `--input_shape` for `--input-shape`."""
    return token.replace("_", "-")


_npusim = click.version_option(__version__, message="npusim %(version)s")(
    _LazyGroup(
        "npusim",
        COMMANDS,
        help="Simulate neural networks on Ascend-style NPUs: how long they take, and why.",
        epilog="Start with: npusim run resnet50",
        context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": _hyphenated},
    )
)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exits with the command's own status: 0, or 1 if a check or part of a batch failed; else with one of the above."""
    if arguments is None:
        tune_process()
    sys.exit(_exit_status(list(sys.argv[1:] if arguments is None else arguments)))


def _exit_status(arguments: list[str]) -> int:
    try:
        try:
            return _command_status(arguments)
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.errno not in _EXHAUSTED:
            return _fault()
        with suppress(OSError):
            click.echo(f"Error: Cannot write the output: {error.strerror}.", err=True)
        with suppress(OSError):  # else Python fails again as it exits, on what is left in the buffer
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BAD_INPUT
    except Exception:
        return _fault()


def _command_status(arguments: list[str]) -> int:
    try:
        with guarded():
            status = _npusim.main(arguments, prog_name="npusim", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return _refuse(error, error.format_message(), arguments)
    except click.Abort:
        click.echo("Interrupted.", err=True)
        return INTERRUPTED
    except (Error, MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        traceback.clear_frames(error.__traceback__)  # frees the memory that they hold
        refusal = error if isinstance(error, Error) else LimitError(OUT_OF_MEMORY)
        click.echo(f"Error: {printable_lines(str(refusal))}", err=True)
        return _refuse(refusal, str(refusal), arguments)
    return status if isinstance(status, int) else 0


def _fault() -> int:
    """Python's own status would be 1, which means that a check failed."""
    sys.excepthook(*sys.exc_info())
    click.echo("This is a fault in npusim. Please report it, with the command and the lines above.", err=True)
    return INTERNAL_ERROR


def _refuse(error: Exception, message: str, arguments: list[str]) -> int:
    if "--json" in arguments:
        from npusim.cli.output import print_json

        print_json({"error": message, "error_type": type(error).__name__})
    return BAD_INPUT
