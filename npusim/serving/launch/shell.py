"""The commands of a shell script, with its quotes removed and its plain variables filled in. Nothing is run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from compiler.errors import FileError, LimitError
from compiler.files import MAX_SETTINGS_BYTES, PathLike, read_text

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_DEPTH = 100
MAX_WORD_CHARACTERS = 100_000
UNSET = re.compile("\ue000(.*?)\ue001", re.DOTALL)
"""Where a word holds something that only running the script would tell. The group is its text, such as `$1`."""
_MAYBE_SKIPPED = ("if_statement", "case_statement", "while_statement", "for_statement", "c_style_for_statement")
_BREAK = "\ue002"
"""Where an unquoted variable falls into several words."""


class Word(NamedTuple):
    text: str
    line: int


class Command(NamedTuple):
    words: list[Word]
    environment: dict[str, str]
    """The variables that are exported when it runs."""


def read_commands(path: PathLike) -> list[Command]:
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    text = re.sub(r"\\[ \t]+\n", "\\\n", read_text(path, MAX_SETTINGS_BYTES))  # spaces that no editor shows
    root = Parser(Language(tree_sitter_bash.language())).parse(f"{text}\n".encode()).root_node
    if root.has_error:
        broken = root
        while inner := next((child for child in broken.children if child.has_error), None):
            broken = inner
        raise FileError(
            f"'{path}', line {broken.start_point.row + 1}: the shell cannot read this. Is a quote left open?"
        )
    return list(_Script(path).commands(root, depth=0))


def _unset(text: str) -> str:
    return "\ue000" + re.sub(r"[^\w$@*(){}:.+-]", "_", text)[:40] + "\ue001"


def _text(node: Node) -> str:
    return (node.text or b"").decode()


class _Script:
    def __init__(self, path: PathLike) -> None:
        self._path = path
        self._values: dict[str, str] = {}
        self._exported: set[str] = set()

    def commands(self, node: Node, depth: int) -> Iterator[Command]:
        if depth > MAX_DEPTH:
            raise LimitError(f"'{self._path}', line {node.start_point.row + 1} nests more than {MAX_DEPTH} deep.")
        if node.type == "variable_assignment":
            self._assign(node)
        elif node.type == "command":
            yield self._command(node)
        elif node.type in _MAYBE_SKIPPED:
            yield from self._maybe(node, depth)
        elif node.type == "unset_command":
            for name in node.named_children:
                self._values.pop(_text(name), None)
        else:
            if node.type == "declaration_command" and _text(node).startswith(("export", "declare -x")):
                self._exported |= {_text(child).partition("=")[0] for child in node.named_children}
            if node.type == "redirected_statement":
                yield from self._redirected(node, depth)
                return
            for child in node.named_children:
                yield from self.commands(child, depth + 1)

    def _maybe(self, node: Node, depth: int) -> Iterator[Command]:
        """What a branch or a loop assigns holds inside it, and is unknown after it."""
        if variable := node.child_by_field_name("variable"):
            self._values.pop(_text(variable), None)
        before, changed = dict(self._values), set()
        for child in node.named_children:
            if child.type in ("elif_clause", "else_clause", "case_item"):
                self._values = dict(before)
            yield from self.commands(child, depth + 1)
            changed |= {name for name, value in self._values.items() if before.get(name) != value}
        self._values = {name: value for name, value in before.items() if name not in changed}

    def _redirected(self, node: Node, depth: int) -> Iterator[Command]:
        """Words after a redirection's file still belong to the command."""
        body = node.child_by_field_name("body")
        commands = list(self.commands(body, depth + 1)) if body else []
        for redirect in node.children_by_field_name("redirect") if commands else ():
            for later in redirect.children_by_field_name("destination")[1:]:
                commands[-1].words.extend(self._words(later))
        yield from commands

    def _assign(self, node: Node) -> None:
        name, value = self._assigned(node)
        self._values[name] = value

    def _assigned(self, node: Node) -> tuple[str, str]:
        name, value = _text(node.children[0]), node.child_by_field_name("value")
        text = self._expanded(value, is_quoted=True) if value else ""
        if node.children[1].type == "+=":
            text = self._values.get(name, "") + _BREAK * bool(value and value.type == "array") + text
        if len(text) > MAX_WORD_CHARACTERS:
            raise LimitError(f"'{self._path}': {name} has more than {MAX_WORD_CHARACTERS:,} characters, the limit.")
        return name, text

    def _command(self, node: Node) -> Command:
        environment = {name: self._values.get(name, _unset(f"${name}")) for name in sorted(self._exported)}
        words: list[Word] = []
        for child in node.named_children:
            if child.type == "variable_assignment":
                environment |= [self._assigned(child)]
            elif child.type not in ("comment", "file_redirect", "herestring_redirect"):
                words += self._words(child)
        return Command(words, environment)

    def _words(self, node: Node) -> list[Word]:
        texts = self._expanded(node, is_quoted=False).split(_BREAK)
        return [Word(text, node.start_point.row + 1) for text in texts if text or node.type.endswith("string")]

    def _expanded(self, node: Node, is_quoted: bool) -> str:
        kind, text = node.type, _text(node)
        if kind in ("concatenation", "command_name"):
            return "".join(self._expanded(child, is_quoted) for child in node.children)
        if kind == "array":
            return _BREAK.join(self._expanded(own, False) for own in node.named_children if own.type != "comment")
        if kind == "raw_string":
            return text[1:-1]
        if kind == "string":
            return self._in_quotes(node)
        if kind in ("simple_expansion", "expansion"):
            value = self._value_of(text)
            return value if is_quoted else re.sub(r"\s+", _BREAK, value)
        if kind in ("command_substitution", "arithmetic_expansion", "process_substitution"):
            return _unset(text)
        return re.sub(r"\\(.)", r"\1", text.replace("\\\n", ""))

    def _in_quotes(self, node: Node) -> str:
        source, parts, reached = node.text or b"", [], 1
        for child in (own for own in node.named_children if own.type != "string_content"):
            text = _text(child)
            start = child.start_byte - node.start_byte + len(text) - len(text.lstrip())
            known = child.type in ("simple_expansion", "expansion")
            parts += [_unescaped(source[reached:start]), self._value_of(text.lstrip()) if known else _unset(text)]
            reached = child.end_byte - node.start_byte
        return "".join([*parts, _unescaped(source[reached:-1])])

    def _value_of(self, text: str) -> str:
        """Of `$NAME`, `${NAME}`, `${NAME[@]}` or `${NAME:-default}`."""
        found = re.fullmatch(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\])?(?::?[-=]([^$`]*))?\}", text)
        if not found:
            return _unset(text)
        name, default = found[1] or found[2], found[3]
        if default is not None and not self._values.get(name):
            return default.strip("\"'")
        return self._values.get(name, _unset(f"${name}"))


def _unescaped(source: bytes) -> str:
    return re.sub(r'\\([$`"\\])', r"\1", source.decode().replace("\\\n", ""))
