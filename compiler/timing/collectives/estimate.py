"""A collective's time in closed form, when it has the links and the memory to itself."""

from collections import Counter

from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.bandwidth import DRAM, capacities
from compiler.timing.collectives.choice import lower
from compiler.timing.collectives.prices import PricedRound, priced, start_us
from compiler.timing.collectives.program import Collective, CollectiveProgram


def estimate_us(collective: Collective, system: System, chip: Chip, rank: int | None = None) -> float:
    """From the moment that all of its ranks have arrived."""
    return program_us(lower(collective, system, chip, rank), system, chip)


def program_us(program: CollectiveProgram, system: System, chip: Chip) -> float:
    now_us = start_us(program, system)
    for own in priced(program, system, chip):
        pass_us = own.handshake_us + _transfer_us(own, chip)
        first_us = max(now_us + pass_us, own.issued_us)
        now_us = max(first_us + (own.passes - 1) * pass_us, own.issued_us + (own.passes - 1) * own.issue_us)
    return now_us


def _transfer_us(own: PricedRound, chip: Chip) -> float:
    """The longest of what each flow, each link and the memory need."""
    busy_ns: Counter[object] = Counter()
    for number, flow in enumerate(own.flows):
        busy_ns.update({link.name: flow.nbytes * link.peers / link.gb_s for link in flow.links})
        dram_ns = 1000 * flow.nbytes * flow.dram_bytes_per_byte / capacities(chip)[DRAM]
        busy_ns.update({number: flow.nbytes / flow.limit_gb_s, "dram": dram_ns})
    return max(busy_ns.values(), default=0) / 1000
