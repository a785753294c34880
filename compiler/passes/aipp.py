"""AIPP: an image input arrives as 8-bit pixels, which the first convolution converts on the way in."""

from compiler.ir import DType
from compiler.passes.context import Context

MOST_IMAGE_CHANNELS = 4


def take_pixels(context: Context) -> None:
    if context.options.insert_op_conf:
        _join_convolutions(context)
    elif context.options.aipp:
        _take_plain_pixels(context)


def _join_convolutions(context: Context) -> None:
    for aipp in (node for node in context.graph.nodes if node.op == "Aipp"):
        readers = list(aipp.outputs[0].uses)
        if not all(
            node.op == "Conv" and position == 0 and node.attributes["groups"] == 1 for node, position in readers
        ):
            context.declined("aipp", [aipp], "not only convolutions read the image, so AIPP is a kernel of its own")
            continue
        for node, _ in readers:
            node.attributes = {**node.attributes, "steps": aipp.attributes["steps"], "out_dtype": node.outputs[0].dtype}
            node.op = "AippConv"
            context.graph.set_input(node, 0, aipp.input(0))
            context.applied("aipp", [node], f"reads '{aipp.input(0).name}' as uint8 pixels")
        context.sweep([aipp])


def _take_plain_pixels(context: Context) -> None:
    graph = context.graph
    images = [
        x
        for x in graph.inputs.values()
        if x.dtype.is_float and len(x.shape) == 4 and x.shape[1] <= MOST_IMAGE_CHANNELS and x.uses
        if not context.is_overwritten(x) and not graph.is_output(x)
    ]
    if not images:
        context.warn(f"--aipp has no effect: no input is an NCHW image of at most {MOST_IMAGE_CHANNELS} channels.")
    for image in images:
        stated, image.dtype = image.dtype, DType.UINT8
        cast = None
        for node, position in list(image.uses):
            if node.op == "Conv" and position == 0:
                node.attributes = {**node.attributes, "out_dtype": node.outputs[0].dtype}
                context.edited(node)
                context.applied("aipp", [node], f"reads '{image.name}' as uint8 pixels")
            else:
                cast = cast or context.convert("Cast", image, None, to=stated)
                graph.set_input(node, position, cast)
                context.declined("aipp", [node], f"{node.op} is no convolution, so a Cast converts the pixels")
