"""Which passes run: the level's defaults, then the fusion switch file, then the passes named in the options."""

from compiler.errors import OptionError, suggestion
from compiler.ops import lookup
from compiler.options import Log, Options
from compiler.passes.context import Pass
from compiler.passes.pipeline import CUSTOM_PASSES_FOLLOW, PIPELINE
from compiler.passes.rewriting import Rule, rewriter
from compiler.passes.switch_file import GRAPH_FUSION, read_switches

_MOST_NAMES_SHOWN = 8


def all_passes(options: Options) -> list[Pass]:
    """The pipeline with the user's pattern passes in their place."""
    names = [step.name for step in PIPELINE]
    place, custom = names.index(CUSTOM_PASSES_FOLLOW) + 1, []
    for rule in options.custom_passes:
        if not isinstance(rule, Rule):
            raise OptionError(f"A custom pass must be a npusim.passes.PatternPass, not {rule!r:.80}.")
        if rule.name in names:
            raise OptionError(f"There is a pass named '{rule.name}' already. Give yours another name.")
        for op in rule.pattern.ops:
            lookup(op)
        names.append(rule.name)
        custom.append(Pass(rule.name, "A pattern pass of your own", rewriter(rule), level=1, section=GRAPH_FUSION))
    return [*PIPELINE[:place], *custom, *PIPELINE[place:]]


def enabled_passes(options: Options, log: Log | None = None) -> frozenset[str]:
    passes = {step.name: step for step in all_passes(options)}
    states = {name: step.default_on and step.level <= options.opt_level for name, step in passes.items()}
    if options.fusion_switch_file is not None:
        states |= _switched(str(options.fusion_switch_file), list(passes.values()), log or Log())
    enable, disable = (
        {_known(name, passes) for name in names} for names in (options.enable_passes, options.disable_passes)
    )
    for name in sorted(disable):
        if name in enable:
            raise OptionError(f"The pass '{name}' is both enabled and disabled. Name it once.")
        if passes[name].required:
            raise OptionError(f"The pass '{name}' cannot be disabled: the chip cannot run a graph without it.")
    return frozenset(({name for name, on in states.items() if on} | enable) - disable)


def _known(name: str, passes: dict[str, Pass]) -> str:
    """A pass goes by its own name, or by that of a CANN rule that it models."""
    if name in passes:
        return name
    if found := _named(name, list(passes.values())):
        return found.name
    raise OptionError(f"There is no pass '{name}'.{suggestion(name, passes)} `npusim list passes` lists them.")


def _named(name: str, passes: list[Pass]) -> Pass | None:
    wanted = name.strip().lower().replace("-", "_")
    return next((step for step in passes if wanted in map(str.lower, (step.name, *step.cann_names))), None)


def _switched(path: str, passes: list[Pass], log: Log) -> dict[str, bool]:
    """`ALL` sets a section's default. Where several rules stand for one pass, any that is off turns it off."""
    defaults, named, ignored = dict[str, bool](), dict[str, bool](), []
    for section, rule, on in read_switches(path):
        if rule.upper() == "ALL":
            members = [step for step in passes if step.section and section in (None, step.section)]
            defaults |= {step.name: on and step.default_on for step in members}
        elif (step := _named(rule, passes)) and not step.required:
            named[step.name] = named.get(step.name, True) and on
        else:
            ignored.append(rule)
    if ignored:
        shown = ", ".join(ignored[:_MOST_NAMES_SHOWN]) + (", ..." if ignored[_MOST_NAMES_SHOWN:] else "")
        message = f"These rules in '{path}' are not modelled or cannot be switched, so they are ignored: {shown}."
        log.warnings.append(message)
    return defaults | named
