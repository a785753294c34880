"""Linear attention: the gated delta rule, or Mamba 2. Each rank has some of the heads."""

from collections.abc import Sequence
from itertools import accumulate

from compiler.frontends.builder import Handle, apply
from compiler.ir import DType
from workloads.llm import recipes
from workloads.llm.blocks import LinearAttention, Norm
from workloads.llm.history import History
from workloads.llm.weights import RESIDUAL_GAIN, Linear
from workloads.llm.writer import RankWriter


def linear_attention(writer: RankWriter, x: Handle, block: LinearAttention, history: History) -> Handle:
    if block.mamba:
        return _mamba(writer, x, block, history)
    step, tp = writer.step, writer.tp
    keys, values = block.key_heads * block.key_dim, block.value_heads * block.value_dim
    wholes, heads = (keys, keys, values), block.value_heads // tp.parts
    sizes = [size // tp.parts for size in wholes]
    wide, narrow = _projections(writer, block, keys, values)
    qkv, z = apply("Split", writer.project(x, "in_proj_qkvz", wide), axis=1, sizes=[sum(sizes), sizes[2]])
    b, a = apply("Split", writer.project(x, "in_proj_ba", narrow), axis=1, sizes=[heads, heads])
    q, k, v = _convolved(writer, qkv, block, wholes, history)
    q, k = (part.reshape(step.tokens, -1, block.key_dim) for part in (q, k))

    log_rate, bias = (writer.vector(name, block.value_heads, tp, DType.FP32) for name in ("A_log", "dt_bias"))
    log_decay = apply("Softplus", a.to("fp32") + bias) * -apply("Exp", log_rate)
    v, strength = v.reshape(step.tokens, heads, -1), apply("Sigmoid", b)
    with writer.core():
        y = history.recur(block, q, k, v, log_decay, strength)

    y = apply("SwiGlu", z.reshape(y.shape), writer.norm(y, "norm", Norm(writer.model.norm.epsilon))).reshape(z.shape)
    output = writer.linear("out_proj", x.shape[1], values, gain=RESIDUAL_GAIN)
    return writer.summed(writer.project(y, "out_proj", output.depth(tp)))


def _convolved(
    writer: RankWriter, x: Handle, block: LinearAttention, wholes: tuple[int, ...], history: History
) -> Sequence[Handle]:
    """This rank's share of each of the parts, which on one chip have these sizes."""
    tp, sizes = writer.tp, [size // writer.tp.parts for size in wholes]
    shapes = {"weight": (sum(wholes), block.taps), **({"bias": (sum(wholes),)} if block.mamba else {})}
    with writer.core():
        taps = []
        for name, shape in shapes.items():
            whole = writer.weights.tensor(writer.name(f"conv1d.{name}"), shape, (-0.5, 0.5))
            own = recipes.concat([recipes.cut(part, 0, tp) for part in recipes.split(whole, 0, wholes)], 0)
            taps.append(writer.hold(f"conv1d.{name}", own))
        runs = tuple((start + tp.part * size, size) for start, size in zip(accumulate(wholes, initial=0), sizes))
        x = history.convolve(block, x, taps, runs)
    return apply("Split", x, axis=1, sizes=sizes)


def _mamba(writer: RankWriter, x: Handle, block: LinearAttention, history: History) -> Handle:
    tp, tokens, heads = writer.tp, writer.step.tokens, block.value_heads
    keys, values = block.key_heads * block.key_dim, heads * block.value_dim
    wholes = (values, values, keys, keys, heads)
    own = Linear.join(*(part.features(tp) for part in writer.linear("in_proj", sum(wholes)).split(wholes)))
    sizes = [size // tp.parts for size in (values, values + 2 * keys, heads)]
    gate, mixed, pace = apply("Split", writer.project(x, "in_proj", own), axis=1, sizes=sizes)
    v, k, q = _convolved(writer, mixed, block, wholes[1:4], history)
    log_rate, bias = (writer.vector(name, heads, tp, DType.FP32) for name in ("A_log", "dt_bias"))
    pace, v = apply("Softplus", pace.to("fp32") + bias), v.reshape(tokens, -1, block.value_dim)
    log_decay, (q, k) = pace * -apply("Exp", log_rate), (part.reshape(tokens, -1, block.key_dim) for part in (q, k))
    with writer.core():
        y = history.recur(block, q, k, v, log_decay, pace)
    y = apply("SwiGlu", gate, (y + v * writer.vector("D", heads, tp)[:, None]).reshape(gate.shape))
    y = apply("RmsNorm", y.reshape(tokens, q.shape[1], -1), epsilon=writer.model.norm.epsilon).reshape(gate.shape)
    output = writer.linear("out_proj", x.shape[1], values, gain=RESIDUAL_GAIN)
    return writer.summed(writer.project(y * writer.gain("norm", values, share=tp), "out_proj", output.depth(tp)))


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
