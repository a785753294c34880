"""Groups of options that several commands share. Their names are the Python API's keywords."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from compiler.options import ATC_PRECISIONS, PRECISIONS
from compiler.target import DEFAULT_CHIP
from npusim.cli import atc
from npusim.cli.output import warn

if TYPE_CHECKING:
    from npusim.options.settings import Settings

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


class _Alias(click.Choice):
    """A choice, in any letter case, that also goes by other names."""

    def __init__(self, choices: list[str], aliases: dict[str, str]) -> None:
        super().__init__(choices, case_sensitive=False)
        self.aliases = aliases

    def convert(self, value: Any, parameter: click.Parameter | None, context: click.Context | None) -> Any:
        return super().convert(self.aliases.get(str(value).lower(), value), parameter, context)


def group(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _choice(*names: str, choices: list[str], help: str, aliases: dict[str, str] | None = None) -> Callable[[Any], Any]:
    return click.option(*names, type=_Alias(choices, aliases or {}), default=choices[0], show_default=True, help=help)


def _pairs(*names: str, help: str) -> Callable[[Any], Any]:
    return click.option(*names, metavar="KEY=VALUE", multiple=True, callback=pairs, help=f"{help} Repeatable.")


def _names(*names: str, metavar: str, help: str) -> Callable[[Any], Any]:
    return click.option(*names, metavar=metavar, multiple=True, help=f"{help} Repeatable.")


def _count(*names: str, help: str) -> Callable[[Any], Any]:
    return click.option(*names, type=int, metavar="N", default=1, show_default=True, help=help)


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")


def out_option(default: str) -> Callable[[Function], Function]:
    return click.option(
        "--out",
        "-o",
        type=click.Path(path_type=Path),
        metavar="DIR",
        help=f"The folder to write.  [default: {default}]",
    )


chip_options = group(
    click.option(
        "--soc",
        "--soc-version",
        "soc",
        metavar="NAME|FILE",
        default=DEFAULT_CHIP,
        show_default=True,
        help="A chip from `npusim list chips`, or a chip file.",
    ),
    _pairs("--set", "overrides", help="Override a chip value, such as l2.size_bytes."),
)

system_option = click.option(
    "--system", metavar="NAME|FILE", help="The servers and their links.  [default: the chip's usual server]"
)

parallel_options = group(
    _count("--tp", "--tensor-parallel-size", "-tp", "tp", help="Chips over which each layer is cut."),
    _count("--pp", "--pipeline-parallel-size", "-pp", "pp", help="Pipeline stages."),
    _count("--dp", "--data-parallel-size", "-dp", "dp", help="Data-parallel ranks, each with a batch of its own."),
    click.option("--ep", "--enable-expert-parallel", "ep", is_flag=True, help="Spread whole experts over tp x dp."),
    system_option,
)

param_option = _pairs("--param", "params", help="A workload parameter, such as batch=8.")

model_options = group(
    param_option,
    click.option("--input-shape", "input_shapes", metavar="SHAPES", help="Input shapes, as 'x:1,3,224,224;y:1~8'."),
    click.option("--dynamic-batch-size", metavar="N,N,...", help="Batch gears, for the -1 in --input-shape."),
    click.option("--dynamic-image-size", metavar="H,W;...", help="Image size gears."),
    click.option("--dynamic-dims", metavar="A,B;...", help="Gears with one value for each -1."),
)

compiler_options = group(
    _choice(
        "--precision",
        "--precision-mode",
        "--precision-mode-v2",
        "precision",
        choices=list(PRECISIONS),
        aliases=ATC_PRECISIONS,
        help="The dtype to compute in.",
    ),
    _names(
        "--keep-dtype", metavar="NAME|FILE", help="A layer that keeps the model's own dtype, or atc's list of them."
    ),
    click.option("--check-precision", is_flag=True, help="Compare every layer with fp32; find those to keep in it."),
    _choice(
        "--opt-level",
        "--oo-level",
        "opt_level",
        choices=["3", "1"],
        aliases={"o1": "1", "o3": "3"},
        help="1 leaves out the optional passes.",
    ),
    _names("--disable-pass", "disable_passes", metavar="NAME", help="Switch off a pass from `npusim list passes`."),
    _names("--enable-pass", "enable_passes", metavar="NAME", help="Switch on a pass."),
    click.option("--fusion-switch-file", metavar="FILE", help="atc's list of fusion rules to switch."),
    click.option("--aipp", is_flag=True, help="Inputs are 8-bit pixels, converted by the first convolution."),
    click.option("--small-channel", is_flag=True, help="Pad the first convolution's channels to 4, not 16."),
    _count("--streams", help="Compute streams."),
    _choice("--partition", choices=["rules", "cost"], help="Cut kernels by CANN's rules, or by predicted cost."),
    click.option("--cost-model", metavar="FILE", help="A file from `npusim calibrate partition`."),
    _names("--pin-cut", "pin_cuts", metavar="NAME", help="End a kernel at this layer."),
    _names("--forbid-cut", "forbid_cuts", metavar="NAME", help="Keep this layer in one kernel with its readers."),
    _names("--reusable-input", "reusable_inputs", metavar="NAME", help="An input that the plan may overwrite."),
    click.option("--allow-oversize", is_flag=True, help="Time a model that exceeds the chip's memory."),
    *atc.OPTIONS,
)

inspection_options = group(
    click.option("--explain", is_flag=True, help="List what each pass did, and why a rule declined."),
    _names("--plugin", "plugins", metavar="FILE.py", help="Run this file, for its passes and converters."),
    click.option("--dump-passes", metavar="DIR", help="Write the graph after each pass, as text and ONNX."),
)

simulation_options = group(
    _choice("--fidelity", choices=["fast", "exact"], help="`exact` runs every instruction of every core."),
    _choice("--launch", choices=["graph", "eager"], help="One host launch for the graph, or one a kernel."),
    _choice("--cache", choices=["warm", "cold"], help="A repeated inference, or the first."),
    click.option(
        "--run-shape",
        "run_shapes",
        metavar="SHAPES",
        help="The sizes to run a range or gears at.  [default: the largest]",
    ),
    _names("--typical-count", "typical_counts", metavar="[LAYER=]N", help="Time a size that the data decides at N."),
)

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


def settings_of(options: dict[str, Any]) -> "Settings":
    """What the user typed of the groups above."""
    from npusim.options.settings import Settings

    return Settings.of(**keywords_of(options))


def keywords_of(options: dict[str, Any]) -> dict[str, Any]:
    """The same, as the keywords of the Python functions."""
    keywords = atc.translated(given(options))
    for warning in atc.warnings():
        warn(warning)
    if plugins := keywords.pop("plugins", ()):
        from npusim.cli.plugins import load_plugins

        keywords["custom_passes"] = load_plugins(plugins)
    return keywords
