"""A decoder layer's second half: one MLP, or a mixture of experts."""

from compiler.frontends.builder import Handle, apply
from compiler.ir import DType, NodeRole, ceil_div
from compiler.target.system import Exchange
from workloads.llm.blocks import Experts, Mlp
from workloads.llm.projections import Quantised, Routing, project_experts
from workloads.llm.recipes import WHOLE, Cut
from workloads.llm.vocabulary import input_ids
from workloads.llm.weights import RESIDUAL_GAIN, Linear
from workloads.llm.writer import RankWriter

_UNCHOSEN = -6e4


def feed_forward(writer: RankWriter, x: Handle, block: Mlp | Experts) -> Handle:
    if isinstance(block, Mlp):
        return _dense(writer, writer.all_rows(x), block)
    if not block.beside:
        return _sparse(writer, x, block)
    dense = _dense(writer, writer.all_rows(writer.norm(x, "pre_feedforward_layernorm")), block.beside)
    sparse = _sparse(writer, apply("RmsNorm", x, epsilon=writer.model.norm.epsilon), block)
    return writer.norm(dense, "post_feedforward_layernorm_1") + writer.norm(sparse, "post_feedforward_layernorm_2")


def _sparse(writer: RankWriter, x: Handle, block: Experts) -> Handle:
    switches, exchange = writer.model.switches, _exchange(writer, block)
    if exchange != "all_gather" and switches.split_rows:
        return _with_whole_shared(writer, x, router_logits(writer, x, block), block, exchange)
    x = writer.all_rows(x)
    logits = router_logits(writer, x, block)
    if exchange == "all_gather":
        y = _gathered(writer, x, logits, block)
        return writer.summed(y + shared_expert(writer, x, block, block.shared, writer.tp) if block.shared else y)
    tokens, tp = x.shape[0], writer.tp
    share, parts = ceil_div(tokens, tp.parts), [x, logits]
    if (spare := share * tp.parts - tokens) != 0:
        parts = [apply("Pad", part, pads=(0, 0, spare, 0)) for part in parts]
    own, logits = (_rows(part, tp.part * share, share) for part in parts)
    of_own = _with_whole_shared if switches.whole_shared_expert else _dispatched
    y = _rows(writer.collective("AllGather", of_own(writer, own, logits, block, exchange), axis=0), 0, tokens)
    if block.shared and not switches.whole_shared_expert:
        return y + writer.summed(shared_expert(writer, x, block, block.shared, tp))
    return y


def _exchange(writer: RankWriter, block: Experts) -> Exchange:
    layout, system = writer.shard.parallelism, writer.system
    if not layout.ep or (ranks := layout.size("ep")) == 1:
        return "all_gather"
    if chosen := writer.model.switches.exchange:
        return chosen
    if not system:
        return "all_gather"
    is_small = int(ceil_div(writer.step.tokens, layout.tp)) <= system.experts.most_tokens
    return system.expert_exchange(ranks, block.count, block.active, is_small)


def router_logits(writer: RankWriter, x: Handle, block: Experts) -> Handle:
    if block.beside:
        x = x * (writer.gain("router_scale", x.shape[1]) * x.shape[1] ** -0.5)
    logits = writer.project(x, "gate", writer.linear("gate", block.count, bias=block.router_bias))
    return _hashed(writer, logits, block) if block.hashed else logits


def _hashed(writer: RankWriter, logits: Handle, block: Experts) -> Handle:
    """Only the experts that the table lists keep a score."""
    name, ids = writer.name("gate.tid2eid"), input_ids(writer).reshape(-1)
    table = writer.weights.buffer(name, (writer.model.vocabulary, block.active), (0, block.count), DType.INT32)
    with writer.builder.scope("gate"):
        first = writer.tp.run(ids.shape[0])[0] if logits.shape[0] != ids.shape[0] else 0
        chosen = apply("Gather", writer.hold("tid2eid", table), ids[first : first + logits.shape[0]])
        unchosen = apply("Fill", writer.builder.const(_UNCHOSEN, logits.dtype), shape=logits.shape)
        return apply("ScatterElements", unchosen, chosen, apply("GatherElements", logits, chosen, axis=1), axis=1)


