"""Convolutional networks, in fp32 and with their BatchNorm layers, as a framework would export them."""

from compiler.errors import OptionError
from compiler.frontends.builder import Builder, Handle, apply
from workloads.layers import conv, global_pool, linear, max_pool, spread, vector

_CLASSES = 1000


def image_input(builder: Builder, batch: int, image_size: int, multiple: int = 1) -> Handle:
    if image_size % multiple:
        raise OptionError(f"image_size must be a multiple of {multiple} for this network, not {image_size}.")
    builder.info.auto_precision = "fp16"
    return builder.input("image", (batch, 3, image_size, image_size), "fp32")


def resnet(builder: Builder, depths: tuple[int, ...], bottleneck: bool, batch: int, image_size: int) -> None:
    x = max_pool(conv(image_input(builder, batch, image_size), "conv1", 64, 7, 2), "maxpool", 3, 2, 1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            with builder.scope(f"layer{stage + 1}.{block}"):
                x = _residual_block(x, 64 << stage, 2 if stage and not block else 1, bottleneck)
    builder.output(logits=linear(global_pool(x), "fc", _CLASSES))


def _residual_block(x: Handle, width: int, stride: int, bottleneck: bool) -> Handle:
    if bottleneck:
        y = conv(conv(x, "conv1", width), "conv2", width, 3, stride)
        y = conv(y, "conv3", 4 * width, activation=None, gain=0.3)
    else:
        y = conv(conv(x, "conv1", width, 3, stride), "conv2", width, 3, activation=None, gain=0.3)
    if stride > 1 or x.shape[1] != y.shape[1]:
        x = conv(x, "downsample", y.shape[1], 1, stride, activation=None)
    return apply("Relu", y + x)


def mobilenet_v2(builder: Builder, batch: int, image_size: int) -> None:
    x = conv(image_input(builder, batch, image_size), "features.0", 32, 3, 2, activation="relu6")
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    blocks = [(width, 1 if repeat else stride) for width, repeats, stride in stages for repeat in range(repeats)]
    for index, (width, stride) in enumerate(blocks, 1):
        with builder.scope(f"features.{index}"):
            y = x if index == 1 else conv(x, "expand", 6 * x.shape[1], activation="relu6")
            y = conv(y, "depthwise", y.shape[1], 3, stride, groups=y.shape[1], activation="relu6")
            y = conv(y, "project", width, activation=None)
            x = x + y if stride == 1 and x.shape[1] == width else y
    x = conv(x, "features.18", 1280, activation="relu6")
    builder.output(logits=linear(global_pool(x), "classifier", _CLASSES))


def vgg16(builder: Builder, batch: int, image_size: int) -> None:
    x = image_input(builder, batch, image_size)
    for stage, (width, depth) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        for index in range(1, depth + 1):
            x = conv(x, f"conv{stage}_{index}", width, 3, norm=False)
        x = max_pool(x, f"pool{stage}", 2, 2)
    x = x.reshape(batch, -1)
    for name in ("fc6", "fc7"):
        x = linear(x, name, 4096)
        with builder.scope(name):
            x = apply("Relu", x)
    builder.output(logits=linear(x, "fc8", _CLASSES))


def squeezenet(builder: Builder, batch: int, image_size: int) -> None:
    x = conv(image_input(builder, batch, image_size), "conv1", 64, 3, 2, pad=0, norm=False)
    for index, width in enumerate((16, 16, 32, 32, 48, 48, 64, 64), 2):
        if index in (2, 4, 6):
            x = max_pool(x, f"pool{index - 1}", 3, 2, ceil_mode=True)
        with builder.scope(f"fire{index}"):
            x = conv(x, "squeeze", width, norm=False)
            x = apply("Concat", [conv(x, f"expand{k}x{k}", 4 * width, k, norm=False) for k in (1, 3)], axis=1)
    builder.output(logits=global_pool(conv(x, "conv10", _CLASSES, norm=False)))


# The filters of the 1x1 branch, the two 1x1-then-3x3 branches, and the pooled branch.
_INCEPTION_BLOCKS = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}


def googlenet(builder: Builder, batch: int, image_size: int) -> None:
    x = max_pool(conv(image_input(builder, batch, image_size), "conv1", 64, 7, 2), "maxpool1", 3, 2, ceil_mode=True)
    x = conv(conv(x, "conv2", 64), "conv3", 192, 3)
    for name, (plain, reduce2, wide2, reduce3, wide3, pooled) in _INCEPTION_BLOCKS.items():
        if name.endswith("a"):
            x = max_pool(x, f"maxpool{int(name[0]) - 1}", 2 if name == "5a" else 3, 2, ceil_mode=True)
        with builder.scope(f"inception{name}"):
            branches = [
                conv(x, "branch1", plain),
                conv(conv(x, "branch2.0", reduce2), "branch2.1", wide2, 3),
                conv(conv(x, "branch3.0", reduce3), "branch3.1", wide3, 3),
                conv(max_pool(x, "branch4.0", 3, 1, 1), "branch4.1", pooled, gain=0.7),
            ]
            x = apply("Concat", branches, axis=1)
    builder.output(logits=linear(global_pool(x), "fc", _CLASSES))


def unet(builder: Builder, batch: int, image_size: int) -> None:
    def two_convolutions(x: Handle, width: int) -> Handle:
        return conv(conv(x, "conv1", width, 3), "conv2", width, 3)

    x, skips = image_input(builder, batch, image_size, multiple=16), []
    for level in range(5):
        with builder.scope(f"down{level}"):
            x = two_convolutions(max_pool(x, "pool", 2, 2) if level else x, 64 << level)
        skips.append(x)
    for level in reversed(range(4)):
        width = 64 << level
        with builder.scope(f"up{level}"):
            weight = builder.weight((2 * width, width, 2, 2), x.dtype, values=spread(2 * width))
            x = apply("ConvTranspose", x, weight, vector(x, width), strides=2)
            x = two_convolutions(apply("Concat", skips[level], x, axis=1), width)
    builder.output(logits=conv(x, "head", 2, norm=False, activation=None))
