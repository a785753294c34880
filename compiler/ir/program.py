"""Tile programs: what each core does, as loops of pipe instructions over buffer slots.

Pipes run their instructions in order and overlap with each other. Buffers order them, as flags do on the chip:
`fills` moves to a buffer's next slot and waits until that is free, `uses` waits until the current slot is written,
and `updates` reads and writes the current slot. Two slots are double buffering.

Programs hold amounts of work, never times or cache hits. Loops are never unrolled; tails are peeled.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import StrEnum

from msgspec import Struct

_SECTOR_BYTES = 32
_LINE_BYTES = 128


class Engine(StrEnum):
    AI_CORE = "AI_CORE"  # a cube core, or a coupled core
    AI_VECTOR_CORE = "AI_VECTOR_CORE"
    MIX = "MIX"  # a cube core with its vector cores; the vector pipes' instructions are those of each one
    AI_CPU = "AI_CPU"


class Pipe(StrEnum):
    SCALAR = "scalar"
    MTE2 = "mte2"
    MTE1 = "mte1"
    CUBE = "cube"
    FIXPIPE = "fixpipe"
    VECTOR_SCALAR = "vector_scalar"  # in MIX only
    VECTOR_MTE2 = "vector_mte2"  # in MIX only
    VECTOR = "vector"
    MTE3 = "mte3"


VECTOR_PIPES = frozenset({Pipe.VECTOR_SCALAR, Pipe.VECTOR_MTE2, Pipe.VECTOR, Pipe.MTE3})
STORE_PIPES = frozenset({Pipe.FIXPIPE, Pipe.MTE3})


class Memory(StrEnum):
    L0A = "l0a"
    L0B = "l0b"
    L0C = "l0c"
    L1 = "l1"
    UB = "ub"
    GM = "gm"  # a ring in the workspace, through which a cube core and its vector cores hand tiles over


class Unit(StrEnum):
    """What the chip prices in cycles. A vector repeat is 256 bytes."""

    CUBE_STEP = "cube_step"
    CUBE_ISSUE = "cube_issue"
    CUBE_WAIT = "cube_wait"  # a cycle in which a weight-stationary array loads, fills or drains
    L0A_BYTE = "l0a_byte"
    L0B_BYTE = "l0b_byte"
    IM2COL_BYTE = "im2col_byte"
    MTE1_ISSUE = "mte1_issue"
    PIXEL = "pixel"
    L0C_ELEMENT = "l0c_element"
    VECTOR_ISSUE = "vector_issue"
    UNARY_REPEAT = "unary_repeat"
    BINARY_REPEAT = "binary_repeat"
    EXP_REPEAT = "exp_repeat"
    DIV_REPEAT = "div_repeat"
    REDUCE_REPEAT = "reduce_repeat"
    SHUFFLE_REPEAT = "shuffle_repeat"
    BLOCKING_REPEAT = "blocking_repeat"  # a shuffle of channels into blocks, or out of them
    WINDOW_REPEAT = "window_repeat"
    GATHER_REPEAT = "gather_repeat"
    SORT_REPEAT = "sort_repeat"
    SCALAR_OPERATION = "scalar_operation"
    MASKED_BLOCK = "masked_block"  # the scalar work of attention for a block on the diagonal
    PAGE_COPY = "page_copy"  # and for finding a page of keys
    CROSS_CORE_FLAG = "cross_core_flag"
    SCHEDULER_CYCLE = "scheduler_cycle"
    AICPU_OPERATION = "aicpu_operation"


Work = tuple[tuple[Unit, float], ...]


class Data(Struct, frozen=True, cache_hash=True, array_like=True):
    pass


class Buffer(Data, frozen=True):
    name: str
    memory: Memory
    slot_bytes: int
    slots: int = 2


class Part(Data, frozen=True):
    """Bytes of one operand, which lie in global memory in contiguous bursts."""

    operand: int
    nbytes: int
    burst_bytes: int
    aligned: bool = True
    """Every burst starts on a 32-byte boundary."""

    @property
    def moved_bytes(self) -> float:
        """Its bursts, each rounded up to whole sectors, with one more where they start inside one."""
        sectors = -(-self.burst_bytes // _SECTOR_BYTES) + (not self.aligned)
        return self.nbytes * sectors * _SECTOR_BYTES / max(1, self.burst_bytes)

    @property
    def dram_bursts(self) -> float:
        """Bursts shorter than a line share it with their neighbours; an unaligned one counts twice."""
        return self.nbytes / max(self.burst_bytes, _LINE_BYTES) * (1 if self.aligned else 2)


class Transfer(Data, frozen=True, tag=True):
    """One flow between global memory and the core: a store on `STORE_PIPES`, otherwise a load."""

    pipe: Pipe
    parts: tuple[Part, ...]
    fills: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()
    work: Work = ()
    """What the pipe does while the bytes move, such as reading L0C; the slower of the two sets the pace."""


class Compute(Data, frozen=True, tag=True):
    """Work inside the core."""

    pipe: Pipe
    work: Work
    fills: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()


class Loop(Data, frozen=True, tag=True):
    count: int
    body: tuple[Transfer | Compute | Loop, ...]


Instruction = Transfer | Compute
Statement = Transfer | Compute | Loop
Body = tuple[Statement, ...]


class Blocks(Data, frozen=True):
    """`count` cores that run the same body."""

    count: int
    body: Body


class Phase(Data, frozen=True):
    """Blocks that run side by side, at most one to a core. All cores meet at a barrier between phases."""

    engine: Engine
    buffers: tuple[Buffer, ...]
    blocks: tuple[Blocks, ...]
    setup: int = 0
    """How much more code and tiling data than a plain loop each core must fetch and decode first, in steps."""

    @property
    def cores(self) -> int:
        return sum(blocks.count for blocks in self.blocks)


class Access(Data, frozen=True):
    """How a kernel touches one operand, from which the device works out L2 hits."""

    read_bytes: int = 0
    """Distinct bytes that it reads and did not write itself."""
    written_bytes: int = 0
    rereads: tuple[tuple[int, int], ...] = ()
    """(bytes read again, distinct bytes touched in between). All other traffic is shared by cores, and hits."""
    uncached_bytes: int = 0
    """Bytes that it reads past L2, besides `read_bytes`. They never hit, and push nothing out."""


class TileProgram(Data, frozen=True):
    phases: tuple[Phase, ...]
    accesses: tuple[Access, ...]
    """One for each operand: the subgraph's inputs, its outputs, then the workspace."""

    @property
    def engine(self) -> Engine:
        return shared_engine(self.phases)

    @property
    def cores(self) -> int:
        """Its block count: the cores of its widest phase."""
        return max(phase.cores for phase in self.phases)


def shared_engine(phases: Iterable[Phase]) -> Engine:
    engines = {phase.engine for phase in phases}
    return engines.pop() if len(engines) == 1 else Engine.MIX


def instructions(body: Body, times: int = 1) -> Iterator[tuple[Instruction, int]]:
    """Each instruction of a body with the number of times that it runs."""
    for statement in body:
        if isinstance(statement, Loop):
            yield from instructions(statement.body, times * statement.count)
        else:
            yield statement, times
