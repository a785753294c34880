"""LSTM and GRU. CANN lists their weights in several ways, so the sizes come from the sequence and the result."""

from compiler.errors import UnsupportedError
from compiler.ir import ND
from compiler.ops import OPS, Family
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.operands import View, padded_view


def _recurrent(draft: Draft, op: str) -> None:
    if len(draft.inputs) < 2 or not draft.outputs:
        raise UnsupportedError("it needs a sequence, weights and a result")
    sequence, weights = draft.inputs[:2]
    x, y = padded_view(sequence).shape, padded_view(draft.outputs[0]).shape
    if len(x) != 3 or len(y) != 3:
        raise UnsupportedError("its input and its result must be [steps, batch, size]")
    draft.on_cube(sequence)
    rows = len(OPS[op].defaults["gates"]) * y[2]
    matrices = [draft.take(weights, View((rows, size), ND), weight=True) for size in (x[2], y[2])]
    node = draft.node(op, [draft.take(sequence, View(x, ND)), *matrices])
    draft.give(node.outputs[0], draft.outputs[0], View(y, ND))


BY_FAMILY = {Family.RECURRENT: _recurrent}
BY_TYPE: dict[str, Rebuilder] = {}
