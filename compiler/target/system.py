"""A system as frozen, validated data: how chips are linked, and how the collective library uses the links.

Rates are one way and decimal. Chips are numbered through packages, then servers, then supernodes.
"""

from typing import Annotated, Literal

from msgspec import Meta

from compiler.target.chip import Cost, Count, Rate, Section

Fraction = Annotated[float, Meta(ge=1e-3, le=1)]
Limit = Annotated[int, Meta(ge=0, le=2**56)]
Distance = Literal["package", "server", "supernode", "network"]
DISTANCES: tuple[Distance, ...] = ("package", "server", "supernode", "network")


class Link(Section, frozen=True):
    gb_s: Rate
    """Rated. On a mesh it is that to each peer; through a switch, that of a chip's whole port."""
    efficiency: Fraction = 0.8
    latency_us: Cost = 1.0
    sdma_share: Fraction = 1.0
    """The part of the usable rate that one SDMA queue can fill."""
    vector_core_gb_s: Rate = 25.0
    """What one vector core pulls from a peer, with the few reads that it can have in flight."""

    @property
    def usable_gb_s(self) -> float:
        return self.gb_s * self.efficiency


class Hccl(Section, frozen=True):
    """The collective library: which engine and algorithm it picks, and what their starts cost."""

    buffer_bytes: Limit = 400 * 2**20
    """The device memory that each group of ranks reserves."""
    aicpu: bool = False
    """The AICPU, not the host, expands a collective into SDMA tasks, and does so at each launch."""
    vector: bool = False
    """Vector cores move the data themselves, up to the limits below."""
    sdma_engines: Count = 16
    rings: Annotated[int, Meta(ge=1, le=2)] = 1

    vector_reduce_bytes: Limit = 2**56
    """This and the next three limit a rank's share. `wide` is for a group that spans servers."""
    vector_gather_bytes: Limit = 2**56
    vector_wide_reduce_bytes: Limit = 0
    vector_wide_gather_bytes: Limit = 0
    vector_wide_all_reduce_bytes: Limit = 0
    """This and the limits below are on the whole buffer."""
    vector_one_shot_bytes: Limit = 2**16
    one_shot_bytes: Limit = 2**18
    """Up to here ranks pass whole buffers, which saves steps and costs bytes."""
    halving_bytes: Limit = 0
    """Up to this share of a rank, a switched server halves and doubles in place of going round a ring."""
    flat_bytes: Limit = 0
    """Up to here, the servers of a supernode halve and double as one flat group."""
    pipeline_bytes: Limit = 2**20
    """From this share of a rank, the links inside meshed servers work while those between them do."""
    alignment_bytes: Count = 128

    start_us: Cost = 5.0
    step_us: Cost = 3.0
    queue_us: Cost = 3.0
    """For each SDMA queue that a step uses: it is woken, and then waited for."""
    aicpu_start_us: Cost = 70.0
    aicpu_step_us: Cost = 10.0
    vector_start_us: Cost = 1.5
    vector_core_us: Cost = 0.35
    """For each vector core in a step: it sets and polls its flags."""
    reduce_efficiency: Fraction = 1.0
    """SDMA's rate when it adds in flight, as a share of that when it copies."""
    unaligned_efficiency: Fraction = 1.0
    unaligned_reduce_efficiency: Fraction = 1.0
    unaligned_reduce_gb_s: Rate = 1e6
    """Unaligned adds from all peers queue for the same lines of memory, which they read, change and write back."""


Exchange = Literal["all_gather", "dispatch", "all_to_all"]


class Experts(Section, frozen=True):
    """When the inference engine uses the fused dispatch and combine."""

    least_ranks: Limit = 2**56
    most_per_rank: Limit = 2**56
    most_tokens: Limit = 512
    all_to_all: bool = False
    """Past `most_tokens` it exchanges tokens all to all. If not, every rank gathers them all."""
    gathers_on_few_ranks: bool = False
    """It gathers them too if there are no more ranks than a token has experts."""


class LinkEnergy(Section, frozen=True):
    """Estimates, for a byte that is sent and received."""

    link_byte_pj: Cost = 50.0
    """Inside a server."""
    network_byte_pj: Cost = 200.0


class System(Section, frozen=True):
    name: str
    chips_per_server: Count
    server: Link
    network: Link
    mesh: bool = False
    """Each pair of chips in a server has a link of its own, and there is no switch."""
    chips_per_package: Count = 1
    package: Link = Link(gb_s=100.0)
    servers_per_supernode: Count = 1
    """The servers of a supernode share switches, which each chip reaches through its `server` link."""
    supernode_latency_us: Cost = 1.0
    """What the second level of switches adds."""
    hccl: Hccl = Hccl()
    experts: Experts = Experts()
    energy: LinkEnergy = LinkEnergy()
    overridden: tuple[str, ...] = ()
    """Keys whose values differ from the preset that it is based on."""

    def __post_init__(self) -> None:
        if self.chips_per_server % self.chips_per_package:
            raise ValueError("chips_per_server must be a multiple of chips_per_package")
        if self.mesh and self.servers_per_supernode > 1:
            raise ValueError("a mesh has no switches, so its servers_per_supernode must be 1")

    @property
    def buffer_bytes(self) -> int:
        return self.hccl.buffer_bytes

    def distance(self, rank: int, other: int) -> Distance:
        """The smallest unit that holds both chips."""
        sizes = self.chips_per_package, self.chips_per_server, self.chips_per_server * self.servers_per_supernode
        return next((unit for unit, size in zip(DISTANCES, sizes) if rank // size == other // size), "network")

    def link(self, distance: Distance) -> Link:
        return self.package if distance == "package" else self.network if distance == "network" else self.server

    def latency_us(self, distance: Distance) -> float:
        return self.link(distance).latency_us + self.supernode_latency_us * (distance == "supernode")

    def expert_exchange(self, ranks: int, experts: int, active: int, is_small: bool) -> Exchange:
        """How tokens reach `experts` that are spread over `ranks`. Only a small step can be dispatched."""
        if ranks < self.experts.least_ranks or experts // ranks > self.experts.most_per_rank:
            return "all_gather"
        if is_small:
            return "dispatch"
        is_gathered = not self.experts.all_to_all or (self.experts.gathers_on_few_ranks and ranks <= active)
        return "all_gather" if is_gathered else "all_to_all"
