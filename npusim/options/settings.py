"""All that a user can ask of one run, as one checked object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, Literal

from compiler.declared import SIMULATING, UNSERVED, Flag, Option, Use, checked, options_of
from compiler.files import PathLike
from compiler.options import Names, Options
from compiler.target import DEFAULT_CHIP, Chip, load_chip
from compiler.target.system import System
from compiler.target.systems import PREFIX, load_system, split_overrides

Shapes = str | Mapping[str, Any]
Gears = str | Sequence[Any]

GEAR_FLAGS = ("dynamic_batch_size", "dynamic_image_size", "dynamic_dims")


@dataclass(frozen=True, slots=True)
class Simulation:
    """How a plan is run."""

    fidelity: Annotated[
        Literal["fast", "exact"], Flag("`exact` runs every instruction of every core.", use=SIMULATING)
    ] = "fast"
    launch: Annotated[
        Literal["graph", "eager"], Flag("One host launch for the graph, or one a kernel.", use=SIMULATING)
    ] = "graph"
    cache: Annotated[Literal["warm", "cold"], Flag("A repeated inference, or the first.", use=SIMULATING)] = "warm"
    detail: Annotated[Names, Flag("Trace every instruction of these kernels.", "GLOB", SIMULATING)] = ()
    typical_counts: Annotated[
        Names, Flag("Time a size that the data decides at N.", "[LAYER=]N", SIMULATING, ("--typical-count",))
    ] = ()
    micro_batches: Annotated[
        int, Flag("With --pp, time so many batches in a row.", use=SIMULATING, least=1, most=4096)
    ] = 1


@dataclass(frozen=True, slots=True)
class Settings:
    """Made by `Settings.of` and `changed`, which take the flat keywords of `compile` and `simulate`."""

    soc: Annotated[
        PathLike | Chip,
        Flag(
            "A chip from `npusim list chips`, or a chip file.",
            "NAME|FILE",
            spellings=("--soc", "--soc-version"),
            reads_file=True,
        ),
    ] = DEFAULT_CHIP
    overrides: Annotated[
        Mapping[str, Any], Flag("Override a chip value, such as l2.size_bytes.", spellings=("--set",))
    ] = field(default_factory=dict)
    params: Annotated[Mapping[str, Any], Flag("A workload parameter, such as batch=8.", spellings=("--param",))] = (
        field(default_factory=dict)
    )
    input_shapes: Annotated[
        Shapes | None, Flag("Input shapes, as 'x:1,3,224,224;y:1~8'.", "SHAPES", UNSERVED, ("--input-shape",))
    ] = None
    plugins: Annotated[
        Names,
        Flag("Run this file, for its passes and converters.", "FILE.py", UNSERVED, ("--plugin",), reads_file=True),
    ] = ()
    example_inputs: Annotated[Any, Flag(use=Use.COMPILE | Use.RUN)] = None
    dynamic_batch_size: Annotated[
        Gears | None, Flag("Batch gears, for the -1 in --input-shape.", "N,N,...", UNSERVED)
    ] = None
    dynamic_image_size: Annotated[Gears | None, Flag("Image size gears.", "H,W;...", UNSERVED)] = None
    dynamic_dims: Annotated[Gears | None, Flag("Gears with one value for each -1.", "A,B;...", UNSERVED)] = None
    values: Annotated[bool, Flag("Compute values from seeded random inputs; writes outputs.npz.", use=SIMULATING)] = (
        False
    )
    inputs: Annotated[
        PathLike | None, Flag("Compute values from these inputs.", "FILE.npz", SIMULATING, reads_file=True)
    ] = None
    run_shapes: Annotated[
        Shapes | None,
        Flag(
            "The sizes to run a range or gears at.", "SHAPES", SIMULATING, ("--run-shape",), shown_default="the largest"
        ),
    ] = None
    """What `simulate` calls `input_shapes`."""

    options: Options = field(default_factory=Options)
    simulation: Simulation = Simulation()
    given: tuple[str, ...] = ()
    """The keywords that the user gave, so that a default never overrides a suite's or a saved plan's own setting."""

    @staticmethod
    def of(**keywords: Any) -> "Settings":
        return Settings().changed(**keywords)

    def changed(self, **keywords: Any) -> "Settings":
        """None puts a keyword back to its default. A misspelt name or value is refused."""
        values = {name: value for name, value in (self.keywords | keywords).items() if value is not None}

        def own(kind: Any) -> Any:
            return checked(kind, values, others=OPTIONS.keys() - options_of(kind).keys())

        return replace(own(Settings), options=own(Options), simulation=own(Simulation), given=tuple(values))

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that were given, from which `Settings.of` makes these settings again."""
        groups = (self.options, self.simulation, self)
        return {name: next(getattr(group, name) for group in groups if hasattr(group, name)) for name in self.given}

    def chip(self) -> Chip:
        return load_chip(self.soc, split_overrides(self.overrides)[0])

    def system(self, chip: Chip) -> System:
        return load_system(self.options.system, chip, split_overrides(self.overrides)[1])

    def pinned(self) -> "Settings":
        """With the chip itself in place of its name and its overrides, so that no chip file is read again."""
        of_system = {PREFIX + key: value for key, value in split_overrides(self.overrides)[1].items()}
        return self.changed(soc=self.chip(), overrides=of_system or None)


OPTIONS = options_of(Settings) | options_of(Options) | options_of(Simulation)
"""Every keyword of `Settings.of`."""
RUN_KEYWORDS = tuple(name for name, option in OPTIONS.items() if Use.COMPILE not in option.flag.use)
"""Those that do not change the plan."""


def options_for(use: Use) -> list[Option]:
    return [option for option in OPTIONS.values() if use in option.flag.use]


def setting_name(spelling: str) -> str:
    """The keyword behind a name as the command line spells it: `disable-pass` is `disable_passes`."""
    return _names_by_spelling().get(key := plain_key(spelling), key)


def plain_key(spelling: str) -> str:
    return spelling.strip().lower().lstrip("-").replace("-", "_")


@cache
def _names_by_spelling() -> dict[str, str]:
    return {plain_key(spelling): name for name, option in OPTIONS.items() for spelling in option.spellings}
