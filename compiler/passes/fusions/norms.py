"""Norms that exporters write out in pieces, and the Add before a norm.

    RMSNorm(x)   = x / sqrt(mean(x^2) + epsilon)
    LayerNorm(x) = RMSNorm(x - mean(x))

The bare norm is found first. It then absorbs casts around it, a constant scale and a constant shift, in turn.
"""

from compiler.ir import DType, Tensor
from compiler.passes.context import Context, layers_of, same_scope
from compiler.passes.patterns import Pattern, constant, either, op, scalar, tensor
from compiler.passes.rewriting import Match, Rule, rewriter

_X = tensor("x")


def _normalised(x: Pattern, numerator: Pattern | None = None) -> Pattern:
    square = either(op("Square", x), op("Mul", x, x), op("Pow", x, constant(value=2)))
    variance = op("Add", op("ReduceMean", square, name="spread", keepdims=True), scalar("epsilon"))
    root = op("Sqrt", variance)
    inverse = either(
        op("Rsqrt", variance),
        op("Reciprocal", root),
        op("Div", constant(value=1), root),
        op("Pow", variance, constant(value=-0.5)),
    )
    return either(op("Div", numerator or x, root), op("Mul", numerator or x, inverse))


def _check_axes(match: Match) -> str | None:
    axes, rank = sorted(match.node("spread").attributes["axes"]), len(match["x"].shape)
    if "mean" in match and sorted(match.node("mean").attributes["axes"]) != axes:
        return "its mean and its variance are over different axes"
    return None if axes == list(range(rank - len(axes), rank)) else "it does not normalise the last axes"


def _check_casts(match: Match) -> str | None:
    if match["norm"].dtype is not DType.FP32 or not match["x"].dtype.is_float or match.node("norm").operands[1:]:
        return "the casts do more than widen the arithmetic"
    return None


def _check_vector(match: Match) -> str | None:
    norm, vector, x = match.node("norm"), match["vector"], match["x"]
    if norm.optional_input(2) or (match.root.op == "Mul" and norm.optional_input(1)):
        return "the norm has its weights already"
    first, padded = min(norm.attributes["axes"]), (1,) * (len(x.shape) - len(vector.shape)) + vector.shape
    if padded != (1,) * first + x.shape[first:] or len(norm.attributes["axes"]) != len(x.shape) - first:
        return "the constant is not one value per normalised element"
    return None


def _absorb_vector(match: Match) -> Tensor:
    norm, vector = match.node("norm"), match["vector"]
    shape = match["x"].shape[min(norm.attributes["axes"]) :]
    vector = vector if vector.shape == shape else match.add("Reshape", vector, shape=shape)
    vectors = [vector] if match.root.op == "Mul" else [norm.optional_input(1), vector]
    return match.add(norm.op, match["x"], *vectors, **norm.attributes)


def _rules(name: str, kind: str, pattern: Pattern) -> list[Rule]:
    def bare(match: Match) -> Tensor:
        axes = tuple(sorted(match.node("spread").attributes["axes"]))
        return match.add(kind, match["x"], axes=axes, epsilon=match.scalar("epsilon"))

    def uncast(match: Match) -> Tensor:
        return match.add(kind, match["x"], **match.node("norm").attributes)

    norm = op(kind, _X, name="norm")
    return [
        Rule(name, pattern, bare, _check_axes),
        Rule(f"{name}_casts", op("Cast", op(kind, op("Cast", _X), name="norm")), uncast, _check_casts),
        Rule(f"{name}_weights", op(("Mul", "Add"), norm, constant("vector")), _absorb_vector, _check_vector),
    ]


_CENTRED = op("Sub", _X, op("ReduceMean", _X, name="mean", keepdims=True))
fuse_layer_norm = rewriter(*_rules("layer_norm", "LayerNorm", _normalised(_CENTRED)))
fuse_rms_norm = rewriter(*_rules("rms_norm", "RmsNorm", _normalised(_X)))


def fuse_add_norm(context: Context) -> None:
    """The fused op returns the sum as well, so the Add may have other readers, as a residual stream has."""
    graph = context.graph
    for norm in graph.nodes:
        add = norm.input(0).producer if norm.op in ("LayerNorm", "RmsNorm") and len(norm.outputs) == 1 else None
        if not add or add.op != "Add":
            continue
        if add.input(0).shape != add.input(1).shape:
            context.declined("add_norm", [add, norm], "the Add broadcasts")
        elif any(vector.producer for vector in norm.operands[1:]):
            context.declined("add_norm", [add, norm], "the norm's weights are computed")
        elif not (context.is_free(add) and context.is_free(norm) and same_scope(add, norm)):
            context.declined("add_norm", [add, norm], "control edges, in-place ops or stream labels pin its nodes")
        else:
            context.applied("add_norm", [add, norm], f"Add+{norm.op}")
            fused = context.add(f"Add{norm.op}", [*add.inputs, *norm.inputs[1:]], norm, **norm.attributes)
            fused.name, fused.layers = norm.name, layers_of([add, norm])
            for old, new in zip((norm, add), fused.outputs):
                graph.replace_uses(old.outputs[0], new)
                graph.remove(old)
