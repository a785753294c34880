"""Workloads of one operator each."""

from compiler.errors import ModelError, OptionError
from compiler.frontends.builder import Builder, Handle, apply
from compiler.frontends.builder.spelling import find_op
from compiler.ir import DType, TensorType
from compiler.ops import OPS, Trait, infer
from workloads import layers


def gemm(
    builder: Builder,
    m: int,
    n: int,
    k: int,
    batch: int,
    transpose_a: bool,
    transpose_b: bool,
    constant_b: bool,
    dtype: str,
) -> None:
    leading = () if batch == 1 else (batch,)
    a = builder.input("a", (*leading, *((k, m) if transpose_a else (m, k))), dtype)
    shape = (*(leading if not constant_b else map(int, leading)), *((n, k) if transpose_b else (k, n)))
    if constant_b:
        b = builder.weight(shape, dtype, values=layers.spread(k) if a.dtype.is_float else (-8, 8), name="b")
    else:
        b = builder.input("b", shape, dtype)
    builder.info.batch = batch
    out_dtype = "fp16" if dtype == "fp8" else None
    builder.output(c=apply("MatMul", a, b, transpose_a=transpose_a, transpose_b=transpose_b, out_dtype=out_dtype))


def conv2d(
    builder: Builder,
    batch: int,
    channels: int,
    filters: int,
    image_size: int,
    kernel: int,
    stride: int,
    groups: int,
    dtype: str,
) -> None:
    if channels % groups or filters % groups:
        raise OptionError(f"groups={groups} must divide both channels={channels} and filters={filters}.")
    x = builder.input("x", (batch, channels, image_size, image_size), dtype)
    values = layers.spread(channels // groups * kernel * kernel) if x.dtype.is_float else (-8, 8)
    weight = builder.weight((filters, channels // groups, kernel, kernel), dtype, values=values)
    builder.output(y=apply("Conv", x, weight, strides=stride, pads=kernel // 2, groups=groups))


def max_pool(
    builder: Builder, batch: int, channels: int, image_size: int, kernel: int, stride: int, dtype: str
) -> None:
    x = builder.input("x", (batch, channels, image_size, image_size), dtype)
    builder.output(y=layers.max_pool(x, "", kernel, stride, (kernel - 1) // 2))


def attention(
    builder: Builder,
    batch: int,
    seq_len: int,
    kv_len: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    causal: bool,
    page_size: int,
    dtype: str,
) -> None:
    q = builder.input("query", (batch, heads, seq_len, head_dim), _float(dtype))
    k, v = (
        builder.input(name, (batch, kv_heads or heads, kv_len or seq_len, head_dim), dtype) for name in ("key", "value")
    )
    builder.output(y=apply("Attention", q, k, v, causal=causal, paged=page_size))


def softmax(builder: Builder, rows: int, columns: int, dtype: str) -> None:
    builder.output(y=apply("Softmax", _matrix(builder, rows, columns, _float(dtype))))


def layer_norm(builder: Builder, rows: int, columns: int, dtype: str) -> None:
    builder.output(y=layers.layer_norm(_matrix(builder, rows, columns, _float(dtype)), ""))


def rms_norm(builder: Builder, rows: int, columns: int, dtype: str) -> None:
    builder.output(y=layers.rms_norm(_matrix(builder, rows, columns, _float(dtype)), ""))


def elementwise(builder: Builder, op: str, rows: int, columns: int, dtype: str) -> None:
    choices = {name.lower(): name for name, entry in OPS.items() if Trait.POINTWISE in entry.traits}
    name = choices.get(op.lower()) or find_op(op).name
    count = next((count for count in (1, 2) if name.lower() in choices and _takes(name, count)), 0)
    if not count:
        raise OptionError(f"op={op} is not an elementwise op of one or two tensors, such as Add or Gelu.")
    builder.output(y=apply(name, [_matrix(builder, rows, columns, dtype, name) for name in "ab"[:count]]))


def reduce(builder: Builder, axis: int, rows: int, columns: int, dtype: str) -> None:
    builder.output(y=apply("ReduceSum", _matrix(builder, rows, columns, dtype), axes=axis))


def transpose(builder: Builder, rows: int, columns: int, dtype: str) -> None:
    builder.output(y=_matrix(builder, rows, columns, dtype).transpose())


def gather(builder: Builder, tokens: int, rows: int, columns: int, dtype: str) -> None:
    indices = builder.input("indices", (tokens,), "int32", values=(0, int(rows)))
    builder.info.batch = 1
    builder.output(y=apply("Gather", builder.weight((int(rows), columns), dtype, values=(-2, 2)), indices))


def topk(builder: Builder, k: int, axis: int, rows: int, columns: int, dtype: str) -> None:
    values, indices = apply("TopK", _matrix(builder, rows, columns, dtype), k=k, axis=axis, indices_dtype="int32")
    builder.output(values=values, indices=indices)


def _matrix(builder: Builder, rows: int, columns: int, dtype: str, name: str = "x") -> Handle:
    builder.info.batch = 1
    return builder.input(name, (rows, columns), dtype)


def _float(dtype: str) -> str:
    if dtype not in ("fp16", "bf16", "fp32"):
        raise OptionError(f"This operator needs dtype fp16, bf16 or fp32, not {dtype}.")
    return dtype


def _takes(op: str, count: int) -> bool:
    try:
        infer(op, OPS[op].defaults, [TensorType(DType.FP16, ())] * count)
    except (TypeError, KeyError, ModelError):
        return False
    return True
