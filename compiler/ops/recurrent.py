"""LSTM and GRU: one layer in one direction, over the whole sequence."""

from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.ir import Attributes, TensorType
from compiler.ops.elementwise import sigmoid
from compiler.ops.registry import Array, Family, Mix, Op, register
from compiler.ops.rules import require

_Gates = dict[str, Array]


def _lstm_step(x: _Gates, recur: Callable[[Array], _Gates], _: Attributes, hidden: Array, cell: Array) -> list[Array]:
    sums = {gate: x[gate] + share for gate, share in recur(hidden).items()}
    cell = sigmoid(sums["f"]) * cell + sigmoid(sums["i"]) * np.tanh(sums["g"])
    return [sigmoid(sums["o"]) * np.tanh(cell), cell]


def _gru_step(x: _Gates, recur: Callable[[Array], _Gates], attributes: Attributes, hidden: Array) -> list[Array]:
    shares = recur(hidden)
    reset, update = (sigmoid(x[gate] + shares[gate]) for gate in "rz")
    candidate = np.tanh(x["n"] + (reset * shares["n"] if attributes["reset_after"] else recur(reset * hidden)["n"]))
    return [candidate + update * (hidden - candidate)]


def _recurrent(name: str, cann_type: str, step: Callable[..., list[Array]], states: int, mix: Mix, **own: Any) -> None:
    def infer(attributes: Attributes, x: TensorType, w: TensorType, r: TensorType, *_: object) -> list[TensorType]:
        require(len(x.shape) == 3 and len(r.shape) == 2, "it needs an input [steps, batch, size] and two matrices.")
        require(sorted(attributes["gates"]) == sorted(own["gates"]), f"its gates must be those of '{own['gates']}'.")
        rows, size = len(own["gates"]) * r.shape[1], r.shape[1]
        require(w.shape == (rows, x.shape[2]) and r.shape[0] == rows, f"each of its matrices needs {rows} rows.")
        return [TensorType(x.dtype, (*x.shape[:2], size)), *[TensorType(x.dtype, (x.shape[1], size))] * states]

    def value(attributes: Attributes, x: Array, w: Array, r: Array, *others: Array | None) -> list[Array]:
        input_bias, hidden_bias, lengths, *given = (*others, *[None] * 5)[: 3 + states]
        y = np.zeros((*x.shape[:2], r.shape[1]), x.dtype)
        current = [np.zeros(y.shape[1:], x.dtype) if state is None else state for state in given]

        def gates(rows: Array, matrix: Array, bias: Array | None) -> _Gates:
            sums = rows @ matrix.T + (0 if bias is None else bias)
            return dict(zip(attributes["gates"], np.split(sums, len(own["gates"]), -1)))

        for time in range(len(x))[:: -1 if attributes["reverse"] else 1]:
            new = step(gates(x[time], w, input_bias), lambda rows: gates(rows, r, hidden_bias), attributes, *current)
            running = True if lengths is None else lengths[:, None] > time
            y[time], current = np.where(running, new[0], 0), [np.where(running, *pair) for pair in zip(new, current)]
        return [y, *current]

    register(Op(name, Family.RECURRENT, infer, value, cann_type, mix, defaults={"reverse": False, **own}))


# Inputs: the sequence, the input's weights and the hidden state's; then optionally the bias of each, each sample's
# length, and the first states. Results: every hidden state, then the last states. `gates` orders the weights' rows.
# The mix is for each element of the hidden state.
_recurrent("LSTM", "DynamicRNN", _lstm_step, 2, Mix(unary=17, binary=8, exp=5, div=5, fp32=True), gates="ifgo")
_recurrent(
    "GRU",
    "DynamicGRUV2",
    _gru_step,
    1,
    Mix(unary=10, binary=10, exp=3, div=3, fp32=True),
    gates="rzn",
    reset_after=True,
)