def _dense(writer: RankWriter, x: Handle, block: Mlp) -> Handle:
    group, mine = writer.neighbours(writer.model.switches.mlp_ranks)
    if mine.parts == 1:
        return writer.summed(_mlp(writer, x, block, writer.tp))
    y = _mlp(writer, apply("AllGather", x, group=group, axis=0), block, mine)
    return apply("ReduceScatter", y, group=group, axis=0)


def _mlp(writer: RankWriter, x: Handle, block: Mlp, tp: Cut) -> Handle:
    """The term of the result that this part of its width gives."""
    width = block.width
    if not block.gated:
        y = writer.project(x, "up_proj", writer.linear("up_proj", width, bias=block.bias).features(tp))
        y = activated(y, block.activation)
    else:
        if block.stored_fused:
            gate, up = writer.linear("gate_up_proj", 2 * width, bias=block.bias).split((width, width))
        else:
            gate, up = (writer.linear(name, width, bias=block.bias) for name in ("gate_proj", "up_proj"))
        y = _gate(writer.project(x, "gate_up_proj", Linear.join(gate.features(tp), up.features(tp))), block)
    down = writer.linear("down_proj", x.shape[1], width, block.bias, RESIDUAL_GAIN)
    return writer.project(y, "down_proj", down.depth(tp))


def shared_expert(writer: RankWriter, x: Handle, block: Experts, mlp: Mlp, tp: Cut) -> Handle:
    with writer.builder.scope("shared_expert", NodeRole.SHARED_EXPERT):
        y = _mlp(writer, x, mlp, tp)
    if not block.shared_gate:
        return y
    return y * apply("Sigmoid", writer.project(x, "shared_expert_gate", writer.linear("shared_expert_gate", 1)))


def _gathered(writer: RankWriter, x: Handle, logits: Handle, block: Experts) -> Handle:
    """Every rank sees all replicas' tokens, and applies the experts that it holds, or its slice of every expert."""
    x, logits = (writer.collective("AllGather", part, "dp", axis=0) for part in (x, logits))
    tokens, mine = x.shape[0], writer.cut("ep")
    local, sliced = (mine, WHOLE) if writer.shard.parallelism.ep else (WHOLE, mine)
    first, count = local.run(block.count)
    x, shares, chosen = choose(writer, x, logits, block)
    with writer.builder.scope("experts", NodeRole.EXPERTS):
        rows, places, sizes = apply("MoeRoute", x, chosen, count=count, first=first, experts=block.count)
        rows = apply_experts(writer, rows, sizes, block, tokens, local, sliced)
        y = apply("MoeUnpermute", rows, places, *shares, local_share=1 / local.parts)
    return writer.collective("ReduceScatter", token_sums(writer, y, tokens, block), "dp", axis=0)


def _dispatched(writer: RankWriter, x: Handle, logits: Handle, block: Experts, exchange: Exchange) -> Handle:
    """Each rank sends `x`, its share of its replica's tokens, to the ranks that hold their experts.

    What pads the shares to one size is masked out, so it loads no expert.
    """
    share, group = x.shape[0], writer.shard.group("ep")
    x, shares, chosen = choose(writer, x, logits, block)
    local = writer.cut("ep")
    count, routed = block.count // len(group), writer.step.tokens * writer.shard.parallelism.dp
    with writer.builder.scope("experts", NodeRole.EXPERTS):
        sent_as = writer.model.scheme_of(writer.name("0.gate_proj")).inputs
        if exchange == "dispatch":
            rows, sizes, *scales = apply("MoeDispatch", x, chosen, group=group, count=count, sent_as=sent_as)
            rows = Quantised(rows, scales[0], x.dtype) if scales else rows
            rows = apply_experts(writer, rows, sizes, block, routed, local, WHOLE)
            y = apply("MoeCombine", rows, chosen, *shares, group=group, count=count)
        else:
            sent, places, all_sizes = apply("MoeRoute", x, chosen, count=block.count)
            rows, experts = apply("MoeAllToAll", sent, all_sizes, group=group, sent_as=sent_as)
            rows, arrivals, sizes = apply("MoeRoute", rows, experts, count=count)
            rows = apply("MoeUnpermute", apply_experts(writer, rows, sizes, block, routed, local, WHOLE), arrivals)
            rows = apply("MoeAllToAllBack", rows, all_sizes, group=group, rows=sent.shape[0])
            y = apply("MoeUnpermute", rows, places, *shares)
    return token_sums(writer, y, share, block)


