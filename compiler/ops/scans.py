"""Running totals along the one axis in `axes`. A scan takes several shifted passes over each row."""

import numpy as np

from compiler.ir import Attributes, TensorType
from compiler.ops.registry import Array, Family, Mix, Op, Trait, register
from compiler.ops.rules import check_axes, require


def _infer(attributes: Attributes, x: TensorType) -> TensorType:
    require(len(check_axes(attributes["axes"], len(x.shape))) == 1, "it scans one axis.")
    return x


def _scan(name: str, combine: np.ufunc, identity: float, mix: Mix, cann_type: str) -> None:
    def value(attributes: Attributes, x: Array) -> Array:
        (axis,), step = attributes["axes"], -1 if attributes["reverse"] else 1
        y = combine.accumulate(np.moveaxis(x, axis, 0)[::step])
        if attributes["exclusive"]:
            y = np.concatenate([np.full_like(y[:1], identity), y[:-1]])
        return np.moveaxis(y[::step], 0, axis)

    defaults = {"exclusive": False, "reverse": False}
    register(Op(name, Family.NORM, _infer, value, cann_type, mix, Trait.NEEDS_FP32, defaults))


_scan("CumSum", np.add, 0, Mix(binary=8, fp32=True), "Cumsum")
_scan("CumProd", np.multiply, 1, Mix(binary=8, fp32=True), "Cumprod")
_scan("LogCumSumExp", np.logaddexp, -np.inf, Mix(binary=10, exp=2, reduce=1, fp32=True), "CumulativeLogsumexp")
