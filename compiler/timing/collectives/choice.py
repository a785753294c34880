"""The engine and the algorithm that HCCL picks for a collective's size and its group's place in the system."""

from functools import lru_cache

from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.collectives.patterns import Circle, marked
from compiler.timing.collectives.prices import DRAM_BYTES_PER_LINK_BYTE
from compiler.timing.collectives.program import Collective, CollectiveProgram, Exchange, Round

_EXCHANGES = ("all_to_all", "dispatch", "combine")
_EXCHANGE_CORES_PER_PEER = 4
"""HCCL's all-to-all kernel launches this many blocks for each rank: half fill its own buffer, and half pull."""


@lru_cache(maxsize=4096)
def lower(collective: Collective, system: System, chip: Chip, rank: int | None = None) -> CollectiveProgram:
    """The program of one rank, by default the group's first."""
    circle = Circle(system, collective.group, collective.group[0] if rank is None else rank)
    if circle.size == 1:
        return CollectiveProgram("copy", (_local_copy(circle, collective.nbytes),))
    if collective.kind in ("send", "receive"):
        return CollectiveProgram("direct", tuple(circle.direct(collective.nbytes)))
    if collective.kind in _EXCHANGES:
        program = _exchange(collective, circle, chip)
    elif _on_vector_cores(collective, circle):
        algorithm, rounds = _by_shares(collective, circle, True)
        program = CollectiveProgram(algorithm, tuple(rounds), min(circle.size, chip.vector_cores))
    else:
        algorithm, rounds = _by_shares(collective, circle, False)
        program = CollectiveProgram(algorithm, tuple(rounds))
    # HCCL cuts an all-reduce or a broadcast at aligned addresses, but these have their shares given.
    given = collective.kind in ("all_gather", "reduce_scatter", "all_to_all")
    if given and collective.nbytes // circle.size % system.hccl.alignment_bytes:
        return program._replace(rounds=tuple(marked(program.rounds, aligned=False)))
    return program


def _on_vector_cores(collective: Collective, circle: Circle) -> bool:
    hccl, wide = circle.system.hccl, circle.reach in ("supernode", "network")
    if not hccl.vector:
        return False
    if collective.kind == "all_reduce" and wide:
        spans_supernodes = circle.reach == "network" and not circle.system.mesh
        return collective.nbytes <= hccl.vector_wide_all_reduce_bytes and not spans_supernodes
    if collective.kind == "broadcast" or circle.reach == "network":
        return not wide
    limits = (hccl.vector_reduce_bytes, hccl.vector_wide_reduce_bytes)
    if collective.kind == "all_gather":
        limits = (hccl.vector_gather_bytes, hccl.vector_wide_gather_bytes)
    return collective.nbytes / circle.size <= limits[wide]


def _by_shares(collective: Collective, circle: Circle, vector: bool) -> tuple[str, list[Round]]:
    """An all-reduce is a reduce-scatter and an all-gather, and a broadcast a scatter and an all-gather."""
    kind, nbytes, system = collective.kind, collective.nbytes, circle.system
    in_one_hop = circle.reach != "network" and (vector or system.mesh)
    small = nbytes <= (system.hccl.vector_one_shot_bytes if vector else system.hccl.one_shot_bytes)
    if kind in ("all_reduce", "broadcast"):
        if small and in_one_hop and circle.reach != "supernode":
            return "one-shot mesh", marked(circle.direct(nbytes), reduces=kind == "all_reduce")
        if kind == "broadcast":
            small = nbytes <= max(system.hccl.one_shot_bytes, circle.size * system.hccl.vector_one_shot_bytes // 8)
        if not in_one_hop and (kind == "broadcast" or not system.mesh) and small:
            return "recursive doubling", marked(circle.doubling(nbytes), reduces=kind == "all_reduce")
    algorithm, scatter = ("mesh", circle.direct(nbytes / circle.size)) if in_one_hop else _scatter(circle, nbytes)
    gather, reduce = scatter[::-1], marked(scatter, reduces=True)
    halves = {"all_gather": gather, "reduce_scatter": reduce, "all_reduce": reduce + gather}
    return algorithm, halves.get(kind, scatter + gather)


def _scatter(circle: Circle, nbytes: float) -> tuple[str, list[Round]]:
    system, hccl = circle.system, circle.system.hccl
    if circle.reach in ("package", "server"):
        if system.mesh:
            return "mesh", circle.direct(nbytes / circle.size)
        if nbytes / circle.size <= hccl.halving_bytes:
            return "halving-doubling", circle.halving(nbytes)
        return "double ring" if hccl.rings == 2 and circle.size > 2 else "ring", circle.ring(nbytes)
    if circle.reach == "supernode" and nbytes <= hccl.flat_bytes:
        return "NHR", circle.halving(nbytes)
    servers = system.servers_per_supernode if circle.reach == "network" else 1
    inside, across = circle.split(system.chips_per_server * servers)
    if inside.size == 1:
        return "NHR", across.halving(nbytes)
    if system.mesh and nbytes / circle.size >= hccl.pipeline_bytes:
        (mesh,), (ring,) = inside.direct(nbytes / inside.size / across.size), across.ring(nbytes / inside.size)
        return "pipeline", [mesh, ring._replace(exchanges=mesh.exchanges + ring.exchanges)]
    algorithm, rounds = _scatter(inside, nbytes)
    return f"{algorithm} + NHR", rounds + across.halving(nbytes / inside.size)


def _exchange(collective: Collective, circle: Circle, chip: Chip) -> CollectiveProgram:
    """Each rank has a part for each other. The fused ops for experts run on every vector core."""
    sent, received = collective.sent_bytes, collective.received_bytes
    if sent or received:
        (whole,) = circle.uneven(list(map(max, sent or received, received or sent)))
    else:
        (whole,) = circle.direct(collective.nbytes / circle.size)
    if collective.kind != "all_to_all":
        counts = circle.direct(0) if collective.kind == "dispatch" else []
        rounds = (*counts, whole, _local_copy(circle, sum(received) or collective.nbytes))
        return CollectiveProgram("fused", rounds, chip.vector_cores, chip.vector_cores / circle.size)
    if circle.reach == "network" or not circle.system.hccl.vector:
        # SDMA reads from HCCL's buffer alone, so each rank first fills its own and tells the peers nearby.
        ready = (Round(tuple(x._replace(nbytes=0) for x in whole.exchanges if x.distance != "network")),)
        rounds = (_local_copy(circle, collective.nbytes), *ready, *_pairwise(whole))
        return CollectiveProgram("pairwise" if circle.reach == "network" else "mesh", rounds)
    cores = min(_EXCHANGE_CORES_PER_PEER * circle.size, chip.vector_cores)
    # Filling HCCL's buffer hides behind the links only as far as L2 holds the data and its copies.
    spilled_bytes = collective.nbytes - chip.l2.size_bytes / DRAM_BYTES_PER_LINK_BYTE
    rounds = (_local_copy(circle, spilled_bytes), whole) if spilled_bytes > 0 else (whole,)
    return CollectiveProgram("mesh", rounds, cores, cores / circle.size / 2)


def _pairwise(whole: Round) -> tuple[Round, ...]:
    """The peers nearby at once, and then those over the network one by one."""
    near = tuple(exchange for exchange in whole.exchanges if exchange.distance != "network")
    far = [Round((x._replace(peers=x.peers[:1]),), len(x.peers)) for x in whole.exchanges if x.distance == "network"]
    return (Round(near), *far) if near else tuple(far)


def _local_copy(circle: Circle, nbytes: float) -> Round:
    return Round((Exchange(None, (circle.rank,), nbytes),))
