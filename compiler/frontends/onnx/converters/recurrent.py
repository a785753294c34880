"""RNN, GRU and LSTM. What CANN's kernels cover is one op for each direction; the rest is unrolled over time."""

from collections.abc import Callable
from typing import NamedTuple

from compiler.frontends.onnx.call import Call, converts
from compiler.ir import Tensor
from compiler.ops import OPS

Activation = Callable[[Tensor], Tensor]
_USUAL = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_GATES = {"GRU": "zrn", "LSTM": "iofg"}
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign", "Softplus")


class _Cell(NamedTuple):
    """One direction's weights."""

    call: Call
    recurrence: Tensor
    bias: Tensor | None
    peepholes: list[Tensor]
    activations: list[Activation]

    def parts(self, x: Tensor, count: int) -> list[Tensor]:
        return self.call.emit_all("Split", x, axis=1, sizes=(x.shape[1] // count,) * count)

    def recur(self, hidden: Tensor, first: int, count: int) -> Tensor:
        """The hidden state's share of `count` gates, from gate `first`."""
        rows = (0, first * hidden.shape[1], count * hidden.shape[1])
        bias = self.bias and self.call.narrow(self.bias, *rows)
        return self.call.emit("MatMul", hidden, self.call.narrow(self.recurrence, *rows), bias, transpose_b=True)


def _plain_step(cell: _Cell, x: Tensor, hidden: Tensor) -> list[Tensor]:
    return [cell.activations[0](cell.call.emit("Add", x, cell.recur(hidden, 0, 1)))]


def _gru_step(cell: _Cell, x: Tensor, hidden: Tensor) -> list[Tensor]:
    emit, (gate, squash), size = cell.call.emit, cell.activations, hidden.shape[1]
    for_gates, for_candidate = cell.call.emit_all("Split", x, axis=1, sizes=(2 * size, size))
    update, reset = cell.parts(gate(emit("Add", for_gates, cell.recur(hidden, 0, 2))), 2)
    if cell.call.get("linear_before_reset", 0):
        memory = emit("Mul", reset, cell.recur(hidden, 2, 1))
    else:
        memory = cell.recur(emit("Mul", reset, hidden), 2, 1)
    candidate = squash(emit("Add", for_candidate, memory))
    return [emit("Add", candidate, emit("Mul", update, emit("Sub", hidden, candidate)))]


def _lstm_step(cell: _Cell, x: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
    emit, (activate, squash_in, squash_out) = cell.call.emit, cell.activations
    sums = cell.parts(emit("Add", x, cell.recur(hidden, 0, 4)), 4)

    def gate(which: int, seen: Tensor) -> Tensor:
        peeped = emit("Add", sums[which], emit("Mul", cell.peepholes[which], seen)) if cell.peepholes else sums[which]
        return activate(peeped)

    admit = gate(0, memory)
    retain = emit("Sub", 1, admit) if cell.call.get("input_forget", 0) else gate(2, memory)
    memory = emit("Add", emit("Mul", retain, memory), emit("Mul", admit, squash_in(sums[3])))
    return [emit("Mul", gate(1, memory), squash_out(memory)), memory]


_STEPS: dict[str, Callable[..., list[Tensor]]] = {"RNN": _plain_step, "GRU": _gru_step, "LSTM": _lstm_step}


def _activations(call: Call, directions: int) -> list[Activation]:
    parameters = {name: iter(call.get(f"activation_{name}", ())) for name in ("alpha", "beta")}
    limit, usual = call.get("clip", None), _USUAL[call.op]

    def make(position: int, name: str) -> Activation:
        op = next((known for known in _ACTIVATIONS if known.lower() == name.lower()), None)
        if op is None:
            call.refuse(f"its activation is {name}")
        attributes = {key: next(parameters[key], default) for key, default in OPS[op].defaults.items()}
        clipped = limit is not None and position % len(usual) < 2
        return lambda x: call.emit(op, call.emit("Clip", x, min=-limit, max=limit) if clipped else x, **attributes)

    return [make(*entry) for entry in enumerate(call.get("activations", usual * directions))]


def _has_kernel(call: Call) -> bool:
    usual = _USUAL[call.op]
    plain = all(name.lower() == usual[i % len(usual)].lower() for i, name in enumerate(call.get("activations", ())))
    return call.op in _GATES and plain and not (call.optional(7) or call.get("clip", 0) or call.get("input_forget", 0))


def _direction(call: Call, x: Tensor, index: int, backwards: bool, activations: list[Activation]) -> list[Tensor]:
    """The hidden states [steps, batch, size], then the final states."""

    def own(position: int, axis: int = 0) -> Tensor | None:
        tensor = call.optional(position)
        shape = tensor.shape[:axis] + tensor.shape[axis + 1 :] if tensor else ()
        return tensor and call.reshape(call.narrow(tensor, axis, index, 1), shape)

    weights, recurrence, both_biases, peepholes, lengths = own(1), own(2), own(3), own(7), call.optional(4)
    if weights is None or recurrence is None:
        call.refuse("it lacks its weights")
    size, layout = recurrence.shape[1], call.get("layout", 0)
    biases = call.unstack(call.reshape(both_biases, (2, -1)), 0) if both_biases else [None, None]
    peeps = call.unstack(call.reshape(peepholes, (3, size)), 0) if peepholes else []
    cell = _Cell(call, recurrence, biases[1], peeps, activations)
    positions = (5, 6) if call.op == "LSTM" else (5,)
    given = [own(position, layout) for position in positions]
    if (known := call.known(lengths)) is not None and (known == int(x.shape[0])).all():
        lengths = None
    if _has_kernel(call):
        own_attributes = {"reset_after": bool(call.get("linear_before_reset", 0))} if call.op == "GRU" else {}
        operands = (x, weights, recurrence, *biases, lengths, *given)
        return call.emit_all(call.op, *operands, gates=_GATES[call.op], reverse=backwards, **own_attributes)
    call.importer.check_size(12 * int(x.shape[0]))
    states = [state or call.fill(0, x.dtype, (x.shape[1], size)) for state in given]
    steps = list(enumerate(call.unstack(call.emit("MatMul", x, weights, biases[0], transpose_b=True), 0)))
    outputs = {}
    for time, share in reversed(steps) if backwards else steps:
        new = _STEPS[call.op](cell, share, *states)
        outputs[time] = new[0]
        if lengths:
            running = call.emit("Greater", call.reshape(lengths, (-1, 1)), time)
            outputs[time] = call.emit("Where", running, new[0], 0)
            new = [call.emit("Where", running, *pair) for pair in zip(new, states)]
        states = new
    return [call.stack([outputs[time] for time in range(len(steps))], 0), *states]


@converts("RNN", "GRU", "LSTM")
def recurrent(call: Call) -> tuple[Tensor | None, ...]:
    layout, count = call.get("layout", 0), len(_USUAL[call.op])
    x = call.transpose(call[0], (1, 0, 2)) if layout else call[0]
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[call.get("direction", "forward")]
    activations = _activations(call, len(ways))
    results = [_direction(call, x, i, way, activations[i * count : (i + 1) * count]) for i, way in enumerate(ways)]
    hidden, *finals = zip(*results)
    call.emitter.absorbed.update(y.producer for result in results for y in result if y.producer)
    y = call.transpose(call.stack(hidden, 1), (2, 0, 1, 3) if layout else range(4)) if call.wants(0) else None
    return y, *(call.stack(states, layout) if call.wants(i) else None for i, states in enumerate(finals, 1))
