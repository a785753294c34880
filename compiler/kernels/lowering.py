"""From a subgraph to a kernel: one template, or several joined. Equal subgraphs share a kernel."""

from collections.abc import Hashable
from dataclasses import replace

from msgspec import structs

from compiler.errors import ChipError, PlanError
from compiler.ir import Symbolic, Tensor
from compiler.ir.dims import bind, symbols_in
from compiler.ir.program import Engine
from compiler.kernels.chaining import BAND_SHARE_OF_L1, chained, find_links
from compiler.kernels.folding import LAYOUT_FAMILIES, NoRoom, find_fold, folded
from compiler.kernels.fusion import main_node, structural_refusal, tile_refusal
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.kernels.restraint import quickest_within
from compiler.kernels.stages import Group, Refusal, Stages, part_of, stages_of
from compiler.kernels.staging import require_memory, staged
from compiler.kernels.templates import cann_type, engine_of, most_cores
from compiler.ops import OPS
from compiler.ops.sharing import is_view
from compiler.target import Chip

SCRATCH_SHARE_OF_UB = 0.3


class Lowering:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self._kernels: dict[Hashable, Kernel] = {}
        self._groups: dict[Hashable, Kernel] = {}
        self._staged: dict[Hashable, Kernel] = {}
        self._smaller: dict[str, Lowering] = {}

    def refusal(self, subgraph: Subgraph) -> str | None:
        """Why no fixed template makes these nodes one kernel, or None if one does."""
        if reason := structural_refusal(subgraph, self.chip):
            return reason
        try:
            self._cached(subgraph)
        except ChipError as error:
            return str(error).removesuffix(".")
        return None

    def lower(self, subgraph: Subgraph) -> Kernel:
        try:
            if stages := stages_of(subgraph):
                return self._lower_stages(subgraph, stages)
            if reason := structural_refusal(subgraph, self.chip):
                raise Refusal(reason)
            return self._cached(subgraph)
        except Refusal as refusal:
            raise PlanError(f"The nodes {list(subgraph.nodes)} cannot be one kernel: {refusal}.") from None
        except ChipError as error:
            raise ChipError(f"For node {main_node(subgraph)}, {error} Raise it with --set.") from None

    def lower_group(self, subgraph: Subgraph) -> Kernel:
        """Nodes that share their tiles: a template, with layout changes folded in and products chained in L1.

        Raises `Refusal` if they cannot; a single node that fits no tile raises `ChipError`.
        """
        if len(subgraph.nodes) == 1:
            return self._cached(subgraph)
        key = signature(subgraph)
        if key not in self._groups:
            try:
                self._groups[key] = _with_ops(self._group(subgraph), subgraph)
            except ChipError as error:
                raise Refusal(str(error).removesuffix(".")) from None
        return self._groups[key]

    def _group(self, subgraph: Subgraph) -> Kernel:
        if not all(node.outputs[0].elements for node in subgraph.nodes):
            raise Refusal("one of its results is empty")
        require_memory(subgraph)
        if fold := find_fold(subgraph):
            alone = self._cached(part_of(subgraph, [fold.node]))
            try:
                return _compound(folded(subgraph, fold, self._on_cores(fold.rest), alone, self.chip))
            except NoRoom:
                rest = self._with_less("ub_bytes", 1 - SCRATCH_SHARE_OF_UB)._on_cores(fold.rest)
                return _compound(folded(subgraph, fold, rest, alone, self.chip))
        if node := next((node for node in subgraph.nodes if OPS[node.op].family in LAYOUT_FAMILIES), None):
            raise Refusal(f"'{node.name}' can fold into the kernel before it or the one after it, but not both")
        for part in (links := find_links(subgraph)) or [subgraph]:
            if reason := structural_refusal(part, self.chip) or tile_refusal(part, self.chip):
                raise Refusal(reason)
            if links and engine_of(main_node(part), self.chip) is not Engine.AI_CORE:
                raise Refusal(f"on {self.chip.name} no path leads from '{main_node(part).name}' to L1")
        if not links:
            return self._cached(subgraph)
        beside_bands = self._with_less("l1_bytes", 1 - BAND_SHARE_OF_L1)._cached
        return _compound(chained(subgraph, links, self.chip, most_cores(subgraph, self.chip).cube, beside_bands))

    def _on_cores(self, subgraph: Subgraph) -> Kernel:
        kernel = self.lower_group(subgraph)
        if kernel.engine is Engine.AI_CPU:
            raise Refusal(f"'{subgraph.nodes[0].name}' runs on the AICPU")
        return kernel

    def _with_less(self, key: str, share: float) -> "Lowering":
        """For the same chip, but with only this share of one buffer."""
        if key not in self._smaller:
            core = structs.replace(self.chip.core, **{key: max(1, int(getattr(self.chip.core, key) * share))})
            self._smaller[key] = Lowering(structs.replace(self.chip, core=core))
        return self._smaller[key]

    def _lower_stages(self, subgraph: Subgraph, stages: Stages) -> Kernel:
        key = signature(subgraph), stages
        if key not in self._staged:
            try:
                kernel = self._in_stages(subgraph, stages)
            except Refusal:  # the stages were chosen for larger shapes; each node in turn is always sound
                nodes = enumerate(subgraph.nodes)
                kernel = self._in_stages(subgraph, tuple((Group((at,)),) for at, node in nodes if not is_view(node)))
            self._staged[key] = _with_ops(kernel, subgraph)
        return self._staged[key]

    def _in_stages(self, subgraph: Subgraph, stages: Stages) -> Kernel:
        if len(stages) == 1 and [len(group.members) for group in stages[0]] == [len(subgraph.nodes)]:
            return self.lower_group(replace(subgraph, cores=stages[0][0].cores))
        parts = [
            [part_of(subgraph, [subgraph.nodes[at] for at in group.members], group.cores) for group in stage]
            for stage in stages
        ]
        lowered = [[(part, self.lower_group(part)) for part in stage] for stage in parts]
        return _compound(staged(subgraph, lowered, self.chip))

    def _cached(self, subgraph: Subgraph) -> Kernel:
        key = signature(subgraph)
        if key not in self._kernels:
            static = _at_bound(subgraph) if _is_symbolic(subgraph) else subgraph
            self._kernels[key] = quickest_within(static, self.chip)
        return self._kernels[key]


