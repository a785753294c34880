"""LSTM and GRU, unrolled in time. The input's share of every step is one product."""

from collections.abc import Callable
from typing import Any

from compiler.errors import LimitError
from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters.common import for_inference, joined, supported
from compiler.frontends.torch.registry import aten
from compiler.frontends.torch.sizes import require_fixed

MAX_STEPS = 4096
Step = Callable[[Handle, Handle, list[Handle]], list[Handle]]
"""From the input's share of the gates, the hidden state's share and the states, to the new states."""


def _gates(x: Handle, count: int) -> Any:
    return apply("Split", x, axis=1, sizes=[x.shape[1] // count] * count)


def _lstm_step(from_input: Handle, from_hidden: Handle, states: list[Handle]) -> list[Handle]:
    admit, keep, candidate, emit = _gates(from_input + from_hidden, 4)
    cell = apply("Sigmoid", keep) * states[1] + apply("Sigmoid", admit) * apply("Tanh", candidate)
    return [apply("Sigmoid", emit) * apply("Tanh", cell), cell]


def _gru_step(from_input: Handle, from_hidden: Handle, states: list[Handle]) -> list[Handle]:
    x, h = _gates(from_input, 3), _gates(from_hidden, 3)
    candidate = apply("Tanh", x[2] + apply("Sigmoid", x[0] + h[0]) * h[2])
    return [candidate + apply("Sigmoid", x[1] + h[1]) * (states[0] - candidate)]


def _run(step: Step, x: Handle, initial: list[Handle], weights: list[Handle], *options: Any) -> list[Handle]:
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    for_inference(training and dropout > 0)
    x, directions, each = x.transpose(0, 1) if batch_first else x, 1 + bidirectional, 4 if has_biases else 2
    supported(len(weights) == layers * directions * each, "proj_size")
    require_fixed(x.shape[0])
    if x.shape[0] * layers * directions > MAX_STEPS:
        raise LimitError(f"it unrolls to more than {MAX_STEPS:,} steps; shorten the sequence.")
    finals = []
    for layer in range(layers):
        sequences = []
        for backwards in range(directions):
            number = layer * directions + backwards
            input_weight, hidden_weight, *biases = weights[number * each : (number + 1) * each]
            shares = apply("MatMul", x, input_weight, *biases[:1], transpose_b=True)
            states, outputs = [state[number] for state in initial], {}
            for time in sorted(range(x.shape[0]), reverse=bool(backwards)):
                states = step(
                    shares[time], apply("MatMul", states[0], hidden_weight, *biases[1:], transpose_b=True), states
                )
                outputs[time] = states[0][None]
            sequences.append(joined([outputs[time] for time in sorted(outputs)], 0))
            finals.append([state[None] for state in states])
        x = joined(sequences, 2)
    return [x.transpose(0, 1) if batch_first else x, *(joined(list(states), 0) for states in zip(*finals))]


aten("lstm.input")(lambda x, initial, *others: _run(_lstm_step, x, initial, *others))
aten("gru.input")(lambda x, initial, *others: _run(_gru_step, x, [initial], *others))
