"""An address for every tensor that lies in global memory, and a workspace for every kernel that needs one."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from compiler.errors import LimitError
from compiler.ir import Graph, Tensor, round_up
from compiler.plan.actions import Action, state_tensors
from compiler.plan.aliases import Aliases
from compiler.plan.packing import BLOCK_ALIGNMENT_BYTES, Block, Life, Piece, pack
from compiler.plan.plan import Address, KernelTask, Plan, Region, Task

GUARD_BYTES = 32
_MOST_PIECES = 32
"""A block in more pieces than this has one lifetime."""


class TooLarge(LimitError):
    """It brings the plan that does not fit, from which a caller can work out what would."""

    def __init__(self, message: str, plan: Plan | None = None) -> None:
        super().__init__(message)
        self.plan = plan


def block_bytes(nbytes: int) -> int:
    """What a tensor takes: a guard for the overrun of its last burst, and padding up to the next block."""
    return round_up(nbytes + GUARD_BYTES, BLOCK_ALIGNMENT_BYTES) if nbytes else 0


def plan_memory(
    graph: Graph, actions: Sequence[Action], aliases: Aliases
) -> tuple[dict[str, Address], dict[Region, int]]:
    """Addresses by tensor name, and the size of each region. Only activations share bytes over time."""
    of_actions = (tensor for action in actions for tensor in (*action.reads, *action.writes))
    of_elided = (tensor for node in aliases.elided for tensor in (*node.operands, *node.outputs))
    tensors = dict.fromkeys([*graph.inputs.values(), *of_actions, *of_elided, *graph.outputs.values()])
    state = state_tensors(graph)
    boundary = {aliases.root(tensor) for tensor in (*graph.inputs.values(), *graph.outputs.values())}
    region_bytes = dict.fromkeys(Region, 0)
    places: dict[Tensor, tuple[Region, int]] = {}
    for root in dict.fromkeys(map(aliases.root, tensors)):
        if root.constant is not None or root in boundary:
            region = Region.WEIGHTS if root.constant is not None else Region.STATE if root in state else Region.IO
            places[root] = region, region_bytes[region]
            region_bytes[region] += block_bytes(root.nbytes)

    blocks = _activation_blocks(actions, aliases, places)
    region_bytes[Region.ACTIVATIONS] = pack(list(blocks.values()))
    places |= {root: (Region.ACTIVATIONS, block.offset) for root, block in blocks.items()}

    addresses = {}
    for tensor in tensors:
        root, inner_offset = aliases.locate(tensor)
        if root in places or not tensor.nbytes:
            region, offset = places.get(root, (Region.ACTIVATIONS, 0))
            addresses[tensor.name] = Address(region, offset + inner_offset, tensor.nbytes)
    return addresses, region_bytes


def _activation_blocks(actions: Sequence[Action], aliases: Aliases, placed: Container[Tensor]) -> dict[Tensor, Block]:
    uses: dict[Tensor, list[tuple[int, int, int, Action]]] = {}
    for index, action in enumerate(actions):
        for tensor in (*action.reads, *action.writes):
            root, start = aliases.locate(tensor)
            if root not in placed:
                uses.setdefault(root, []).append((start, start + tensor.nbytes, index, action))
    blocks = {}
    for root, root_uses in uses.items():
        block = blocks[root] = Block(block_bytes(root.nbytes))
        cuts = sorted({at for use in root_uses for at in use[:2]} - {0, root.nbytes})
        if 0 < len(cuts) < _MOST_PIECES:
            block.pieces = [Piece(block, *ends, Life()) for ends in pairwise([0, *cuts, block.nbytes])]
        for start, end, index, action in root_uses:
            for life in (
                block.life,
                *(piece.life for piece in block.pieces if start < piece.end and piece.start < end),
            ):
                life.use(index, action.stream, action.position, action.seen)
    return blocks


def with_workspaces(tasks: Iterable[Task]) -> tuple[list[Task], int]:
    """The tasks with their workspaces, and the region's size. The kernels of a stream take turns in one area."""
    tasks = list(tasks)
    needed: dict[int, int] = {}
    for task in tasks:
        if isinstance(task, KernelTask):
            needed[task.stream] = max(needed.get(task.stream, 0), block_bytes(task.kernel.workspace_bytes))
    offsets, total = {}, 0
    for stream, nbytes in needed.items():
        offsets[stream], total = total, total + nbytes
    for index, task in enumerate(tasks):
        if isinstance(task, KernelTask) and ((nbytes := task.kernel.workspace_bytes) or task.workspace):
            workspace = Address(Region.WORKSPACE, offsets[task.stream], nbytes) if nbytes else None
            tasks[index] = replace(task, workspace=workspace)
    return tasks, total


def require_fit(plan: Plan) -> None:
    """Refuse a plan that exceeds the chip's memory, or if its options allow that, warn."""
    if plan.fits:
        return
    usable = plan.chip.dram.usable_bytes
    sizes = [*plan.fullest.region_bytes.items(), ("HCCL buffers", plan.fullest.hccl_bytes)]
    parts = ", ".join(f"{name} {size_text(nbytes)}" for name, nbytes in sizes if nbytes)
    who = f"With {plan.parallelism}, rank {plan.fullest.rank}" if plan.system else "The model"
    message = (
        f"{who} needs {size_text(plan.peak_memory_bytes)} ({parts}), which is "
        f"{size_text(plan.peak_memory_bytes - usable)} more than the {size_text(usable)} usable on {plan.chip.name}."
    )
    if not plan.options.get("allow_oversize"):
        raise TooLarge(
            f"{message} Use a smaller batch or sequence, quantise the weights or choose a larger chip; "
            "--allow-oversize times it anyway.",
            plan,
        )
    plan.warnings.append(message)


def size_text(nbytes: int) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.2f} {unit}"
    return f"{nbytes} bytes"
