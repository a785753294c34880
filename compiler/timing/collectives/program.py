"""What a collective asks for, and the steps that one rank takes for it. Steps hold amounts; prices come later."""

from typing import Literal, NamedTuple, get_args

from compiler.ir.ranks import Group
from compiler.target.system import Distance

Kind = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send", "receive", "dispatch", "combine"
]
KINDS: tuple[Kind, ...] = get_args(Kind)


class Collective(NamedTuple):
    kind: Kind
    group: Group
    """For a send or a receive, the source and then the destination."""
    nbytes: int
    """The full buffer on one rank: an all-gather's output, a reduce-scatter's input, all that an all-to-all sends."""
    sent_bytes: tuple[int, ...] = ()
    """Where shares are uneven, what this rank sends to each member."""
    received_bytes: tuple[int, ...] = ()


class Exchange(NamedTuple):
    """Equal transfers with some peers at one distance. Links are full duplex, so the busier way counts."""

    distance: Distance | None
    """None for a copy in the chip's own memory."""
    peers: tuple[int, ...]
    nbytes: float
    """With each peer."""
    reduces: bool = False
    aligned: bool = True


class Round(NamedTuple):
    """A handshake, then exchanges side by side; `passes` times in a row."""

    exchanges: tuple[Exchange, ...]
    passes: int = 1


class CollectiveProgram(NamedTuple):
    algorithm: str
    rounds: tuple[Round, ...]
    vector_cores: int = 0
    """The cores that move its data. With none, SDMA engines do."""
    cores_per_peer: float = 1
    """How many of them pull from one peer."""

    @property
    def queues(self) -> int:
        """The most transfers that it has under way at once."""
        return max((sum(len(each.peers) for each in own.exchanges) for own in self.rounds), default=0)

    @property
    def link_bytes(self) -> float:
        return sum(own.passes * len(x.peers) * x.nbytes for own in self.rounds for x in own.exchanges if x.distance)
