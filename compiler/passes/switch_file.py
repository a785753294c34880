"""atc's --fusion_switch_file: JSON under the key `Switch`, or lines of `RuleName:off`."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from compiler.errors import OptionError
from compiler.files import MAX_SETTINGS_BYTES, read_text
from compiler.files.reading import without_comments

GRAPH_FUSION, UB_FUSION = "GraphFusion", "UBFusion"
_STATES = {"on": True, "true": True, "1": True, "off": False, "false": False, "0": False}
_EXAMPLE = 'Write {"Switch": {"GraphFusion": {"RuleName": "off"}}}, or lines of RuleName:off.'


class Switch(NamedTuple):
    section: str | None
    """None in the line format, which has no sections."""
    rule: str
    on: bool


def read_switches(path: str) -> list[Switch]:
    text = without_comments(read_text(path, MAX_SETTINGS_BYTES))
    if not text.strip():
        raise OptionError(f"The fusion switch file '{path}' is empty. {_EXAMPLE}")
    is_json = text.lstrip().startswith(("{", "["))
    switches = list(_json_switches(path, text) if is_json else _line_switches(path, text))
    seen: dict[tuple[str | None, str], bool] = {}
    for section, rule, on in switches:
        if seen.setdefault((section, rule.lower()), on) != on:
            raise OptionError(f"The fusion switch file '{path}' turns '{rule}' both on and off. Name it once.")
    return switches


def _switch(path: str, section: str | None, rule: str, state: Any) -> Switch:
    if (on := _STATES.get(str(state).strip().lower())) is None:
        raise OptionError(f"The fusion switch file '{path}' sets '{rule:.80}' to {state!r:.80}. Write on or off.")
    return Switch(section, rule.strip(), on)


def _line_switches(path: str, text: str) -> Iterator[Switch]:
    for number, line in enumerate(text.splitlines(), 1):
        line = line.replace("：", ":").strip().rstrip(",;")
        if line:
            rule, colon, state = (part.strip().strip("\"'") for part in line.partition(":"))
            if not rule or not colon:
                raise OptionError(f"Line {number} of the fusion switch file '{path}' is not a switch. {_EXAMPLE}")
            yield _switch(path, None, rule, state)


def _json_switches(path: str, text: str) -> Iterator[Switch]:
    def entries(table: Any, what: str) -> tuple[tuple[str, Any], ...]:
        if not isinstance(table, tuple):
            raise OptionError(f"In the fusion switch file '{path}', {what} must be a JSON object. {_EXAMPLE}")
        return table

    try:
        document = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"The fusion switch file '{path}' is not valid JSON: {error}. {_EXAMPLE}") from None
    tables = [table for key, table in entries(document, "the top level") if key.strip().lower() == "switch"]
    if not tables:
        raise OptionError(f"The fusion switch file '{path}' has no key 'Switch'. {_EXAMPLE}")
    sections = {name.lower(): name for name in (GRAPH_FUSION, UB_FUSION)}
    for name, rules in (entry for table in tables for entry in entries(table, "'Switch'")):
        if (section := sections.get(name.strip().lower())) is None:
            raise OptionError(
                f"The fusion switch file '{path}' has the section '{name:.80}'. Use {GRAPH_FUSION} or {UB_FUSION}."
            )
        for rule, state in entries(rules, f"'{name}'"):
            yield _switch(path, section, rule, state)
