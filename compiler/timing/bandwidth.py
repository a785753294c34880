"""The bandwidth that transfers share on a chip."""

from compiler.target import Chip

RESOURCES = ("l2", "dram", "h2d", "d2h")
L2, DRAM, H2D, D2H = range(len(RESOURCES))
Usage = tuple[tuple[int, float], ...]
"""(resource, bytes that it carries for each byte of the flow)."""
_UNLIMITED_GB_S = 1e12


def capacities(chip: Chip) -> tuple[float, float, float, float]:
    """Bytes per µs that each resource sustains."""
    l2 = chip.l2.bandwidth_gb_s * chip.timing.l2_efficiency
    l2 = l2 if chip.l2.size_bytes else _UNLIMITED_GB_S
    dram = chip.dram.bandwidth_gb_s * chip.timing.dram_efficiency
    return 1000 * l2, 1000 * dram, 1000 * chip.dma.pcie_gb_s, 1000 * chip.dma.pcie_gb_s
