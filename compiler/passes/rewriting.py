"""Rules of three parts: a pattern, a check that gives a reason to decline, and a rewrite."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from compiler.errors import OptionError
from compiler.ir import Constant, DType, Node, Tensor
from compiler.ops.sharing import mutates
from compiler.passes.context import Context, layers_of, same_scope
from compiler.passes.patterns import Bindings, Pattern, matched_nodes, scalar_value


class Match:
    """One place where a pattern matched, and the means to build its replacement."""

    def __init__(self, context: Context, bound: Bindings) -> None:
        self.context, self.chip = context, context.chip
        self._bound = bound
        self.nodes = matched_nodes(bound)
        self.root = self.nodes[-1]
        self.added: list[Node] = []

    def __getitem__(self, name: str) -> Tensor:
        """The tensor that the pattern gave this name."""
        if name not in self._bound:
            raise OptionError(f"The pattern matched nothing under the name '{name}'.")
        return self._bound[name]

    def __contains__(self, name: str) -> bool:
        return name in self._bound

    def node(self, name: str) -> Node:
        """The node that the pattern gave this name."""
        if (producer := self[name].producer) is None:
            raise OptionError(f"'{name}' names a graph input or a constant in the pattern, not an op.")
        return producer

    def scalar(self, name: str) -> float:
        """The number that a `scalar` pattern matched."""
        if (value := scalar_value(self[name])) is None:
            raise OptionError(f"'{name}' does not name a single known number in the pattern.")
        return value

    def add(self, op: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        """The first result of a new op. An op over constants gives a constant, without reading them."""
        result = self.context.compute(op, inputs, self.root, **attributes)
        if result.producer:
            self.added.append(result.producer)
        return result

    def constant(self, values: Any, dtype: DType | str) -> Tensor:
        return self.context.graph.add_constant(f"{self.root.name}/constant", Constant.of(values, DType(dtype)))


@dataclass(frozen=True, slots=True)
class Rule:
    """Replace what `pattern` matches by the tensor that `rewrite` builds, unless `check` gives a reason not to."""

    name: str
    pattern: Pattern
    rewrite: Callable[[Match], Tensor]
    check: Callable[[Match], str | None] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise OptionError(f"A pattern pass needs a name, not {self.name!r:.80}.")
        if not isinstance(self.pattern, Pattern) or not self.pattern.roots:
            raise OptionError(f"The pattern of '{self.name}' must start with op(...).")
        if not callable(self.rewrite) or not (self.check is None or callable(self.check)):
            raise OptionError(f"The rewrite and the check of '{self.name}' must be functions of a match.")


def rewriter(*rules: Rule) -> Callable[[Context], None]:
    """A pass that tries the rules, in order, on each node, inputs first."""
    by_root = defaultdict(list)
    for rule in rules:
        for root in rule.pattern.roots:
            by_root[root].append(rule)

    def run(context: Context) -> None:
        if any(node.op in by_root for node in context.graph.nodes):
            for node in context.sorted_nodes():
                for rule in by_root.get(node.op, ()):
                    if node in context.graph and context.is_used(node.outputs[0]):
                        _try(context, rule, node)

    return run


def _try(context: Context, rule: Rule, root: Node) -> None:
    refusal = None
    for bound in rule.pattern.bind(root.outputs[0], {}):
        match = Match(context, bound)
        reason = rule.check(match) if rule.check else None
        if reason is not None and not isinstance(reason, str):
            raise OptionError(f"The check of '{rule.name}' must return None to accept, or a reason to decline.")
        reason = reason or _unsafe(context, match) or _rewrite(context, rule, match)
        if reason is None:
            return
        refusal = refusal or (match.nodes, reason)
    if refusal:
        context.declined(rule.name, *refusal)


def _unsafe(context: Context, match: Match) -> str | None:
    for node in match.nodes:
        if node.keep or mutates(node):
            return "a node is marked to be kept" if node.keep else "a node writes in place"
        if not same_scope(node, match.root):
            return "its nodes differ in stream label or core limit"
        if node.after or node.before:
            return "a node has control edges"
        if context.touches_overwritten(node):
            return "an in-place op writes one of its tensors"
        for result in node.outputs[node is match.root :]:
            if context.graph.is_output(result) or any(reader not in match.nodes for reader, _ in result.uses):
                return "an intermediate result is needed elsewhere"
    return None


def _rewrite(context: Context, rule: Rule, match: Match) -> str | None:
    old, new = match.root.outputs[0], rule.rewrite(match)
    if not isinstance(new, Tensor) or new is old or any(old in node.inputs for node in match.added):
        raise OptionError(f"The rewrite of '{rule.name}' must return a tensor made without the matched result.")
    if new.type != old.type:
        context.sweep(match.added)
        return "the replacement would change the result's shape or dtype"
    context.applied(rule.name, match.nodes, "+".join(node.op for node in match.nodes))
    context.graph.replace_uses(old, new)
    context.sweep([*match.added, match.root])
    gone = [node for node in match.nodes if node not in context.graph]
    layers, names = layers_of(gone), {node.op: node.name for node in gone}
    for node in match.added:
        node.layers, node.name = layers, names.pop(node.op, node.name)
    if not match.added and new.producer:
        new.producer.layers = layers_of([new.producer, *gone])
    return None
