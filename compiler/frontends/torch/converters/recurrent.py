"""LSTM and GRU: one op for each layer and direction."""

from typing import Any

from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters.common import for_inference, joined, supported
from compiler.frontends.torch.registry import aten


def _layer(op: str, x: Handle, states: list[Handle], weights: list[Any], reverse: bool = False) -> Any:
    """`weights` are the input's and the hidden state's, and then their biases if there are any."""
    return apply(op, x, *[*weights, None, None][:4], None, *states, reverse=reverse)


def _layers(op: str, x: Handle, initial: list[Handle], weights: list[Handle], *options: Any) -> list[Handle]:
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    for_inference(training and dropout > 0)
    x, directions, each = x.transpose(0, 1) if batch_first else x, 1 + bidirectional, 4 if has_biases else 2
    supported(len(weights) == layers * directions * each, "proj_size")
    finals = []
    for first in range(0, layers * directions, directions):
        sequences = []
        for number in range(first, first + directions):
            own, states = weights[number * each : (number + 1) * each], [state[number] for state in initial]
            sequence, *states = _layer(op, x, states, own, reverse=number > first)
            sequences.append(sequence)
            finals.append([state[None] for state in states])
        x = joined(sequences, 2)
    return [x.transpose(0, 1) if batch_first else x, *(joined(list(states), 0) for states in zip(*finals))]


aten("lstm.input")(lambda x, initial, *others: _layers("LSTM", x, initial, *others))
aten("gru.input")(lambda x, initial, *others: _layers("GRU", x, [initial], *others))
aten("lstm_cell")(lambda x, states, *weights: _layer("LSTM", x[None], states, list(weights))[1:])
aten("gru_cell")(lambda x, state, *weights: _layer("GRU", x[None], [state], list(weights))[1])
