"""Complex numbers, as far as rotary embeddings and spectrograms use them. A last axis of two holds the parts."""

from collections.abc import Callable
from typing import Any

from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters import creation, images, indexing, views  # noqa: F401
from compiler.frontends.torch.converters.common import along, expanded, filled, supported, tensor
from compiler.frontends.torch.registry import COMPLEX, CONVERTERS, Aliasing, Function, Pairs, aten
from compiler.ir import TensorType


def _complex(names: str, aliasing: Aliasing = Aliasing.NEVER) -> Callable[[Function], Function]:
    return aten(names, aliasing, COMPLEX)


def _axis(x: Handle, dim: int) -> int:
    return dim % (x.rank - 1)


@_complex("complex")
def _paired(real: Handle, imaginary: Handle, *, meta_outputs: TensorType) -> Handle:
    return apply("Concat", [expanded(x, meta_outputs.shape[:-1])[..., None] for x in (real, imaginary)], axis=-1)


@_complex("polar")
def polar(size: Handle, angle: Handle, *, meta_outputs: TensorType) -> Handle:
    return _paired(size * apply("Cos", angle), size * apply("Sin", angle), meta_outputs=meta_outputs)


@_complex("mul")
def multiply(a: Any, b: Any, *, meta_outputs: TensorType) -> Handle:
    """A product of complex numbers turns each pair, which is what the interleaved rotary kernel does."""
    dtype, shape = meta_outputs
    a, b = sorted((a, b), key=lambda x: -x.tensor.elements if isinstance(x, Pairs) else 0)
    supported(isinstance(a, Pairs) and not isinstance(b, complex), "a complex Python number")
    if not isinstance(b, Pairs):
        return a.to(dtype) * tensor(b, dtype)[..., None]
    b = expanded(b.to(dtype), (*b.shape[:-2], *shape[-2:]))
    cos, sin = (expanded(b[..., part, None], b.shape).reshape(*b.shape[:-2], -1) for part in (0, 1))
    x = expanded(a.to(dtype), shape).reshape(*shape[:-2], -1)
    return apply("Rotary", x, cos, sin, interleaved=True).reshape(shape)


def _sum(op: str) -> Any:
    def convert(a: Any, b: Any, alpha: Any = 1) -> Handle:
        supported(isinstance(a, Pairs) and isinstance(b, Pairs), "mixing real and complex terms")
        return apply(op, a, b if alpha == 1 else b * alpha)

    return convert


@_complex("to _to_copy type_as")
def convert(x: Handle, *_: Any, meta_outputs: TensorType, **__: Any) -> Handle:
    supported(x.shape == meta_outputs.shape, "a cast between real and complex numbers")
    return x


@_complex("stft")
def short_time_fourier(
    x: Handle,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Handle | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Handle:
    """torch.stft has padded the signal by then."""
    supported(not isinstance(x, Pairs) and not align_to_window, "a complex signal, or align_to_window,")
    window = filled((win_length or n_fft,), 1, x.dtype) if window is None else window
    spare = n_fft - window.shape[0]
    frames = indexing.unfold(x, -1, n_fft, hop_length or n_fft // 4) * images.pad(
        window, [spare // 2, spare - spare // 2]
    )
    spectra = apply("DFT", frames[..., None], axis=-2, length=n_fft, onesided=onesided is not False)
    return (spectra * n_fft**-0.5 if normalized else spectra).transpose(-3, -2)


_complex("add")(_sum("Add"))
_complex("sub")(_sum("Sub"))
_complex("view_as_complex view_as_real", Aliasing.ALWAYS)(lambda x: x)
_complex("real", Aliasing.ALWAYS)(lambda x: x[..., 0])
_complex("imag", Aliasing.ALWAYS)(lambda x: x[..., 1])
_complex("conj _conj conj_physical")(lambda x: x * [1.0, -1.0])
_complex("abs")(lambda x: apply("Sqrt", apply("Square", x[..., 0]) + apply("Square", x[..., 1])))
_complex("slice", Aliasing.ALWAYS)(lambda x, dim=0, *bounds: views.take_slice(x, _axis(x, dim), *bounds))
_complex("select", Aliasing.ALWAYS)(lambda x, dim, index: along(x, _axis(x, dim), index))
_complex("transpose", Aliasing.ALWAYS)(lambda x, dim0, dim1: x.transpose(_axis(x, dim0), _axis(x, dim1)))
_complex("permute", Aliasing.ALWAYS)(lambda x, dims: x.permute(*(_axis(x, dim) for dim in dims), x.rank - 1))
_complex("index_select")(lambda x, dim, index: apply("Gather", x, index.reshape(-1), axis=_axis(x, dim)))
_complex("cat")(lambda tensors, dim=0: apply("Concat", tensors, axis=_axis(tensors[0], dim)))
CONVERTERS["aten.stft"] = COMPLEX["aten.stft"]  # with return_complex=False, its result is such pairs already
_AS_THEY_ARE = "view.default _unsafe_view reshape flatten unflatten unsqueeze squeeze expand index embedding sym_size"
_AS_THEY_ARE += " alias detach clone contiguous resolve_conj lift_fresh_copy _assert_tensor_metadata"
COMPLEX.update({f"aten.{name}": CONVERTERS[f"aten.{name}"] for name in _AS_THEY_ARE.split()})
