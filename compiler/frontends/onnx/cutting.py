"""atc's --out_nodes: the model ends at other tensors than its own outputs."""

from collections.abc import Sequence

from onnx import NodeProto

from compiler.errors import OptionError, suggestion


def chosen_outputs(nodes: Sequence[NodeProto], places: Sequence[str]) -> list[str]:
    """Each place is a tensor's name, or `node:index`."""
    if not places:
        return []
    tensors = {name: name for node in nodes for name in node.output if name}
    known = {f"{node.name}:{i}": name for node in nodes for i, name in enumerate(node.output) if name} | tensors
    for place in places:
        if place not in known:
            hint = suggestion(place, known) or " Write NODE:0, or a tensor's name."
            raise OptionError(f"--out_nodes: the model has no node or tensor '{place:.120}'.{hint}")
    return list(dict.fromkeys(known[place] for place in places))
