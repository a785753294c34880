"""What a convolution absorbs: a BatchNorm or a per-channel scale after it, and zero padding before it.

gain = scale / sqrt(variance + epsilon)
BatchNorm(conv(x, w) + b) = conv(x, w * gain) + (b - mean) * gain + shift
"""

from compiler.ir import DType, Tensor
from compiler.passes.fusions.bias import as_vector, is_per_output
from compiler.passes.patterns import constant, op, scalar_value, tensor
from compiler.passes.rewriting import Match, Rule, rewriter

_CONV = op("Conv", tensor("x"), tensor("filter"), name="conv")


def _check_weights(match: Match) -> str | None:
    conv = match.node("conv")
    if not all(x.constant for x in (*conv.operands[1:], *match.root.operands) if x is not match["conv"]):
        return "its weights are not constant"
    return None if match["filter"].dtype.is_float else "its filter is quantised"


def _wide(match: Match, x: Tensor) -> Tensor:
    return x if x.dtype.bits >= 32 else match.add("Cast", x, to=DType.FP32)


def _scaled_conv(match: Match, gain: Tensor, bias: Tensor | None) -> Tensor:
    weight = match["filter"]
    gain = match.add("Reshape", gain, shape=(gain.elements, *(1,) * (len(weight.shape) - 1)))
    scaled = match.add("Mul", _wide(match, weight), gain)
    if scaled.dtype is not weight.dtype:
        scaled = match.add("Cast", scaled, to=weight.dtype, saturate=True)
        bias = bias and match.add("Cast", bias, to=weight.dtype, saturate=True)
    return match.add("Conv", match["x"], scaled, *([bias] if bias else []), **match.node("conv").attributes)


def _fold_batch_norm(match: Match) -> Tensor:
    scale, shift, mean, variance = (_wide(match, x) for x in match.root.operands[1:])
    epsilon = match.constant(match.root.attributes["epsilon"], variance.dtype)
    gain = match.add("Div", scale, match.add("Sqrt", match.add("Add", variance, epsilon)))
    if bias := match.node("conv").optional_input(2):
        mean = match.add("Sub", mean, _wide(match, bias))
    return _scaled_conv(match, gain, match.add("Sub", shift, match.add("Mul", mean, gain)))


def _check_scale(match: Match) -> str | None:
    return _check_weights(match) or (
        None if is_per_output(match["gain"], match["conv"], 1) else "it is not per channel"
    )


def _fold_scale(match: Match) -> Tensor:
    gain = _wide(match, as_vector(match, match["gain"], match["conv"].shape[1]))
    bias = match.node("conv").optional_input(2)
    return _scaled_conv(match, gain, bias and match.add("Mul", _wide(match, bias), gain))


def _check_padding(match: Match) -> str | None:
    pad = match.node("pad")
    pads, rank, value = pad.attributes["pads"], len(match["x"].shape), pad.optional_input(1)
    if pad.attributes["mode"] != "constant" or (value and scalar_value(value) != 0):
        return "it does not pad with zeros"
    if any(size != 0 for size in (*pads[:2], *pads[rank : rank + 2])) or min(pads) < 0:
        return "it crops, or pads the batch or the channels"
    return None


def _fold_padding(match: Match) -> Tensor:
    conv, pads, rank = match.root, match.node("pad").attributes["pads"], len(match["x"].shape)
    spatial = (*pads[2:rank], *pads[rank + 2 :])
    total = tuple(a + b for a, b in zip(spatial, conv.attributes["pads"] or (0,) * len(spatial)))
    return match.add("Conv", match["x"], *conv.inputs[1:], **{**conv.attributes, "pads": total})


fuse_batch_norm = rewriter(
    Rule("conv_batchnorm", op("BatchNorm", _CONV), _fold_batch_norm, _check_weights),
    Rule("conv_scale", op("Mul", _CONV, constant("gain")), _fold_scale, _check_scale),
)
fuse_padding = rewriter(Rule("pad_conv", op("Conv", op("Pad", tensor("x"), name="pad")), _fold_padding, _check_padding))
