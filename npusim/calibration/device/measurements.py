"""The folder of published measurements that the presets are fitted to, and the part of it that is only scored."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from compiler.target import Chip, load_chip
from npusim.calibration.device.cases import Case, of_latency, of_profile
from npusim.calibration.device.tpu import tpu_latencies
from npusim.silicon.profiles import Latency, Profile, read_latencies, read_profile

_FITTED_WHOLE = {
    "gemm-910b": ("Ascend910B1", None),
    "attention-910b": ("Ascend910B1", None),
    "gpt-910b1": ("Ascend910B1", None),
    "operators-910b2": ("Ascend910B2", None),
    "alexnet-910b2": ("Ascend910B2", None),
    "qwen3-910b4": ("Ascend910B4", 1650),
    "operators-950pr": ("Ascend950PR", None),
    "networks-910-gen1": ("Ascend910B-gen1", None),
    "alexnet-910a": ("Ascend910A", None),
    "resnet50-310p": ("Ascend310P3", None),
    "qwen-310p3": ("Ascend310P3", None),
    "yolov8n-310b4": ("Ascend310B4", 520),
}
"""Files that shaped the mechanisms before any row was set aside."""
PROFILES = _FITTED_WHOLE | {
    "operators2-910b2": ("Ascend910B2", None),
    "operators2-950pr": ("Ascend950PR", None),
    "w8a8-910b": ("Ascend910B1", None),
    "mla-910b": ("Ascend910B1", None),
    "moe-layers-910b": ("Ascend910B1", None),
    "glm5-910_93": ("Ascend910_9382", None),
    "detector-910b2": ("Ascend910B2", None),
    "kernelbench-910b4": ("Ascend910B4", 1650),
}
"""Each file of `kernels/`, with the chip that it ran on, and its clock in MHz where that was not the usual one."""
SET_ASIDE_NETWORKS = (
    *("convnext_tiny", "efficientnet_b1", "inception_v3", "resnest50d"),
    *("resnext101_32x8d", "vit_b_32", "wide_resnet50_2"),
)


def profiles(folder: Path, set_aside: bool = False) -> Iterator[tuple[str, Chip, Profile]]:
    """Of each file, the rows that are fitted, or else those that are set aside: a quarter, by type and shapes."""
    for name, (soc, clock_mhz) in PROFILES.items():
        whole = read_profile(folder / "kernels" / f"{name}.csv")
        texts = [
            row.type + shapes.replace('"', "") for row, shapes in zip(whole.rows, whole.table.cells("inputshapes"))
        ]
        aside = [name not in _FITTED_WHOLE and zlib.crc32(text.encode()) % 4 == 0 for text in texts]
        kept = [at for at, is_aside in enumerate(aside) if is_aside == set_aside]
        rows, measurements = [whole.rows[at] for at in kept], [whole.measurements[at] for at in kept]
        chip = load_chip(soc, {"clock_mhz": clock_mhz} if clock_mhz else None)
        yield name, chip, replace(whole, rows=rows, measurements=measurements)


def latencies(folder: Path, set_aside: bool = False) -> list[Latency]:
    listed = read_latencies(folder / "models" / "latencies.csv")
    return [latency for latency in listed if (latency.name in SET_ASIDE_NETWORKS) == set_aside]


def kernel_cases(folder: Path) -> list[Case]:
    return [case for name, chip, profile in profiles(folder) for case in of_profile(profile, name, chip)[0]]


def network_cases(folder: Path) -> list[Case]:
    return [of_latency(latency, "whole networks", load_chip(latency.soc)) for latency in latencies(folder)]


def tpu_cases(folder: Path) -> list[Case]:
    return [of_latency(latency, "single ops", load_chip(latency.soc)) for latency in tpu_latencies(folder)]
