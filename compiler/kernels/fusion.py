"""Which nodes can share one pass over their tiles."""

from compiler.ir import Node
from compiler.kernels.aicpu import aicpu_reason
from compiler.kernels.engines import engine_type
from compiler.kernels.kernel import Subgraph
from compiler.kernels.vector_work import rows_of
from compiler.ops import OPS, Family, Trait
from compiler.ops.sharing import is_view, mutates, source_of
from compiler.target import Chip

PRODUCT_FAMILIES = (Family.MATMUL, Family.CONV)
VECTOR_FAMILIES = (Family.ELEMENTWISE, Family.NORM, Family.REDUCE, Family.POOL)
_PER_POSITION = ("BatchNorm", "Cast", "Quantize", "Dequantize")
_ALONG_ROWS = ("Rotary", "SwiGlu")
_ROWS_IN_UB = 16
"""A row that other nodes wait for must fit UB this many times, widened and double-buffered."""
_MAIN_FIRST = (*PRODUCT_FAMILIES, Family.ROUTING, Family.SCATTER, Family.POOL, Family.NORM, Family.REDUCE)


def main_node(subgraph: Subgraph) -> Node:
    """The node that decides the kernel's tiling, and gives it its name."""
    nodes = [node for node in subgraph.nodes if not is_view(node)] or subgraph.nodes
    return next((node for family in _MAIN_FIRST for node in nodes if OPS[node.op].family is family), nodes[0])


def structural_refusal(subgraph: Subgraph, chip: Chip) -> str | None:
    if len(subgraph.nodes) == 1 or engine_type(subgraph.nodes):
        return None
    main = main_node(subgraph)
    family = OPS[main.op].family
    by_family: dict[Family, list[Node]] = {}
    for node in subgraph.nodes:
        op = OPS[node.op]
        by_family.setdefault(op.family, []).append(node)
        if reason := aicpu_reason(node, chip):
            return f"'{node.name}' runs on the AICPU: {reason}"
        if mutates(node):
            return f"'{node.name}' writes its input"
        if op.family not in (*VECTOR_FAMILIES, Family.VIEW) and (node is not main or family not in PRODUCT_FAMILIES):
            return f"'{node.name}' ({node.op}) needs a tiling of its own"
    by_rows = by_family.get(Family.NORM, []) + by_family.get(Family.REDUCE, [])
    pools = by_family.get(Family.POOL, [])
    if len({rows_of(node) for node in by_rows if node.input(0).elements}) > 1:
        return "its reductions fold different rows"
    if len(pools) + bool(by_rows) > 1:
        return "a pool's windows cannot share tiles with another pool or a reduction"
    if family not in PRODUCT_FAMILIES:
        return None
    if any(x.producer in subgraph.nodes for x in main.operands):
        return f"the Cube reads the inputs of '{main.name}' from L1, which the Vector unit does not write"
    result = main.outputs[0]
    if any(y.elements > result.elements for node in subgraph.nodes for y in node.outputs):
        return f"it makes more elements than the tiles of '{main.name}' hold"
    if pools and family is Family.MATMUL:
        return "a pool can only follow a convolution"
    for node in by_rows:
        rows = rows_of(node)
        if family is Family.MATMUL and (rows.inner != 1 or rows.length != result.shape[-1]):
            return f"the rows of '{node.name}' are not the rows of the product"
        spatial = node.attributes.get("axes") == tuple(range(2, len(result.shape)))
        if family is Family.CONV and not (
            spatial and OPS[node.op].family is Family.REDUCE and not _feeds(node, subgraph)
        ):
            return f"'{node.name}' needs more of the image than one tile holds"
    return None


def _feeds(node: Node, subgraph: Subgraph) -> bool:
    return any(user in subgraph.nodes for y in node.outputs for user, _ in y.uses)


def is_positionwise(node: Node) -> bool:
    """A result depends on one position of each input, so any tiling will do."""
    return Trait.POINTWISE in OPS[node.op].traits or node.op in _PER_POSITION


def tile_refusal(subgraph: Subgraph, chip: Chip) -> str | None:
    """Why a node would need data from outside the tile that its core holds. For subgraphs of a sound structure."""
    if engine_type(subgraph.nodes):
        return None
    main, members = main_node(subgraph), set(subgraph.nodes)
    by_rows = [node for node in subgraph.nodes if OPS[node.op].family in (Family.NORM, Family.REDUCE)]
    rows = rows_of(by_rows[0]) if by_rows and by_rows[0].input(0).elements else None
    after_product = OPS[main.op].family in PRODUCT_FAMILIES
    waited_for = len(by_rows) > 1 or any(OPS[n.op].family is Family.REDUCE and _feeds(n, subgraph) for n in by_rows)
    if rows and waited_for and (rows.inner > 1 or 4 * rows.length * _ROWS_IN_UB > chip.core.ub_bytes):
        return f"UB cannot hold whole rows for '{by_rows[0].name}' and the nodes after it"
    for node in subgraph.nodes:
        family = OPS[node.op].family
        inner = [x for x in node.operands if x.producer in members]
        if after_product and node is not main and not inner:
            return f"'{node.name}' does not follow '{main.name}'"
        if family is Family.POOL and any(map(is_view, subgraph.nodes)):
            return f"a view moves the windows of '{node.name}'"
        walked = node.outputs[0] if family is Family.ELEMENTWISE else node.input(0)
        for x in inner:
            statistic = rows is not None and x.elements == rows.count
            if family is Family.ELEMENTWISE and not is_positionwise(node):
                whole_rows = rows and rows.inner == 1 and rows.length % x.shape[-1] == 0 and not after_product
                if not (node.op in _ALONG_ROWS and x is node.input(0) and whole_rows):
                    return f"'{node.name}' ({node.op}) pairs elements that lie in different tiles"
            elif x.elements != walked.elements and not (statistic and family is Family.ELEMENTWISE):
                return f"every tile of '{node.name}' needs all of '{source_of(x).name}'"
    return None
