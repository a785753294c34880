"""The prices of what lies between and around kernels: gaps, waits, barriers and copies."""

from typing import Literal, NamedTuple

from compiler.target import Chip

STARTING_KERNELS = 15
"""Every measured network is longer than this, so measurements tell what a graph's start costs, but not when."""


class CopyPrice(NamedTuple):
    bytes_per_us: float
    latency_us: float


def queue_gap_us(chip: Chip) -> float:
    """Before a kernel or a collective, on a device that is already at work."""
    return chip.timing.kernel_gap_us


def gap_us(earlier: int, chip: Chip) -> float:
    """Before a kernel that follows this many since the device was idle. The first ones share the cost of starting."""
    starting_us = chip.timing.graph_start_us / STARTING_KERNELS if 0 < earlier <= STARTING_KERNELS else 0.0
    return queue_gap_us(chip) + starting_us


def gaps_us(kernels: int, chip: Chip) -> float:
    """Between this many kernels that run in turn."""
    starting = min(kernels - 1, STARTING_KERNELS)
    return starting * gap_us(1, chip) + (kernels - 1 - starting) * queue_gap_us(chip)


def queued_us(duration_us: float, chip: Chip) -> float:
    """For how long a kernel or a collective holds its stream, among others."""
    return duration_us + queue_gap_us(chip)


def event_wait_us(chip: Chip) -> float:
    """From an event to the moment when a stream that it held goes on."""
    return chip.timing.event_wait_us


def barriers_us(phases: int, chip: Chip) -> float:
    """Between this many phases of one kernel."""
    return chip.timing.barrier_us * (phases - 1)


def copy_price(direction: Literal["h2d", "d2h", "d2d"], pinned: bool, chip: Chip) -> CopyPrice:
    dma = chip.dma
    if direction == "d2d":
        return CopyPrice(1000 * dma.device_gb_s, dma.device_latency_us)
    gb_s = dma.pcie_gb_s if pinned else min(dma.pcie_gb_s, dma.pageable_gb_s)
    return CopyPrice(1000 * gb_s, dma.pcie_latency_us)
