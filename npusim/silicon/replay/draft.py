"""The kernels of one row while they are being rebuilt."""

from collections.abc import Callable, Sequence
from typing import Any

from compiler.errors import ShapeError
from compiler.ir import Constant, DType, Format, Graph, Layout, Node, Tensor, TensorType
from compiler.ir.constant import Absent
from compiler.kernels.kernel import Subgraph
from compiler.ops import add_node, lookup
from compiler.target import Chip
from npusim.silicon.profiles import Operand, Row
from npusim.silicon.profiles.table import column_key
from npusim.silicon.replay.operands import View, dtype_of, format_of, native_layout, padded_view

HIT_SHARES, DRAM_BYTES = "l2_hit_shares", "dram_bytes"
"""Attributes with which an export says what L2 did for a kernel."""
_NO_VALUES = Absent("a profile holds no values")


class Draft:
    """`inputs` and `outputs` are the row's operands without the absent ones."""

    def __init__(self, row: Row, chip: Chip) -> None:
        self.row, self.chip = row, chip
        self.inputs = [operand for operand in row.inputs if operand]
        self.outputs = [operand for operand in row.outputs if operand]
        self.notes: dict[str, None] = {}
        self.positions: dict[Tensor, int] = {}
        """For a tensor that stands for one of the row's inputs, which."""
        self._attributes = {column_key(key): value for key, value in row.attributes.items() if value is not None}
        self._graph = Graph(row.type)
        self._kernels: list[list[Node]] = [[]]
        self._results: list[Tensor] = []
        self._replaced = {} if chip.depth(DType.BF16) else {DType.BF16: DType.FP16}

    @property
    def is_exported(self) -> bool:
        """The row is one kernel of a simulated run, not a framework's call, and its dtypes are those that ran."""
        return HIT_SHARES in self.row.attributes

    @property
    def is_call(self) -> bool:
        """The row is a framework's call on plain tensors: it has attributes, which no profiler records."""
        plain = all(format_of(operand) is Format.ND for operand in (*self.inputs, *self.outputs))
        return plain and bool(self._attributes.keys() - {"hf32"}) and not self.is_exported

    def note(self, text: str) -> None:
        self.notes[text] = None

    def attribute(self, *names: str, default: Any = None) -> Any:
        """The first of these that the row gives, in any letter case and with or without underscores."""
        return next((self._attributes[key] for key in map(column_key, names) if key in self._attributes), default)

    def flag(self, *names: str) -> bool | None:
        value = self.attribute(*names)
        return None if value is None else str(value).lower() not in ("false", "0", "no", "")

    def integers(self, *names: str) -> tuple[int, ...]:
        value = self.attribute(*names, default=())
        return tuple(map(int, value if isinstance(value, list | tuple) else [value]))

    def axes(self, rank: int) -> tuple[int, ...]:
        """The axes that the row names, counted from the front."""
        axes = self.integers("axes", "axis", "dim", "dims", "dimension")
        if not all(-rank <= axis < rank for axis in axes):
            raise ShapeError(f"the axes {list(axes)} do not suit rank {rank}")
        return tuple(sorted({axis % rank for axis in axes}))

    def dtype(self, operand: Operand) -> DType:
        """The operand's dtype, or fp16 where the chip lacks that."""
        dtype = dtype_of(operand)
        if dtype in self._replaced:
            self.note(f"{dtype} taken as fp16, since this chip lacks it")
        return self._replaced.get(dtype, dtype)

    def on_cube(self, operand: Operand) -> None:
        """Say that the Cube multiplies this operand, before taking any tensor."""
        lacking = dtype_of(operand).is_float and not self.chip.depth(dtype_of(operand), bool(self.flag("hf32")))
        if lacking and not (self.is_exported and dtype_of(operand).bits > 16):  # such a product ran on the AICPU
            self._replaced[dtype_of(operand)] = DType.FP16

    def take(self, operand: Operand, view: View | None = None, *, weight: bool = False) -> Tensor:
        """An input of the row, seen as `view` or else with all its padding."""
        shape, layout = self._for_dtype(operand, view or padded_view(operand))
        tensor = self._graph.new_tensor("weight" if weight else "input", self.dtype(operand), shape, layout)
        tensor.constant = Constant(tensor.dtype, shape, _NO_VALUES) if weight else None
        self.positions.update((tensor, at) for at, listed in enumerate(self.row.inputs) if listed is operand)
        return tensor

    def node(self, op: str, inputs: Sequence[Tensor | None], **attributes: Any) -> Node:
        """Add an op to the open kernel. Results of the first input's shape keep its layout."""
        node = add_node(self._graph, op, inputs, attributes)
        for result in node.outputs:
            result.layout = next((x.layout for x in node.operands if x.shape == result.shape), result.layout)
        self._kernels[-1].append(node)
        return node

    def apply(self, op: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        return self.node(op, inputs, **attributes).outputs[0]

    def declare(
        self, op: str, inputs: Sequence[Tensor | None], results: Sequence[TensorType], **attributes: Any
    ) -> Node:
        """Like `node`, for an op whose shape rule needs attributes that a profile lacks and timing does not read."""
        outputs = [self._graph.new_tensor(op, *result) for result in results]
        node = self._graph.append(Node(op, op, list(inputs), outputs, {**lookup(op).defaults, **attributes}))
        self._kernels[-1].append(node)
        return node

    def alone(self, op: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        """Apply an op in a kernel of its own."""
        self.next_kernel()
        result = self.apply(op, *inputs, **attributes)
        self.next_kernel()
        return result

    def converted(self, x: Tensor, layout: Layout) -> Tensor:
        result = self.alone("TransData", x)
        result.layout = layout
        return result

    def swapped_last(self, x: Tensor, axis: int) -> Tensor:
        """With this axis and the last changing places, as a call does around a kernel that works on rows."""
        last = len(x.shape) - 1
        if axis == last:
            return x
        self.note("a call on another axis than the last: its transposes are included")
        return self.alone("Transpose", x, perm=(*range(axis), last, *range(axis + 1, last), axis))

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype is dtype else self.apply("Cast", x, to=dtype)

    def give(self, result: Tensor, operand: Operand, view: View | None = None) -> None:
        """Make `result` an output of the row, in the operand's dtype and layout. Their sizes must agree."""
        view = view or padded_view(operand)
        result = self.cast(result, self.dtype(operand))
        result.layout = view.layout
        if dtype_of(operand).nbytes(operand.elements) * result.dtype.bits != result.nbytes * dtype_of(operand).bits:
            raise ShapeError(f"its inputs give {list(result.storage_shape)}, not the output {list(operand.shape)}")
        result.layout = self._for_dtype(operand, view).layout
        self._results.append(result)

    def next_kernel(self) -> None:
        """What is added from now on runs in a kernel of its own."""
        self._kernels.append([])

    def subgraphs(self) -> tuple[Subgraph, ...]:
        return tuple(Subgraph.of(nodes, self._results) for nodes in self._kernels if nodes)

    def _for_dtype(self, operand: Operand, view: View) -> View:
        dtype = self.dtype(operand)
        if dtype.bits == dtype_of(operand).bits:
            return view
        return View(view.shape, native_layout(view.layout.format, dtype, view.layout.groups))


Rebuilder = Callable[[Draft], None]
