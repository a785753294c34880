"""The measurements of a TPU v3's core. A row's name gives its kind of work and its sizes."""

import re
from pathlib import Path

from compiler.frontends.builder import Builder, Handle, apply
from npusim.silicon.profiles import Latency
from npusim.silicon.profiles.table import number, read_table

CHIP = "TPUv3-core"
FITTED = ("kernel_start_us", "dram_efficiency", "cube_cycles_per_step")
"""Its few rows determine no more."""
_SET_ASIDE = ("cnn", "bert")
_HEAD_SIZE = 64


def tpu_latencies(folder: Path, set_aside: bool = False) -> list[Latency]:
    table = read_table(folder / "tpu-v3.csv", ["workload"], "timeus".__eq__, "It needs workload, kind and time_us.")
    return [
        Latency(name, _model(name, kind, shape), CHIP, "", False, False, number(time_us) or 0)
        for name, kind, shape, time_us in zip(*map(table.cells, ("workload", "kind", "shape", "timeus")))
        if (kind in _SET_ASIDE) == set_aside
    ]


def _model(name: str, kind: str, shape: str) -> Builder | str:
    if kind == "cnn":
        return name
    with Builder(name) as builder:
        sizes = re.findall(r"=(\d+)", shape) if kind == "bert" else re.findall(r"\d+", name)
        builder.output(_Writer(builder).result(kind, list(map(int, sizes))))
    return builder


class _Writer:
    """Every tensor is fp32."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def result(self, kind: str, sizes: list[int]) -> Handle:
        if kind == "gemm":
            return self._input("a", *sizes[:2]) @ self._input("b", *sizes[1:])
        if kind == "conv":
            batch, height, width, inputs, outputs, kernel, stride, pad = sizes
            x, filters = self._input("x", batch, inputs, height, width), self._weight(outputs, inputs, kernel, kernel)
            return apply("Conv", x, filters, strides=stride, pads=pad)
        if kind == "attention":
            return self._attention(*(self._input(name, *sizes) for name in "qkv"))
        x = self._input("x", *sizes[:2])
        if kind == "bert":
            return self._encoder_block(x, sizes[3])
        return apply("Softmax", x) if kind == "softmax" else self._norm(x)

    def _encoder_block(self, x: Handle, width: int) -> Handle:
        tokens, hidden = x.shape
        heads = (self._linear(x, hidden).reshape(tokens, -1, _HEAD_SIZE).permute(1, 0, 2) for _ in "qkv")
        x = self._norm(x + self._linear(self._attention(*heads).permute(1, 0, 2).reshape(x.shape), hidden))
        return self._norm(x + self._linear(apply("Relu", self._linear(x, width)), hidden))

    def _attention(self, q: Handle, k: Handle, v: Handle) -> Handle:
        return apply("Softmax", q @ k.permute(0, 2, 1) * _HEAD_SIZE**-0.5) @ v

    def _linear(self, x: Handle, features: int) -> Handle:
        return x @ self._weight(x.shape[1], features) + self._weight(features)

    def _norm(self, x: Handle) -> Handle:
        return apply("LayerNorm", x, self._weight(x.shape[1]), self._weight(x.shape[1]))

    def _input(self, name: str, *shape: int) -> Handle:
        return self.builder.input(name, shape, "fp32")

    def _weight(self, *shape: int) -> Handle:
        return self.builder.weight(shape, "fp32")
