"""A collective's time in closed form, when it has the links and the memory to itself."""

from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.bandwidth import DRAM, capacities
from compiler.timing.collectives.choice import lower
from compiler.timing.collectives.prices import PricedRound, priced, start_us
from compiler.timing.collectives.program import Collective, CollectiveProgram
from compiler.timing.overheads import queued_us


def estimate_us(collective: Collective, system: System, chip: Chip, rank: int | None = None) -> float:
    """From the moment that all of its ranks have arrived."""
    return program_us(lower(collective, system, chip, rank), system, chip)


def program_us(program: CollectiveProgram, system: System, chip: Chip, ahead_us: float = 0.0) -> float:
    """The AICPU began on it `ahead_us` before its start."""
    now_us = start_us(program, system)
    for own in priced(program, system, chip):
        pass_us, issued_us = own.handshake_us + _transfer_us(own, chip), own.issued_us - ahead_us
        first_us = max(now_us + pass_us, issued_us)
        now_us = max(first_us + (own.passes - 1) * pass_us, issued_us + (own.passes - 1) * own.issue_us)
    return now_us


def _transfer_us(own: PricedRound, chip: Chip) -> float:
    """The longest of what each flow, each link and the memory need."""
    link_ns: dict[str, float] = {}
    longest_ns = dram_bytes = 0.0
    for flow in own.flows:
        longest_ns = max(longest_ns, flow.nbytes / flow.limit_gb_s)
        dram_bytes += flow.nbytes * flow.dram_bytes_per_byte
        for link in flow.links:
            link_ns[link.name] = link_ns.get(link.name, 0.0) + flow.nbytes * link.peers / link.gb_s
    return max(max([longest_ns, *link_ns.values()]) / 1000, dram_bytes / capacities(chip)[DRAM])


def hop_us(pair: tuple[int, int], nbytes: int, system: System, chip: Chip) -> float:
    """For how long sending a tensor to the next stage of a pipeline holds the sender's stream."""
    return queued_us(estimate_us(Collective("send", pair, nbytes), system, chip), chip)
