"""A constant added to every row of a matmul's result, or every pixel of a convolution's, becomes its bias."""

from compiler.ir import Tensor
from compiler.ops import OPS, Family
from compiler.passes.patterns import constant, op
from compiler.passes.rewriting import Match, Rule, rewriter

_BIAS_POSITIONS = {"MatMul": 2, "Conv": 2, "ConvTranspose": 2, "QuantMatMul": 3, "QuantConv": 3, "WeightQuantMatMul": 4}


def is_per_output(vector: Tensor, result: Tensor, axis: int) -> bool:
    """Whether `vector`, broadcast against `result`, varies along `axis` alone."""
    first = len(result.shape) - len(vector.shape)
    return first >= 0 and all(
        dim == 1 or (position == axis and dim == result.shape[axis]) for position, dim in enumerate(vector.shape, first)
    )


def as_vector(match: Match, vector: Tensor, length: int) -> Tensor:
    if vector.shape == (length,):
        return vector
    vector = match.add("Reshape", vector, shape=(vector.elements,))
    return vector if vector.shape == (length,) else match.add("Expand", vector, shape=(length,))


def _output_axis(match: Match) -> int:
    return 1 if OPS[match.node("product").op].family is Family.CONV else len(match["product"].shape) - 1


def _check(match: Match) -> str | None:
    product, axis = match.node("product"), _output_axis(match)
    if not is_per_output(match["bias"], match["product"], axis) or type(match["product"].shape[axis]) is not int:
        return "the constant is not one value per output channel"
    if product.op.startswith("Quant") and product.optional_input(2) and not match["bias"].dtype.is_float:
        return "an integer bias would be added before the scale"
    earlier = product.optional_input(_BIAS_POSITIONS[product.op])
    if earlier and (not earlier.constant or earlier.dtype is not match["bias"].dtype):
        return "it has a bias already"
    return None


def _rewrite(match: Match) -> Tensor:
    product = match.node("product")
    position = _BIAS_POSITIONS[product.op]
    bias = as_vector(match, match["bias"], match["product"].shape[_output_axis(match)])
    if earlier := product.optional_input(position):
        bias = match.add("Add", earlier, bias)
    inputs = [*map(product.optional_input, range(position)), bias, *product.inputs[position + 1 :]]
    return match.add(product.op, *inputs, **product.attributes)


fuse_bias = rewriter(
    Rule("bias", op("Add", op(tuple(_BIAS_POSITIONS), name="product"), constant("bias")), _rewrite, _check)
)
