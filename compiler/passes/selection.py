"""Which passes run: the level's defaults, then the fusion switch file, then the passes named in the options."""

from compiler.errors import OptionError, suggestion
from compiler.options import Options
from compiler.passes.context import Pass
from compiler.passes.pipeline import PIPELINE


def all_passes(options: Options) -> list[Pass]:
    return list(PIPELINE)


def enabled_passes(options: Options) -> frozenset[str]:
    passes = {step.name: step for step in all_passes(options)}
    enabled = {name for name, step in passes.items() if step.default_on and step.level <= options.opt_level}
    enable, disable = (
        {_known(name, passes) for name in names} for names in (options.enable_passes, options.disable_passes)
    )
    for name in sorted(disable):
        if name in enable:
            raise OptionError(f"The pass '{name}' is both enabled and disabled. Name it once.")
        if passes[name].required:
            raise OptionError(f"The pass '{name}' cannot be disabled: the chip cannot run a graph without it.")
    return frozenset((enabled | enable) - disable)


def _known(name: str, passes: dict[str, Pass]) -> str:
    spelt = name if name in passes else name.strip().lower().replace("-", "_")
    if spelt not in passes:
        raise OptionError(f"There is no pass '{name}'.{suggestion(spelt, passes)} `npusim list passes` lists them.")
    return spelt
