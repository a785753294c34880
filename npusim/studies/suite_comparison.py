"""Two runs or two suites compared, and held to their gates."""

from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import OptionError
from npusim.results.schema import Row
from npusim.studies.baselines import Kept, is_suite, read_suite
from npusim.studies.comparison import compared, diff
from npusim.studies.gates import Gates, breaches, gates_of
from npusim.studies.outlines import opened


class Check(NamedTuple):
    """One workload, or the one run."""

    name: str
    difference: Row | None
    """None if either side has no result."""
    failures: list[str]
    """Whole sentences."""
    note: str = ""
    """Why there is no difference."""


class Verdict(NamedTuple):
    checks: list[Check]
    difference: dict[str, Any]
    """As `--json` prints it."""

    @property
    def failures(self) -> list[str]:
        return [failure for check in self.checks for failure in check.failures]


def judged(a: Path, b: Path, gates: Gates) -> Verdict:
    a, b = a.expanduser(), b.expanduser()
    if is_suite(a):
        return _of_suites(read_suite(a), read_suite(b), gates)
    runs = opened(a), opened(b)
    difference = diff(*runs)
    _check_apply(gates, [dict(runs[0].summary)])
    failures = [f"The {text}." for text in breaches(runs[0].summary, runs[1].summary, gates)]
    return Verdict([Check(runs[1].summary["model"], difference, failures)], difference)


def _of_suites(before: dict[str, Kept], after: dict[str, Kept], gates: Gates) -> Verdict:
    """Workloads are matched by name. Their own gates win over `gates`, and with any gate, none may be lost."""
    _check_apply(gates, [own.outline.figures for own in before.values() if own.outline])
    is_gated = bool(gates) or any(own.fail_above for own in (*before.values(), *after.values()))
    checks = []
    for name in before | after:
        old, new = before.get(name), after.get(name)
        if not (new and new.outline):
            note = f"failed in B: {new.error}".rstrip(".") if new else "is missing in B"
            checks.append(Check(name, None, [f"{name} {note}."] * is_gated, note))
        elif not (old and old.outline):
            checks.append(Check(name, None, [], "has no result in A"))
        else:
            own = gates | gates_of([*old.fail_above, *new.fail_above])
            failures = [f"{name}: its {text}." for text in breaches(old.outline.figures, new.outline.figures, own)]
            if old.run and new.run:
                checks.append(Check(name, diff(old.run, new.run), failures))
            else:
                checks.append(Check(name, compared(old.outline.rounded(), new.outline.rounded()), failures))
    ran = [{name for name, own in side.items() if own.outline} for side in (before, after)]
    difference = {
        "workloads": [
            {"name": own.name, **own.difference, "failures": own.failures} for own in checks if own.difference
        ],
        "only_in_a": [name for name in before if name in ran[0] - ran[1]],
        "only_in_b": [name for name in after if name in ran[1] - ran[0]],
    }
    return Verdict(checks, difference)


def _check_apply(gates: Gates, figures: list[Row]) -> None:
    """A gate that checks nothing would always pass."""
    for key in gates:
        if figures and all(own.get(key) is None for own in figures):
            raise OptionError(f"A has no figure {key}, so --fail-above cannot limit it.")
