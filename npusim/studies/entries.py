"""A suite's entries as settings, the same for every command that takes a suite."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from compiler.declared import Use
from compiler.errors import OptionError
from npusim.options.settings import GEAR_FLAGS, OPTIONS, Settings, setting_name
from npusim.options.spelling import with_paths
from npusim.runs.models import parameters_of
from npusim.runs.plugins import check_plugins
from npusim.serving.keywords import split_keywords
from npusim.serving.launch.resolving import SCRIPTS, program_of, resolved
from npusim.serving.options import SERVING_OPTIONS, Serving, is_serving_key
from npusim.studies.gates import gates_of
from npusim.training.options import OF_SETTINGS, TRAINING_OPTIONS
from workloads.suites import SUITES, Entry, Suite, load_suite

EVERYTHING = "all"
_OPTIONS = TRAINING_OPTIONS | OPTIONS | SERVING_OPTIONS


class Workload(NamedTuple):
    entry: Entry
    settings: Settings
    serving: Serving | None
    """If it is a serving run."""
    warnings: list[str]
    training: dict[str, Any] | None = None
    """If it is a training step, its keywords beside the settings."""

    @property
    def is_job(self) -> bool:
        return self.serving is not None or self.training is not None


def find_suite(name_or_path: str) -> Suite:
    if name_or_path.lower() != EVERYTHING:
        return load_suite(name_or_path, _takes_list)
    entries = {
        entry.name: entry
        for name in SUITES
        if name not in ("serving", "training", "media")
        for entry in find_suite(name).entries
    }
    return Suite(EVERYTHING, tuple(entries.values()))


def workloads_of(suite: Suite, settings: Settings) -> list[Workload]:
    """`settings` win over an entry's own. A parameter among them goes to the workloads that have it."""
    settings.system(settings.chip())
    check_plugins(settings.plugins)
    for key in settings.params:
        if not any(key in parameters_of(entry.model) for entry in suite.entries):
            raise OptionError(f"No workload of the suite '{suite.name}' has a parameter '{key}'.")
    workloads = []
    for entry in suite.entries:
        try:
            gates_of(entry.fail_above)
            workloads.append(_workload(entry, settings))
        except OptionError as error:
            raise OptionError(f"Workload '{entry.name}': {error}") from None
    return workloads


def _name(spelling: str) -> str:
    return SCRIPTS if spelling == "from" else setting_name(spelling)


def _takes_list(spelling: str) -> bool:
    name = _name(spelling)
    return name in (*GEAR_FLAGS, SCRIPTS) or (name in _OPTIONS and _OPTIONS[name].is_list)


def _workload(entry: Entry, settings: Settings) -> Workload:
    own = with_paths({_name(name): value for name, value in entry.options.items()}, _OPTIONS, entry.located)
    if "plugins" in own:
        raise OptionError("a suite file runs no code. Give --plugin on the command line.")
    params = {key: value for key, value in settings.params.items() if key in parameters_of(entry.model)}
    overrides = {**own.get("overrides", {}), **settings.overrides}
    keywords = own | settings.keywords | {"params": entry.params | params, "overrides": overrides}
    if scripts := keywords.get(SCRIPTS):
        paths = scripts if isinstance(scripts, list) else [scripts]
        keywords[SCRIPTS] = [entry.located(str(path)) for path in paths]
    if keywords.pop("train", False):
        return _training(entry, keywords, settings)
    if keywords.pop("serve", False) or any(key == SCRIPTS or is_serving_key(key) or program_of(key) for key in own):
        return _serving(entry, keywords)
    return Workload(entry, Settings.of(**keywords), None, [])


def _serving(entry: Entry, keywords: Mapping[str, Any]) -> Workload:
    """Options for single runs may be meant for the suite's other workloads."""
    unserved = [name for name in keywords if name in OPTIONS and Use.SERVE not in OPTIONS[name].flag.use]
    given = {name: value for name, value in keywords.items() if name not in unserved}
    warnings = [f"{OPTIONS[name].spellings[0]} does not apply to the suite's serving runs." for name in unserved]
    return Workload(entry, *split_keywords(resolved(entry.model, given)[1]), warnings)


def _training(entry: Entry, keywords: Mapping[str, Any], shared: Settings) -> Workload:
    from npusim.training import points

    unused = [name for name in shared.keywords if name not in (*OF_SETTINGS, "tp", "pp")]
    settings, own, warnings = points.split_keywords({key: keywords[key] for key in keywords if key not in unused})
    warnings += [f"{OPTIONS[name].spellings[0]} does not apply to the suite's training steps." for name in unused]
    return Workload(entry, settings, None, warnings, own)
