"""An event-driven performance simulator for Ascend-style NPUs.

Names are imported on first use, so that `import npusim` and `npusim --help` stay quick.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"


def _refuse_shadowing() -> None:
    """npusim's two internal packages have everyday names, which a user's own files can hide."""
    home = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    for name in ("compiler", "workloads"):
        try:
            spec = find_spec(name)
        except ValueError:  # a module made by hand, which has no file to name
            continue
        if spec is None:
            continue
        found = spec.origin or next(iter(spec.submodule_search_locations or ()), name)
        if os.path.realpath(found) != os.path.realpath(os.path.join(home, name, "__init__.py")):
            raise ImportError(
                f"'{found}' hides npusim's own package '{name}'. Rename it, or run from another folder.", name=__name__
            )


_refuse_shadowing()

from compiler.errors import (  # noqa: E402
    ChipError,
    Error,
    FileError,
    LimitError,
    ModelError,
    OptionError,
    PlanError,
    ShapeError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from compiler.plan.file import load_plan, save_plan
    from compiler.plan.plan import Plan
    from compiler.target import Chip, load_chip
    from npusim.runs.api import compile, simulate
    from npusim.runs.result import Result, load_run
    from npusim.serving.api import serve
    from npusim.serving.search.result import capacity
    from npusim.studies.advice import advise
    from npusim.studies.api import suite, sweep
    from npusim.studies.comparison import diff
    from npusim.training.api import train

__all__ = [
    "Chip",
    "ChipError",
    "Error",
    "FileError",
    "LimitError",
    "ModelError",
    "OptionError",
    "Plan",
    "PlanError",
    "Result",
    "ShapeError",
    "UnsupportedError",
    "advise",
    "capacity",
    "compile",
    "diff",
    "load_chip",
    "load_plan",
    "load_run",
    "save_plan",
    "serve",
    "simulate",
    "suite",
    "sweep",
    "train",
]

_HOMES = {
    "advise": "npusim.studies.advice",
    "diff": "npusim.studies.comparison",
    "compile": "npusim.runs.api",
    "simulate": "npusim.runs.api",
    "serve": "npusim.serving.api",
    "capacity": "npusim.serving.search.result",
    "train": "npusim.training.api",
    "suite": "npusim.studies.api",
    "sweep": "npusim.studies.api",
    "Chip": "compiler.target",
    "load_chip": "compiler.target",
    "Plan": "compiler.plan.plan",
    "Result": "npusim.runs.result",
    "load_run": "npusim.runs.result",
    "load_plan": "compiler.plan.file",
    "save_plan": "compiler.plan.file",
}
_MODULES = ("backend", "ge", "onnx", "partition", "passes", "runtime", "tile", "torch")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES, "__version__"])
