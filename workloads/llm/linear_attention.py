"""Gated-delta linear attention. Each rank has some of the heads."""

from itertools import accumulate

from compiler.frontends.builder import Handle, apply
from compiler.ir import DType
from workloads.llm import recipes
from workloads.llm.blocks import LinearAttention, Norm
from workloads.llm.history import History
from workloads.llm.weights import RESIDUAL_GAIN, Linear
from workloads.llm.writer import RankWriter


def linear_attention(writer: RankWriter, x: Handle, block: LinearAttention, history: History) -> Handle:
    step, tp = writer.step, writer.tp
    keys, values = block.key_heads * block.key_dim, block.value_heads * block.value_dim
    wholes, heads = (keys, keys, values), block.value_heads // tp.parts
    sizes = [size // tp.parts for size in wholes]
    wide, narrow = _projections(writer, block, keys, values)
    qkv, z = apply("Split", writer.project(x, "in_proj_qkvz", wide), axis=1, sizes=[sum(sizes), sizes[2]])
    b, a = apply("Split", writer.project(x, "in_proj_ba", narrow), axis=1, sizes=[heads, heads])
    with writer.core():
        taps = writer.weights.tensor(writer.name("conv1d.weight"), (sum(wholes), block.taps), (-0.5, 0.5))
        taps = recipes.concat([recipes.cut(part, 0, tp) for part in recipes.split(taps, 0, wholes)], 0)
        runs = tuple((start + tp.part * size, size) for start, size in zip(accumulate(wholes, initial=0), sizes))
        qkv = history.convolve(block, qkv, writer.hold("conv1d.weight", taps), runs)
    q, k, v = apply("Split", qkv, axis=1, sizes=sizes)
    q, k = (part.reshape(step.tokens, -1, block.key_dim) for part in (q, k))

    log_rate, bias = (writer.vector(name, block.value_heads, tp, DType.FP32) for name in ("A_log", "dt_bias"))
    log_decay = apply("Softplus", a.to("fp32") + bias) * -apply("Exp", log_rate)
    v, strength = v.reshape(step.tokens, heads, -1), apply("Sigmoid", b)
    with writer.core():
        y = history.recur(block, q, k, v, log_decay, strength)

    y = apply("SwiGlu", z.reshape(y.shape), writer.norm(y, "norm", Norm(writer.model.norm.epsilon))).reshape(z.shape)
    output = writer.linear("out_proj", x.shape[1], values, gain=RESIDUAL_GAIN)
    return writer.summed(writer.project(y, "out_proj", output.depth(tp)))


def _projections(writer: RankWriter, block: LinearAttention, keys: int, values: int) -> tuple[Linear, Linear]:
    """This rank's queries, keys, values and output gates; and its strengths of writing and of forgetting."""
    heads = block.value_heads
    if block.stored_by_head:
        wide = writer.linear("in_proj_qkvz", 2 * (keys + values)).split((keys, keys, values, values), block.key_heads)
        narrow = writer.linear("in_proj_ba", 2 * heads).split((heads, heads), block.key_heads)
    else:
        wide = writer.linear("in_proj_qkv", 2 * keys + values).split((keys, keys, values))
        wide.append(writer.linear("in_proj_z", values))
        narrow = [writer.linear("in_proj_b", heads), writer.linear("in_proj_a", heads)]
    return Linear.join(*(x.features(writer.tp) for x in wide)), Linear.join(*(x.features(writer.tp) for x in narrow))
