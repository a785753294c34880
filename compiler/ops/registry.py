"""What an op is: a shape rule, a numpy value, a gradient rule, traits and the kernel family that runs it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from typing import Any

import numpy as np

from compiler.errors import LimitError, ShapeError, UnsupportedError, suggestion
from compiler.ir import Attributes, DType, Graph, Node, Tensor, TensorType
from compiler.ir.casting import convert
from compiler.ir.dims import bind
from compiler.ops.backward import Rule

Array = np.ndarray[Any, Any]
TILE_KERNEL = "TileKernel"
"""The op of a user's tile kernel. `compiler.tile.custom` registers it, since few graphs have use for it."""
MAX_ELEMENTS = 2**56
"""Past this a tensor's bit count overflows 64-bit addresses."""


class Family(Enum):
    """The kernel family, with what its tile programs read from a node."""

    VIEW = auto()  # no kernel: output 0 is input 0's memory
    ELEMENTWISE = auto()  # inputs broadcast to output 0; any other input is read once, evenly
    MATMUL = auto()  # inputs a, b, then small vectors; `transpose_a`, `transpose_b`
    CONV = auto()  # inputs x, filter, then small vectors; `strides`, `pads`, `dilations`, `groups`
    POOL = auto()  # channel-first; `kernel`, `strides`
    REDUCE = auto()  # folds input 0 along `axes`
    NORM = auto()  # rows along `axes` (or channel `groups`) in, the same rows out: softmax, norms, scans
    TRANSPOSE = auto()  # `perm`
    TRANSDATA = auto()  # the same values in another layout
    COPY = auto()  # moves runs of bytes: slice, concat, split, pad, expand, tile
    GATHER = auto()  # inputs data, indices: each index fetches one run of the output
    SCATTER = auto()  # inputs data, indices, updates: each index writes one run
    SORT = auto()  # `axis`, `k`
    ATTENTION = auto()  # inputs q, k, v; `layout`, `causal`, `paged`
    ROUTING = auto()  # chooses experts, or moves rows to them and back; each op has a kernel of its own
    SEQUENCE = auto()  # works on the heads of each token in turn; each op has a kernel of its own
    RECURRENT = auto()  # inputs x, the input's weights, the hidden state's; `gates`
    AICPU = auto()  # no AI Core kernel
    COLLECTIVE = auto()  # no kernel: the collective library moves data between ranks
    CUSTOM = auto()  # a user's kernel, which brings its own tile program


class Trait(Flag):
    NONE = 0
    COMMUTATIVE = auto()
    MUTATES = auto()  # a reference op: output 0 is input 0's memory, which it writes
    STATEFUL = auto()  # never folded or merged
    POINTWISE = auto()  # an output element depends on the same (broadcast) position of each input alone
    FIXPIPE = auto()  # FixPipe can apply it while copying out of L0C
    NEEDS_FP32 = auto()  # mixed precision leaves it wide
    DATA_SIZED = auto()  # the size of a result depends on the data; see `indexing`


@dataclass(frozen=True, slots=True)
class Mix:
    """Vector instructions that one pass over the data takes, by cost class."""

    unary: float = 0  # one tensor operand: muls, adds, relu, abs, copy, fill
    binary: float = 0  # two tensor operands: add, mul, max, compare, select
    exp: float = 0  # exp, ln, sqrt
    div: float = 0
    reduce: float = 0  # reductions along a row
    gather: float = 0  # element by element, by index
    fp32: bool = False  # narrower floats are widened first
    scalar: float = 0  # scalar operations per element, where the work cannot be vectorised or runs on the AICPU


@dataclass(frozen=True, slots=True)
class Op:
    """`infer(attributes, *types)` and `value(attributes, *arrays)` get None for an absent optional input.

    `value` receives floats narrower than fp32 widened to it, and its results are rounded once to the inferred dtypes.
    Either may return one result bare. `infer` raises `ShapeError`; the caller adds the node's name.
    """

    name: str
    family: Family
    infer: Callable[..., Any]
    value: Callable[..., Any]
    cann_type: str = ""
    """CANN's name for its kernel, where that differs."""
    mix: Mix | Callable[[Attributes], Mix] = Mix()
    traits: Trait = Trait.NONE
    defaults: Attributes = field(default_factory=dict)
    lower: Callable[..., Any] | None = None
    """For CUSTOM: `lower(subgraph, chip)` gives its Kernel."""
    gradient: Rule | None = None

    def mix_for(self, attributes: Attributes) -> Mix:
        return self.mix if isinstance(self.mix, Mix) else self.mix(attributes)


OPS: dict[str, Op] = {}


def register(op: Op) -> Op:
    OPS[op.name] = op
    return op


def lookup(name: str) -> Op:
    if name not in OPS:
        raise UnsupportedError(f"There is no op '{name}'.{suggestion(name, OPS)}")
    return OPS[name]


def infer(op: str, attributes: Attributes, inputs: Iterable[TensorType | None]) -> list[TensorType]:
    types = lookup(op).infer(attributes, *inputs)
    return [types] if isinstance(types, TensorType) else list(types)


def evaluate(op: str, attributes: Attributes, inputs: Sequence[Array | None]) -> list[Array]:
    """The op's results, each rounded once to its dtype. Symbols in `attributes` must be bound already."""
    types = infer(op, attributes, [x if x is None else TensorType(DType.of(x.dtype), x.shape) for x in inputs])
    with np.errstate(all="ignore"):
        results = OPS[op].value(attributes, *(x if x is None else _widened(x) for x in inputs))
        results = results if isinstance(results, list | tuple) else [results]
        return [convert(np.asarray(y), type_.dtype.numpy) for y, type_ in zip(results, types)]


def add_node(
    graph: Graph,
    op: str,
    inputs: Sequence[Tensor | None],
    attributes: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    layers: tuple[str, ...] = (),
    like: Node | None = None,
) -> Node:
    """Append a node with inferred ND outputs. `like` lends its name, layers, role, stream label and core limit."""
    name = name or (like.name if like else op)
    attributes = {**lookup(op).defaults, **(attributes or {})}
    try:
        types = infer(op, attributes, [tensor.type if tensor else None for tensor in inputs])
    except ShapeError as error:
        raise ShapeError(f"Node '{name}' ({op}) with inputs {[t for t in inputs if t]}: {error}") from None
    for _, shape in types:
        if any(dim < 0 for dim in shape):
            raise ShapeError(f"Node '{name}' ({op}) would have the negative output shape {list(shape)}.")
        if math.prod(bind(shape, {})) > MAX_ELEMENTS:
            raise LimitError(f"Node '{name}' ({op}): the size of its output {list(shape)} overflows 64 bits.")
    outputs = [graph.new_tensor(f"{name}:{position}", *type_) for position, type_ in enumerate(types)]
    node = graph.append(Node(name, op, list(inputs), outputs, attributes))
    node.layers = layers or (like.layers if like else (node.name,))
    if like:
        node.stream_label, node.core_limit = like.stream_label, like.core_limit
        node.role, node.copy = like.role, like.copy
    return node


def _widened(array: Array) -> Array:
    dtype = DType.of(array.dtype)
    if dtype.is_float and dtype.bits < 32:
        return convert(array, np.float32)
    return array.astype(np.int8) if dtype.bits < 8 else array
