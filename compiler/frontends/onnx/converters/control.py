"""Control flow, sequences and optionals. All are resolved while importing, so the IR stays flat."""

import itertools
from typing import Any

from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.converters.bags import embedding_bag
from compiler.ir import DType, Tensor
from compiler.ir.dims import dim_min


@converts("If")
def if_(call: Call) -> tuple[Any, ...]:
    branches = {way: call.get(f"{way}_branch") for way in ("then", "else")}
    # Within a standard op's definition, the condition is about a shape operand.
    condition = call.emitter.evaluate(call[0]) if call.frame.layers else call.known(call[0])
    if condition is not None:
        way = "then" if condition.item() else "else"
        return tuple(call.importer.inline_graph(call, branches[way]))
    pairs = list(zip(*(call.importer.inline_graph(call, body, label=f"{way}/") for way, body in branches.items())))
    if not all(isinstance(a, Tensor) and isinstance(b, Tensor) and a.type == b.type for a, b in pairs):
        call.refuse("its condition is known only at run time, and its branches give different shapes")
    call.warn("its condition is known only at run time, so both branches are run and timed")
    return tuple(call.emit("Where", call.reshape(call[0], ()), a, b) for a, b in pairs)


@converts("Loop")
def loop(call: Call) -> tuple[Any, ...]:
    if bags := embedding_bag(call):
        return bags
    body, carried, turns = call.get("body"), call.inputs[2:], []
    limit = call.fixed(call.numbers(0)[0], "trip count") if call.optional(0) else None
    if not call.optional(1):
        call.importer.check_size(len(body.node) * call.numbers(0)[0])
    condition = call.optional(1) or call.constant(True, DType.BOOL)
    for turn in itertools.count() if limit is None else range(limit):
        going = call.known(condition) if call.optional(1) else True
        if going is None:
            call.refuse("its condition is known only at run time. Export it with a fixed number of turns")
        if not going:
            break
        inputs = [call.constant(turn), condition, *carried]
        condition, *results = call.importer.inline_graph(call, body, inputs, f"{turn}/")
        carried = results[: len(carried)]
        turns.append(results[len(carried) :])
    return *carried, *(call.stack(values, 0) for values in zip(*turns))


@converts("Scan")
def scan(call: Call) -> tuple[Any, ...]:
    if call.opset < 9:
        call.refuse("its form before opset 9 has a batch axis. Convert the model to a later opset")

    def option(name: str) -> Any:
        return itertools.chain(call.get(name, ()), itertools.repeat(0))

    count, turns = call.get("num_scan_inputs"), []
    carried, scanned = call.inputs[:-count], call.inputs[-count:]
    streams = [
        call.unstack(x, call.axis(axis, len(x.shape)))[:: -1 if backwards else 1]
        for x, axis, backwards in zip(scanned, option("scan_input_axes"), option("scan_input_directions"))
    ]
    for turn, items in enumerate(zip(*streams, strict=True)):
        results = call.importer.inline_graph(call, call.get("body"), [*carried, *items], f"{turn}/")
        carried = results[: len(carried)]
        turns.append(results[len(carried) :])
    return *carried, *(
        call.stack(values[:: -1 if backwards else 1], call.axis(axis, len(values[0].shape) + 1))
        for values, axis, backwards in zip(zip(*turns), option("scan_output_axes"), option("scan_output_directions"))
    )


@converts("SequenceEmpty", "SequenceConstruct")
def sequence(call: Call) -> list[Tensor]:
    return list(call.inputs)


@converts("SequenceAt")
def sequence_at(call: Call) -> Any:
    return call.inputs[0][call.fixed(call.numbers(1)[0], "position")]


@converts("SequenceInsert", "SequenceErase")
def sequence_edit(call: Call) -> list[Tensor]:
    items = list(call.inputs[0])
    if call.op == "SequenceInsert":
        items.insert(call.fixed(call.numbers(2, default=(len(items),))[0], "position"), call[1])
    else:
        del items[call.fixed(call.numbers(1, default=(-1,))[0], "position")]
    return items


@converts("SequenceLength")
def sequence_length(call: Call) -> Tensor:
    return call.constant(len(call.inputs[0]))


@converts("SplitToSequence")
def split_to_sequence(call: Call) -> list[Tensor]:
    x, given = call[0], call.optional(1)
    axis, sizes = call.axis(call.get("axis", 0), len(x.shape)), call.numbers(1, default=(1,))
    if not given and not call.get("keepdims", 1):
        return call.unstack(x, axis)
    if not given or not given.shape:
        length = call.fixed(x.shape[axis], "length")
        call.importer.check_size(length // sizes[0])
        sizes = tuple(dim_min(sizes[0], length - start) for start in range(0, length, sizes[0]))
    return call.emit_all("Split", x, axis=axis, sizes=sizes)


@converts("ConcatFromSequence")
def concat_from_sequence(call: Call) -> Tensor:
    items, new_axis = call.inputs[0], call.get("new_axis", 0)
    return (call.stack if new_axis else call.concat)(items, call.axis(call.get("axis"), len(items[0].shape) + new_axis))


@converts("Optional", "OptionalGetElement")
def optional(call: Call) -> Any:
    return call.optional(0)


@converts("OptionalHasElement")
def optional_has_element(call: Call) -> Tensor:
    return call.constant(call.optional(0) is not None, DType.BOOL)
