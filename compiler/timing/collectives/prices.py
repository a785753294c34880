"""What a collective's rounds cost: their handshakes, and the rate and resources of each of their flows."""

from typing import NamedTuple

from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.collectives.program import CollectiveProgram, Exchange, Round

DRAM_BYTES_PER_LINK_BYTE = 4
"""A byte is read to be sent and one is written on arrival, and each is copied through HCCL's buffer on the way."""


class LinkUse(NamedTuple):
    name: str
    gb_s: float
    peers: int
    """Those of the flow's transfers that it carries."""


class LinkFlow(NamedTuple):
    """Equal transfers that move together. Its size and its limit are each one's."""

    nbytes: float
    limit_gb_s: float
    links: tuple[LinkUse, ...]
    dram_bytes_per_byte: float


class PricedRound(NamedTuple):
    handshake_us: float
    flows: tuple[LinkFlow, ...]
    passes: int
    issued_us: float
    """When the AICPU has written the tasks that close its first pass; it cannot end sooner."""
    issue_us: float
    """And how much later those of each further pass."""


def start_us(program: CollectiveProgram, system: System) -> float:
    return system.hccl.vector_start_us if program.vector_cores else system.hccl.start_us


def expansion_us(program: CollectiveProgram, system: System) -> float:
    """How long the AICPU takes to write its tasks. It has a stream of its own, so it can do so ahead of time."""
    first_us, pass_us = _aicpu_us(program, system)
    return first_us + pass_us * sum(own.passes for own in program.rounds)


def priced(program: CollectiveProgram, system: System, chip: Chip) -> list[PricedRound]:
    rounds = []
    issued_us, issue_us = _aicpu_us(program, system)
    for own in program.rounds:
        flows = tuple(_flow(exchange, program, system, chip) for exchange in own.exchanges if exchange.nbytes)
        rounds.append(
            PricedRound(_handshake_us(own, program, system), flows, own.passes, issued_us + issue_us, issue_us)
        )
        issued_us += issue_us * own.passes
    return rounds


def _aicpu_us(program: CollectiveProgram, system: System) -> tuple[float, float]:
    """What the AICPU takes to start on it, and for each pass. Nothing, if it does not write the tasks."""
    hccl = system.hccl
    return (hccl.aicpu_start_us, hccl.aicpu_step_us) if hccl.aicpu and not program.vector_cores else (0.0, 0.0)


def _handshake_us(own: Round, program: CollectiveProgram, system: System) -> float:
    remote = [(exchange.distance, len(exchange.peers)) for exchange in own.exchanges if exchange.distance]
    if not remote:
        return 0.0
    hccl, latency_us = system.hccl, max(system.latency_us(distance) for distance, _ in remote)
    if program.vector_cores:
        return latency_us + hccl.vector_core_us * program.vector_cores
    return latency_us + hccl.step_us + hccl.queue_us * sum(peers for _, peers in remote)


def _flow(exchange: Exchange, program: CollectiveProgram, system: System, chip: Chip) -> LinkFlow:
    distance, peers, hccl = exchange.distance, len(exchange.peers), system.hccl
    if distance is None:
        return LinkFlow(exchange.nbytes, chip.dma.device_gb_s, (), 2)
    link, name = system.link(distance), "server" if distance == "supernode" else distance
    if system.mesh and distance == "server":
        links = tuple(
            LinkUse(f"server {peer % system.chips_per_server}", link.usable_gb_s, 1) for peer in exchange.peers
        )
    else:
        links = (LinkUse(name, link.usable_gb_s, peers),)
    if distance == "network":
        gb_s = link.usable_gb_s
    elif program.vector_cores:
        gb_s = link.vector_core_gb_s * min(program.cores_per_peer, program.vector_cores / program.queues)
    else:
        gb_s = link.usable_gb_s * link.sdma_share * (hccl.reduce_efficiency if exchange.reduces else 1)
        if not exchange.aligned and exchange.reduces:
            gb_s = 1 / (1 / (gb_s * hccl.unaligned_reduce_efficiency) + peers / hccl.unaligned_reduce_gb_s)
        elif not exchange.aligned:
            gb_s *= hccl.unaligned_efficiency
    return LinkFlow(exchange.nbytes, gb_s, links, DRAM_BYTES_PER_LINK_BYTE * peers)
