"""atc's `--op_select_implmode`: activations that give up accuracy for speed."""

from compiler.ops import OPS
from compiler.ops.polynomials import QUICK_FORMS
from compiler.passes.context import Context

_NAMED = {"sigmoid": ("Sigmoid", "Silu"), "swish": ("Silu",), "gelu": ("Gelu",)}
"""By CANN's type. A SiLU is written with a Sigmoid."""


def select_quick_forms(context: Context) -> None:
    options = context.options
    if options.op_select_implmode != "high_performance":
        return
    listed = [name for entry in options.optypelist_for_implmode for name in entry.replace(",", " ").split()]
    if others := [name for name in listed if name.lower() not in _NAMED]:
        context.warn(f"Only Sigmoid, Swish and Gelu have a quick form here, so {', '.join(others)} is timed as usual.")
    ops = {op for name in listed for op in _NAMED.get(name.lower(), ())} if listed else QUICK_FORMS
    for node in context.graph.nodes:
        if node.op in ops:
            context.applied("high_performance", [node], f"{OPS[node.op].cann_type or node.op} is a polynomial")
            node.op, node.attributes = QUICK_FORMS[node.op], {}
            context.edited(node)