def _with_whole_shared(writer: RankWriter, x: Handle, logits: Handle, block: Experts, exchange: Exchange) -> Handle:
    y = _dispatched(writer, x, logits, block, exchange)
    return y + shared_expert(writer, x, block, block.shared, WHOLE) if block.shared else y


def _rows(x: Handle, start: int, count: int) -> Handle:
    """Indexing would clamp a count that has symbols, and then the ranks' shapes would not match."""
    return x if count == x.shape[0] else apply("Slice", x, starts=(start, 0), sizes=(count, x.shape[1]))


def choose(writer: RankWriter, x: Handle, logits: Handle, block: Experts) -> tuple[Handle, list[Handle], Handle]:
    """The rows to route, the shares that weigh the experts' results if any do, and each row's experts."""
    with writer.builder.scope("gate"):
        bias = []
        if block.choice_bias:
            bias = [writer.vector("e_score_correction_bias", block.count, dtype=DType.FP32)]
        keys = ("score", "groups", "kept_groups", "group_best", "renormalise", "scale")
        shares, chosen = apply("MoeGating", logits, *bias, k=block.active, **{key: getattr(block, key) for key in keys})
    if block.beside:
        shares = shares * apply("Gather", writer.gain("expert_scale", block.count), chosen)
        x = x * writer.gain("pre_feedforward_layernorm_2", x.shape[1])
    if block.latent:
        x = writer.project(x, "fc1_latent_proj", writer.linear("fc1_latent_proj", block.latent))
    if not block.scales_input:
        return x, [shares], chosen
    with writer.builder.scope("gate"):
        return (x[:, None] * shares.to(x.dtype)[..., None]).reshape(-1, x.shape[1]), [], chosen.reshape(-1, 1)


def token_sums(writer: RankWriter, y: Handle, tokens: int, block: Experts) -> Handle:
    """Where shares scaled the inputs, a token has a row for each of its experts. Narrowed tokens are widened again."""
    if block.latent:
        y = writer.project(y, "fc2_latent_proj", writer.linear("fc2_latent_proj", writer.model.hidden, block.latent))
    return y if y.shape[0] == tokens else apply("ReduceSum", y.reshape(tokens, -1, y.shape[1]), axes=1)


def apply_experts(
    writer: RankWriter, rows: Handle | Quantised, sizes: Handle, block: Experts, tokens: int, local: Cut, sliced: Cut
) -> Handle:
    def grouped(rows: Handle | Quantised, name: str, linear: Linear) -> Handle:
        with writer.builder.scope(name):
            return project_experts(rows, linear.weight, sizes, linear.scheme, routing, linear.bias)

    routing = Routing(tokens, block.active, block.count, writer.model.expert_skew)
    *first, down = writer.weights.experts(writer.name("").rstrip("."), block, local)
    rows = grouped(rows, "gate_up_proj", Linear.join(*(part.features(sliced) for part in first)))
    rows = _gate(rows, block.mlp) if block.mlp.gated else activated(rows, block.mlp.activation)
    return grouped(rows, "down_proj", down.depth(sliced))


def _gate(gate_and_up: Handle, block: Mlp) -> Handle:
    if block.clamp:
        return apply("SwiGlu", gate_and_up, alpha=block.clamp[0], limit=block.clamp[1], shift=block.clamp[2])
    if block.activation in ("silu", "gelu", "gelu_tanh"):
        return apply("SwiGlu", gate_and_up, activation=block.activation)
    gate, up = apply("Split", gate_and_up, axis=-1, sizes=[gate_and_up.shape[-1] // 2] * 2)
    return activated(gate, block.activation) * up


def activated(x: Handle, name: str) -> Handle:
    if name == "quick_gelu":
        return x * apply("Sigmoid", x * 1.702)
    if name == "relu2":
        return apply("Square", apply("Relu", x))
    return apply("Gelu", x, approximate="tanh") if name == "gelu_tanh" else apply(name.capitalize(), x)
