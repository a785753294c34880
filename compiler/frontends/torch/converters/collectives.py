"""PyTorch's functional collectives. A program names its groups, and only a layout says which ranks they hold.

Each node therefore gets a stand-in group of the right size, and `place_groups` puts the real one in.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from compiler.errors import OptionError
from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters.common import supported
from compiler.frontends.torch.registry import register
from compiler.ir import Graph, Tensor
from compiler.ir.ranks import Group, Shard
from compiler.ops import add_node

WORLD = "0"
"""The name of the default group."""
_REDUCTIONS = {"sum": "sum", "avg": "mean", "max": "max", "min": "min", "product": "prod"}


def chips_named(graph: Graph) -> int:
    """The size of the largest group whose size the program gives away, or 1."""
    return max(map(len, graph.info.process_groups.values()), default=1) or 1


def place_groups(graph: Graph, shard: Shard) -> Graph:
    """The default group is all ranks. Any other is the tensor- or data-parallel group that is most like it."""
    graph, layout = graph.copy(), shard.parallelism
    names, seen = graph.info.group_of_node, graph.info.process_groups
    graph.info.group_of_node, graph.info.process_groups = {}, {}
    for node in (node for node in graph.nodes if node.name in names):
        like = seen[names[node.name]]
        offers = [shard.group("tp"), shard.group("dp")] * (names[node.name] != WORLD) + [tuple(range(layout.chips))]
        offers = [group for group in offers if len(group) == len(like) or (not like and len(group) > 1)]
        if not offers:
            size = f"a group of {len(like)} ranks" if like else "a group whose size the program does not give"
            raise OptionError(
                f"'{node.name}' runs on {size}, and {layout} has no such group. Give --tp and --dp as they were."
            )
        group = min(offers, key=lambda offer: _stride(offer) != _stride(like))
        places = {key: node.attributes[key] for key in ("root", "peer") if key in node.attributes}
        if any(place >= len(group) for place in places.values()):
            raise OptionError(
                f"'{node.name}' names rank {max(places.values())} of a group of {len(group)}. Raise --tp."
            )
        node.attributes = {**node.attributes, **{key: group[place] for key, place in places.items()}}
        node.attributes |= {"group": group} if "group" in node.attributes else {}
    return graph


def average_gradients(graph: Graph, group: Group) -> None:
    """Over the data-parallel `group`, unless the gradient has passed through a collective of that group already."""
    names, graph.info.gradients = graph.info.gradients, ()
    for name in names if len(group) > 1 else ():
        gradient = graph.outputs[name]
        if not _was_reduced(gradient, group):
            node = add_node(graph, "AllReduce", [gradient], {"group": group, "reduction": "mean"})
            node.layers = gradient.producer.layers if gradient.producer else (name,)
            graph.outputs[name] = node.outputs[0]


def _was_reduced(x: Tensor, group: Group) -> bool:
    """It may have been scaled or reshaped since."""
    while node := x.producer:
        if node.op in ("AllReduce", "ReduceScatter"):
            return set(group) <= set(node.attributes["group"])
        if len(computed := [own for own in node.operands if not own.constant]) != 1:
            return False
        (x,) = computed
    return False


def _stride(group: Group) -> int:
    return group[1] - group[0] if len(group) > 1 else 1


def _members(name: str) -> Group:
    """Known only while the process that exported the program still has its groups."""
    library = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        return tuple(library.get_process_group_ranks(library._resolve_process_group(name))) if library else ()
    except (RuntimeError, ValueError, KeyError, AttributeError):
        return ()


def _in_group(y: Handle, name: object, size: int = 0) -> Handle:
    supported(isinstance(name, str), "A process group that is an input of the program")
    info, name = y.builder.info, str(name)
    assert y.tensor.producer is not None
    info.group_of_node[y.tensor.producer.name] = name
    groups = info.process_groups
    members = groups.get(name) or _members(name)
    groups[name] = members if len(members) == size or not size else tuple(range(size))
    return y


def _reduction(reduce_op: str) -> str:
    supported(reduce_op.lower() in _REDUCTIONS, f"The reduction '{reduce_op}'")
    return _REDUCTIONS[reduce_op.lower()]


def all_reduce(input: Handle, reduce_op: str, group_name: str) -> Handle:
    return _in_group(apply("AllReduce", input, group=(0,), reduction=_reduction(reduce_op)), group_name)


def all_gather_into_tensor(input: Handle, group_size: int, group_name: str) -> Handle:
    x = input if input.rank else input.reshape(1)
    return _in_group(apply("AllGather", x, group=range(group_size)), group_name, group_size)


def reduce_scatter_tensor(input: Handle, reduce_op: str, group_size: int, group_name: str) -> Handle:
    y = apply("ReduceScatter", input, group=range(group_size), reduction=_reduction(reduce_op))
    return _in_group(y, group_name, group_size)


def all_to_all_single(
    input: Handle, output_split_sizes: Sequence[int], input_split_sizes: Sequence[int], group_name: str
) -> Handle:
    size = len(input_split_sizes)
    y = apply("AllToAll", input, group=range(size), sent=input_split_sizes, received=output_split_sizes)
    return _in_group(y, group_name, size)


def broadcast(input: Handle, src: int, group_name: str) -> Handle:
    return _in_group(apply("Broadcast", input, group=(src,), root=src), group_name)


def isend(tensor: Handle, dst: int, tag: int, group_name: str, meta_outputs: Any) -> Handle:
    supported(not tag, "A tag on a send")
    sent = _in_group(apply("Send", tensor, peer=dst), group_name)
    return tensor if meta_outputs.shape == tensor.shape else sent.reshape(meta_outputs.shape)


def irecv(tensor: Handle, src: int, tag: int, group_name: str) -> Handle:
    supported(not tag, "A tag on a receive")
    y = _in_group(tensor.builder.op("Receive", peer=src, shape=tensor.shape, dtype=tensor.dtype), group_name)
    tensor.builder.write(tensor, y)
    return y


def _for_each(single: Callable[..., Handle]) -> Callable[..., list[Handle]]:
    return lambda inputs, *arguments, **keywords: [single(x, *arguments, **keywords) for x in inputs]


for _library in ("_c10d_functional", "_c10d_functional_autograd"):
    for _converter in (all_reduce, all_gather_into_tensor, reduce_scatter_tensor):
        register(f"{_library}.{_converter.__name__}_coalesced", _for_each(_converter))
        register(f"{_library}.{_converter.__name__}", _converter)
    for _other in (all_to_all_single, broadcast, isend, irecv):
        register(f"{_library}.{_other.__name__}", _other)
register("_c10d_functional.wait_tensor", lambda tensor: tensor)
register("_c10d_functional._wrap_tensor_autograd", lambda input: input)
