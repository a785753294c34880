"""Sizes that a model computes from its data and that have no natural bound, such as a spoken sentence's length.

The user names the tensor that holds such a size among the input shapes, with its upper bound in place of a shape.
"""

from compiler.errors import ShapeError
from compiler.frontends.onnx.call import Call
from compiler.ir import Shape, Tensor


def bounded(call: Call, name: str, tensor: object, limit: Shape) -> Tensor:
    """A stand-in for the tensor that shape arithmetic can follow."""
    if not isinstance(tensor, Tensor) or tensor.elements != 1 or tensor.dtype.is_float or len(limit) != 1:
        raise ShapeError(
            f"'{name}' is not an input. Only a tensor of one integer can be given a bound, as '{name}:512'."
        )
    size = call.data_size(limit[0])
    call.emit("BoundedSize", tensor, count=size, limit=int(limit[0]))
    return call.reshape(call.constant(size, tensor.dtype), tensor.shape)
