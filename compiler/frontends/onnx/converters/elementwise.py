"""Arithmetic, logic, activations and casts."""

from functools import reduce

from onnx import TensorProto

from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.tensors import dtype_of
from compiler.ir import DType, Tensor
from compiler.ops import OPS
from compiler.ops.quantised import limits

_SAME_NAME = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Celu Cos Cosh Div Elu
    Equal Erf Exp Expm1 Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual
    Log Log1p Mish Mod Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Sub Tan Tanh ThresholdedRelu Where Xor
"""


@converts(*_SAME_NAME.split())
def same_name(call: Call) -> Tensor:
    attributes = {name: call.get(name, default) for name, default in OPS[call.op].defaults.items()}
    return call.emit(call.op, *call.inputs, **attributes)


@converts("Max", "Min", "Sum", "Mean")
def variadic(call: Call) -> Tensor:
    op = call.op if call.op in ("Max", "Min") else "Add"
    result = reduce(lambda a, b: call.emit(op, a, b), call.inputs)
    return call.scale(result, 1 / len(call.inputs)) if call.op == "Mean" else result


@converts("BitShift")
def bit_shift(call: Call) -> Tensor:
    return call.emit({"LEFT": "LeftShift", "RIGHT": "RightShift"}[call.get("direction")], call[0], call[1])


@converts("Swish")
def swish(call: Call) -> Tensor:
    return silu(call, call[0], call.get("alpha", 1.0))


def silu(call: Call, x: Tensor, alpha: float) -> Tensor:
    return call.emit("Silu", x) if alpha == 1 else call.emit("Mul", x, call.emit("Sigmoid", call.scale(x, alpha)))


@converts("Clip")
def clip(call: Call) -> Tensor:
    x, given = call[0], {"min": call.optional(1), "max": call.optional(2)}
    known = {name: call.known(limit) for name, limit in given.items() if limit}
    if all(value is not None for value in known.values()):
        numbers = {name: value.item() for name, value in known.items() if value is not None}
        return call.emit("Clip", x, **{name: numbers.get(name, call.get(name, None)) for name in given})
    for op, limit in zip(("Max", "Min"), given.values()):
        x = call.emit(op, x, call.reshape(limit, ())) if limit else x
    return x


@converts("Cast", "CastLike")
def cast(call: Call) -> Tensor:
    x = call[0]
    to = call[1].dtype if call.op == "CastLike" else dtype_of(call.get("to", TensorProto.UNDEFINED), str(call))
    if to.is_float and to.bits == 8 and x.dtype is not to and call.get("saturate", 1):
        lowest, highest = limits(to)
        x = call.emit("Clip", x if x.dtype.is_float else call.cast(x, DType.FP32), min=lowest, max=highest)
    return call.cast(x, to)


@converts("Identity")
def identity(call: Call) -> object:
    return call.inputs[0]


@converts("Dropout")
def dropout(call: Call) -> tuple[Tensor, ...]:
    x, training = call[0], call.optional(2)
    if training and ((mode := call.known(training)) is None or mode.any()):
        call.refuse("it may be in training mode. Export the model for inference")
    return (x, call.fill(1, DType.BOOL if call.opset >= 10 else x.dtype, x.shape)) if call.wants(1) else (x,)
