"""The layers for which the user has overruled the precision mode."""

import os
import re
from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from compiler.errors import OptionError
from compiler.ir import Node
from compiler.kernels.templates import cann_type
from compiler.passes.context import Context
from compiler.passes.dtype_files import Custom, Selector, read_custom, read_kept, read_mixlist, selector

MIXED_MODES = ("mixed", "mixed_bf16")


class Choices:
    def __init__(self, context: Context) -> None:
        self._context, options = context, context.options
        self._by_layer: dict[str, list[Node]] = {}
        for node in context.graph.nodes if options.keep_dtype or options.customize_dtypes else ():
            for layer in node.layers:
                self._by_layer.setdefault(layer, []).append(node)
        self.kept = {node for entry in options.keep_dtype for own in self._entry(entry) for node in self._nodes(own)}
        customs = sorted(read_custom(options.customize_dtypes) if options.customize_dtypes else (), key=_names_last)
        if options.customize_dtypes and not customs:
            context.warn(f"The customize-dtypes file '{options.customize_dtypes}' names no layer.")
        self.custom = {node: custom for custom in customs for node in self._customised(custom)}
        self.listed: dict[Node, str] = {}
        """The list of mixed precision that a node's type was moved to."""
        self.unlisted: set[tuple[Node, str]] = set()
        for edit in read_mixlist(options.modify_mixlist) if options.modify_mixlist else ():
            for node in self._nodes(edit.selector):
                if not edit.add:
                    self.unlisted.add((node, edit.list_name))
                elif self.listed.setdefault(node, edit.list_name) != edit.list_name:
                    raise OptionError(f"{edit.selector.place} adds {edit.selector.name} to a second list. Keep one.")
        if options.modify_mixlist and options.precision not in MIXED_MODES:
            context.warn("--modify-mixlist has no effect without --precision mixed.")

    def list_of(self, node: Node, usual: str) -> str:
        return self.listed.get(node, "gray-list" if (node, usual) in self.unlisted else usual)

    def _customised(self, custom: Custom) -> list[Node]:
        nodes = self._nodes(custom.selector)
        if nodes and custom.output is not custom.input and not any("out_dtype" in node.attributes for node in nodes):
            raise OptionError(f"{custom.selector.place}: {nodes[0].op} gives the dtype that it takes. Name one dtype.")
        return nodes

    def _entry(self, entry: str) -> list[Selector]:
        if entry in self._context.model_layers or not os.path.isfile(os.path.expanduser(entry)):
            if entry not in self._context.model_layers and entry.lower().endswith((".cfg", ".txt")):
                return read_kept(entry)  # which says that there is no such file
            return [selector(entry, "--keep-dtype")]
        if not (selectors := read_kept(entry)):
            self._context.warn(f"The keep-dtype file '{entry}' names no layer.")
        return selectors

    def _nodes(self, chosen: Selector) -> list[Node]:
        if chosen.by_type:
            nodes = [
                node
                for node in self._context.graph.nodes
                if _spellings(chosen.name) & _spellings(node.op, cann_type(node))
            ]
            if not nodes:
                near = _nearest(chosen.name, map(cann_type, self._context.graph.nodes))
                self._context.warn(f"{chosen.place} names the type {chosen.name}, which no op here has.{near}")
            return nodes
        layers = self._layers(chosen.name)
        if not layers and all(parts := [self._layers(part) for part in re.split(r"\s*[,;，；]\s*", chosen.name)]):
            layers = [layer for part in parts for layer in part]
        if not layers and self._context.options.pp == 1:  # a stage holds only some of the layers
            near = _nearest(chosen.name, self._context.model_layers)
            raise OptionError(f"{chosen.place} names '{chosen.name:.120}', but the model has no such layer.{near}")
        return [node for layer in layers for node in self._by_layer.get(layer, ())]

    def _layers(self, name: str) -> list[str]:
        """That layer; else those that it matches as a glob or in another letter case, or that are inside it."""
        known = self._context.model_layers
        if name in known:
            return [name]
        globs = name.lower(), f"{name.lower()}[./]*"
        return [layer for layer in known if name and any(fnmatchcase(layer.lower(), glob) for glob in globs)]


def kept_layers(context: Context) -> list[str]:
    """Those that `keep_dtype` names, with one name for each node."""
    kept = Choices(context).kept
    return list(dict.fromkeys(node.layers[0] for node in context.graph.nodes if node in kept and node.layers))


def _names_last(custom: Custom) -> bool:
    return not custom.selector.by_type


def _spellings(*type_names: str) -> set[str]:
    """CANN has several versions of many ops, and a D for the one whose operands are attributes."""
    return {name.lower() for own in type_names for name in (own, re.sub(r"(V\d)?D?$", "", own))}


def _nearest(name: str, known: Iterable[str]) -> str:
    near = get_close_matches(name[:200], set(known), n=3, cutoff=0)
    return f" The nearest: {', '.join(map(repr, near))}." if near else ""
