"""Einsum, spectra, determinants and random numbers."""

import zlib

from compiler.frontends.einsum import einsum
from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.tensors import dtype_of
from compiler.ir import DType, Tensor


@converts("Einsum")
def einstein_sum(call: Call) -> Tensor:
    return einsum(call.emit, call.get("equation"), call.inputs)


@converts("Det")
def determinant(call: Call) -> Tensor:
    return call.emit("Det", call[0], order=call[0].shape[-1])


@converts("DFT")
def fourier(call: Call) -> Tensor:
    x, flags = call[0], {name: bool(call.get(name, 0)) for name in ("inverse", "onesided")}
    axis = call.axis(call.get("axis", 1) if call.opset < 20 else call.numbers(2, default=(-2,))[0], len(x.shape))
    whole = 2 * (x.shape[axis] - 1) if all(flags.values()) else x.shape[axis]
    return call.emit("DFT", x, axis=axis, length=call.numbers(1, default=(whole,))[0], **flags)


@converts("STFT")
def short_time_fourier(call: Call) -> Tensor:
    signal, window, step = call[0], call.optional(2), call.numbers(1)[0]
    signal = signal if len(signal.shape) == 3 else call.reshape(signal, (*signal.shape, 1))
    length = window.shape[0] if window else call.numbers(3)[0]
    starts = call.scale(call.arange((signal.shape[1] - length) // step + 1, trailing_axes=1), step)
    frames = call.emit("Gather", signal, call.emit("Add", starts, call.arange(length)), axis=1)
    frames = call.emit("Mul", frames, call.reshape(window, (length, 1))) if window else frames
    return call.emit("DFT", frames, axis=2, length=length, onesided=bool(call.get("onesided", 1)))


@converts("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random(call: Call) -> Tensor:
    like, normal, low = call.optional(0), "Normal" in call.op, call.get("low", 0.0)
    call.warn("its random numbers differ from those of other runtimes")
    return call.emit(
        "Random",
        shape=like.shape if like else call.get("shape"),
        to=dtype_of(call.get("dtype")) if "dtype" in call.attributes else like.dtype if like else DType.FP32,
        seed=zlib.crc32(str(call.get("seed", call.name)).encode()),
        normal=normal,
        scale=call.get("scale", 1.0) if normal else call.get("high", 1.0) - low,
        offset=call.get("mean", 0.0) if normal else low,
    )
