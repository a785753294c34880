"""A comparison for a pull request and for CI: what got worse, where, and which decision of the compiler changed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

from compiler.errors import printable_lines
from npusim.studies.outlines import TILING
from npusim.studies.suite_comparison import Check, Verdict

_MOST_NAMED = 3
_MOST_ROWS = 100
_LEAST_US = 0.005


def explanation(difference: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Labelled lines, of those that apply."""
    if causes := _largest(difference["causes"]):
        yield "Cause", ", ".join(f"{row['cause']} {row['change_us']:+,.1f} us" for row in causes)
    if layers := _largest(difference.get("layers", ())):
        yield "Layers", "; ".join(f"{_listed(row['layers'])} {row['change_us']:+,.1f} us" for row in layers)
    for row in difference.get("decisions", ())[:_MOST_NAMED]:
        yield "Decision", decision_text(row)
    if settings := difference["settings"]:
        changes = [f"{row['name']} from {_value(row['a'])} to {_value(row['b'])}" for row in settings[:_MOST_NAMED]]
        yield (
            "Settings",
            "; ".join(changes) + f"; and {len(settings) - _MOST_NAMED} more" * (len(settings) > _MOST_NAMED),
        )


def decision_text(row: Mapping[str, Any]) -> str:
    name = row["stage"] if row["rule"] == row["stage"] else f"{row['stage']}: {row['rule']}"
    is_new, where = row["only_in"] == "b", f" at {_listed(row['layers'])}" * bool(row["layers"])
    if row["stage"] == TILING:
        return f"{name} {'is now' if is_new else 'was'} {row['detail']}{where}"
    verb = f"{'now' if is_new else 'no longer'} {'applies' if row['applied'] else 'declines'}"
    return f"{name} {verb}{where}" + f" ({row['detail']})" * bool(row["detail"])


def change_text(difference: Mapping[str, Any]) -> str:
    percent, change_us = difference["change_percent"], difference["change_us"]
    return f"{change_us:+,.1f} us" if percent is None else f"{percent if change_us else 0:+.2f}%"


def markdown(verdict: Verdict) -> str:
    checks, failed = verdict.checks, [check for check in verdict.checks if check.failures]
    moved = [own for own in checks if own.failures or not own.difference or own.difference["change_us"]]
    count = f"{len(checks)} workload{'s' * (len(checks) != 1)}"
    lines = [f"### npusim: {len(failed)} of {count} failed" if failed else f"### npusim: none of {count} failed", ""]
    if moved:
        lines += ["| Workload | A (us) | B (us) | Change | Gate |", "|---|--:|--:|--:|---|"]
        lines += map(_table_row, sorted(moved, key=lambda check: not check.failures)[:_MOST_ROWS])
        lines += ["", f"{len(moved) - _MOST_ROWS:,} more have changed."] * (len(moved) > _MOST_ROWS)
    if same := [_text(own.name) for own in checks if own not in moved]:
        lines += [*[""] * bool(moved), f"The latency is unchanged in: {', '.join(same[:_MOST_ROWS])}."]
    for check in [own for own in moved if own.failures or _is_slower(own)][:_MOST_ROWS]:
        lines += ["", f"#### {_text(check.name)}", "", *(f"- **Failed:** {_text(own)}" for own in check.failures)]
        details = explanation(check.difference) if check.difference else ()
        lines += [f"- {label}: {_text(text)}" for label, text in details]
    return "\n".join(lines) + "\n"


def junit(verdict: Verdict) -> str:
    checks = verdict.checks
    failures = sum(bool(check.failures) for check in checks)
    skipped = sum(not (check.failures or check.difference) for check in checks)
    counts = {"tests": len(checks), "failures": failures, "errors": 0, "skipped": skipped}
    attributes = {"name": "npusim"} | {key: str(value) for key, value in counts.items()}
    root = ElementTree.Element("testsuites", attributes)
    suite = ElementTree.SubElement(root, "testsuite", attributes)
    for check in checks:
        case = ElementTree.SubElement(suite, "testcase", classname="npusim", name=printable_lines(check.name))
        details = explanation(check.difference) if check.difference else ()
        text = printable_lines("\n".join([*check.failures, *(f"{label}: {own}" for label, own in details)]))
        if check.failures:
            ElementTree.SubElement(case, "failure", message=printable_lines(check.failures[0])).text = text
        elif check.difference:
            ElementTree.SubElement(case, "system-out").text = f"Latency {change_text(check.difference)}\n{text}".strip()
        else:
            ElementTree.SubElement(case, "skipped", message=printable_lines(check.note))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "us-ascii", xml_declaration=True).decode() + "\n"


def _is_slower(check: Check) -> bool:
    return bool(check.difference and check.difference["change_us"] > 0)


def _table_row(check: Check) -> str:
    row, gate = check.difference, "**failed**" if check.failures else "passed"
    cells = (
        [f"{row['a_us']:,.1f}", f"{row['b_us']:,.1f}", change_text(row)] if row else ["", "", _text(check.note[:80])]
    )
    return f"| {' | '.join([_text(check.name), *cells, gate])} |"


def _text(text: str) -> str:
    """It stays text: no markup, link or mention. An underscore inside a word is none."""
    escaped = re.sub(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(printable_lines(text).split()))
    return re.sub(
        r"[<>&@]|:(?=//)|(?<=www)\.", lambda found: f"&#{ord(found[0])};" + "&#8203;" * (found[0] == "@"), escaped
    )


def _largest(rows: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [row for row in rows[:_MOST_NAMED] if abs(row["change_us"]) >= _LEAST_US]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + f" and {len(names) - 2:,} more" * (len(names) > 2)


def _value(value: Any) -> str:
    return (
        ", ".join(map(str, value)) or "none" if isinstance(value, list) else "default" if value is None else str(value)
    )