def _compound(kernel: Kernel) -> Kernel:
    """CANN has no such kernel, so no measurement of its main op's family validates it."""
    return structs.replace(kernel, family="compound")


def _with_ops(kernel: Kernel, subgraph: Subgraph) -> Kernel:
    return structs.replace(kernel, ops=tuple(cann_type(node) for node in subgraph.nodes))


def signature(subgraph: Subgraph) -> Hashable:
    """Equal for subgraphs that differ only in names and values."""
    number = {x: index for index, x in enumerate(subgraph.inputs)}
    parts: list[Hashable] = [(x.dtype, x.shape, x.layout, x.constant is None) for x in subgraph.inputs]
    for node in subgraph.nodes:
        inputs = tuple(x and number[x] for x in node.inputs)
        parts.append((node.op, tuple(node.attributes.items()), inputs, node.core_limit))
        for y in node.outputs:
            number[y] = len(number)
            parts.append((y.dtype, y.shape, y.layout))
    return (*parts, tuple(number[y] for y in subgraph.outputs), subgraph.cores)


def _is_symbolic(subgraph: Subgraph) -> bool:
    tensors = (*subgraph.inputs, *(y for node in subgraph.nodes for y in node.outputs))
    in_shapes = any(isinstance(dim, Symbolic) for x in tensors for dim in x.shape)
    return in_shapes or bool(symbols_in([node.attributes for node in subgraph.nodes if node.attributes]))


def _at_bound(subgraph: Subgraph) -> Subgraph:
    """A copy in which every symbol has its upper bound."""
    twins = {
        x: Tensor(x.name, x.dtype, bind(x.shape, {}), x.layout, x.constant)
        for node in subgraph.nodes
        for x in (*node.operands, *node.outputs)
    }
    nodes = tuple(
        replace(
            node,
            inputs=[x and twins[x] for x in node.inputs],
            outputs=[twins[y] for y in node.outputs],
            attributes=bind(node.attributes, {}),
        )
        for node in subgraph.nodes
    )
    for node in nodes:  # a fused kernel is recognised by how its nodes are joined
        for position, x in enumerate(node.inputs):
            if x:
                x.uses[node, position] = None
        for y in node.outputs:
            y.producer = node
    inputs, outputs = (tuple(twins[x] for x in side) for side in (subgraph.inputs, subgraph.outputs))
    return replace(subgraph, nodes=nodes, inputs=inputs, outputs=outputs)
