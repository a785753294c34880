"""Groups of options that several commands share. Their names are the Python API's keywords."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from compiler.declared import Option, Use
from npusim.cli import atc
from npusim.cli.output import warn
from npusim.options.settings import OPTIONS, Settings, options_for

Function = TypeVar("Function", bound=Callable[..., Any])


def pairs(_context: click.Context, _parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    """A click callback that reads repeated KEY=VALUE."""
    values = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not (key and equals and value):
            raise click.BadParameter(f"'{text}' is not KEY=VALUE.")
        if key in values:
            raise click.BadParameter(f"'{key}' is given twice.")
        values[key] = value
    return values


def given(values: dict[str, Any]) -> dict[str, Any]:
    """The options that the user typed, so that a default never overrides a suite's or a saved plan's own setting."""
    source = click.get_current_context().get_parameter_source
    return {name: value for name, value in values.items() if source(name) is not click.core.ParameterSource.DEFAULT}


def group(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def declared(options: Iterable[Option], negatable: bool = False) -> Callable[[Function], Function]:
    """These options as click's. It passes their text on as it is, for `checked` to convert.

    If they are `negatable`, every switch has a --no- form.
    """
    return group(*(_click_option(option, negatable) for option in options if option.flag.help))


def _click_option(option: Option, negatable: bool) -> Callable[[Any], Any]:
    flag, names = option.flag, option.spellings
    text, settings = flag.help, dict[str, Any]()
    if option.hint is bool and (option.default is None or negatable):
        names, settings = tuple(f"{name}/--no-{name.removeprefix('--')}" for name in names), {"default": None}
        text += "  [default: on]" if option.default else ""
    elif option.hint is bool:
        settings = {"is_flag": True}
    elif option.is_table:
        text, settings = f"{text} Repeatable.", {"metavar": "KEY=VALUE", "multiple": True, "callback": pairs}
    elif option.is_list:
        text, settings = f"{text} Repeatable.", {"metavar": flag.metavar or "NAME", "multiple": True}
    elif option.choices:
        settings = {"metavar": f"[{'|'.join(option.choices)}]"}
    else:
        settings = {"metavar": flag.metavar or ("N" if option.hint is int else "X")}
    has_default = option.default not in (None, ()) and option.hint is not bool
    if shown := flag.shown_default or (has_default and str(option.default)):
        text += f"  [default: {shown}]"
    if option.name == "soc":  # commands that only load a chip take it as it comes
        settings["default"] = option.default
    return click.option(*names, option.name, help=text, **settings)


def settings_options(use: Use) -> Callable[[Function], Function]:
    """All that a command of this kind takes, with atc's own where it compiles any model."""
    return group(declared(options_for(use)), *(() if use is Use.SERVE else atc.OPTIONS))


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")


def out_option(default: str) -> Callable[[Function], Function]:
    return click.option(
        "--out",
        "-o",
        type=click.Path(path_type=Path),
        metavar="DIR",
        help=f"The folder to write.  [default: {default}]",
    )


chip_options = declared([OPTIONS["soc"], OPTIONS["overrides"]])
system_option = declared([OPTIONS["system"]])

explain_option = click.option("--explain", is_flag=True, help="List what each pass did, and why a rule declined.")

worker_options = group(
    click.option(
        "--workers",
        "-j",
        type=click.IntRange(0, 1024),
        metavar="N",
        help="Local processes; 0 works in this one.  [default: one a core]",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Use this Dask cluster in place of local processes."),
)

runner_options = group(
    worker_options,
    click.option("--fresh", is_flag=True, help="Recompute what an earlier command finished."),
)


def model_argument(function: Function) -> Function:
    """MODEL, which atc spells `--model`. The command gets both, and passes them to `one_model`."""
    return click.argument("model", required=False)(click.option("--model", "atc_model", hidden=True)(function))


def one_model(model: str | None, atc_model: str | None) -> str:
    if model and atc_model:
        raise click.UsageError("Name the model once, as MODEL or as --model.")
    if not (chosen := model or atc_model):
        raise click.UsageError("Name a MODEL: a file, or a workload from `npusim list workloads`.")
    return chosen


def settings_of(options: dict[str, Any]) -> Settings:
    """What the user typed of the groups above."""
    return Settings.of(**keywords_of(options))


def keywords_of(options: dict[str, Any]) -> dict[str, Any]:
    """The same, as the keywords of the Python functions."""
    keywords = atc.translated(given(options))
    for warning in atc.warnings():
        warn(warning)
    return keywords
