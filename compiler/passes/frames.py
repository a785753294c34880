"""With an AIPP file a model takes frames, and an Aipp node makes each into the input that it had."""

from compiler.errors import suggestion
from compiler.ir import DType, Shape, Tensor
from compiler.ops import add_node
from compiler.ops.pixels import PixelOps
from compiler.passes.aipp import MOST_IMAGE_CHANNELS
from compiler.passes.aipp_file import Block, read_blocks
from compiler.passes.context import Context

_BIASES = (16, 128, 128)


def take_frames(context: Context, path: str) -> None:
    graph, done = context.graph, set()
    for block in read_blocks(path):
        if (name := _input_name(block, list(graph.inputs))) in done:
            raise block.error("", f"a second block is for the input '{name}'. Set its related_input_rank.")
        done.add(name)
        image = graph.inputs[name]
        channels_last, shape = _as_planes(block, name, image)
        steps, frame_shape = _steps(context, block, shape)
        if [*map(int, result := steps.result_shape(frame_shape))] != [*map(int, shape)]:
            key = "crop_size_h" if steps.crop else "src_image_size_h"
            sizes = (" x ".join(map(str, each[2:])) for each in (result, shape))
            raise block.error(
                key, "AIPP makes images of {}, but the input '{}' is {}.".format(next(sizes), name, *sizes)
            )
        frame = graph.inputs[name] = Tensor(image.name, DType.UINT8, frame_shape)
        node = add_node(graph, "Aipp", [frame], {"steps": tuple(steps), "to": image.dtype}, name=f"{name}/Aipp")
        if channels_last:
            node = context.add("Transpose", node.outputs, node, perm=(0, 2, 3, 1))
        graph.replace_uses(image, node.outputs[0])
        graph.info.input_ranges.pop(name, None)


def _input_name(block: Block, names: list[str]) -> str:
    if "related_input_name" in block.values:
        if (name := block.values["related_input_name"]) not in names:
            raise block.error("related_input_name", f"the model has no input '{name}'.{suggestion(name, names)}")
        return str(name)
    if (rank := block.values.get("related_input_rank", 0)) >= len(names):
        raise block.error("related_input_rank", f"the model has {len(names)} input(s), which count from 0.")
    return str(names[rank])


def _as_planes(block: Block, name: str, image: Tensor) -> tuple[bool, Shape]:
    """Whether the model takes its channels last, and its input's shape with them second."""
    if len(image.shape) != 4 or min(image.shape[1], image.shape[3]) > MOST_IMAGE_CHANNELS:
        raise block.error("", f"the input '{name}' is {list(image.shape)}, which is no batch of images.")
    last = image.shape[1] > MOST_IMAGE_CHANNELS
    return last, (image.shape[0], image.shape[3], *image.shape[1:3]) if last else image.shape


def _steps(context: Context, block: Block, shape: Shape) -> tuple[PixelOps, Shape]:
    """With the shape of the frame."""
    values, channels = block.values, shape[1]
    if values.get("aipp_mode") == "dynamic":
        context.warn(
            "Dynamic AIPP gets its settings at run time, so it is taken to convert plain pixels, at full size."
        )
        values = {"input_format": {1: "YUV400_U8", 4: "XRGB8888_U8"}.get(channels, "RGB888_U8")}
    if "input_format" not in values:
        raise block.error("", "static AIPP needs an input_format, such as RGB888_U8 or YUV420SP_U8.")

    def given(switch: str, *keys: str) -> tuple[int, ...]:
        return tuple(values.get(key, 0) for key in keys) if values.get(switch) else ()

    pads = given("padding", *(f"{side}_padding_size" for side in ("top", "left", "bottom", "right"))) or (0,) * 4
    inner = shape[2] - sum(pads[::2]), shape[3] - sum(pads[1::2])
    source = [values.get(f"src_image_size_{axis}") or size for axis, size in zip("hw", inner)]
    if crop := given("crop", "load_start_pos_h", "load_start_pos_w", "crop_size_h", "crop_size_w"):
        crop = (*crop[:2], crop[2] or inner[0], crop[3] or inner[1])
        if any(start + size > whole for start, size, whole in zip(crop, crop[2:], source)):
            raise block.error("crop", f"the crop reaches outside the frame of {source[0]} x {source[1]}.")
    size = tuple(asked or own for asked, own in zip(given("resize", "resize_output_h", "resize_output_w"), inner))
    kind, order = values["input_format"], _order(values, channels)
    matrix = given("csc_switch", *(f"matrix_r{row}c{column}" for row in range(3) for column in range(3)))
    if len(order) < max(channels, 3 * bool(matrix)) or (matrix and channels > 3):
        raise block.error("input_format", f"{kind} gives too few channels for the model or the colour conversion.")
    if kind == "YUV420SP_U8" and any(int(side) % 2 for side in source):
        raise block.error("input_format", f"{kind} needs an even height and width, not {source[0]} x {source[1]}.")
    if matrix:
        side = "input" if kind.startswith("YUV") else "output"
        matrix += tuple(values.get(f"{side}_bias_{channel}", usual) for channel, usual in enumerate(_BIASES))
    shifts = tuple(values.get(f"mean_chn_{i}", 0.0) + values.get(f"min_chn_{i}", 0.0) for i in range(channels))
    gains = tuple(values.get(f"var_reci_chn_{i}", 1.0) for i in range(channels))
    steps = PixelOps(kind, crop, size, order, matrix, shifts, gains, pads, values.get("padding_value", 0.0))
    return steps, steps.frame_shape(shape[0], *source)


def _order(values: dict[str, object], channels: int) -> Shape:
    kind, swapped = values["input_format"], values.get("rbuv_swap_switch")
    if kind == "YUV400_U8":
        return (0,)
    if kind == "YUV420SP_U8":
        return (0, 2, 1) if swapped else (0, 1, 2)
    colours, spare = ((0, 1, 2), 3) if kind == "RGB888_U8" or values.get("ax_swap_switch") else ((1, 2, 3), 0)
    return (*(spare,) * (kind == "XRGB8888_U8" and channels == 4), *colours[:: -1 if swapped else 1])
