"""Any other denoiser or decoder, traced through diffusers on the meta device, so that it has no weights."""

from collections.abc import Callable
from importlib.util import find_spec

from compiler.errors import OptionError, UnsupportedError
from compiler.ir import Graph
from compiler.ir.ranks import Parallelism, Shard
from compiler.ops import add_node
from workloads.diffusion.parts import Part, Work

GraphOf = Callable[[Shard, bool], Graph]


def traced_denoiser(part: Part, work: Work, layout: Parallelism) -> GraphOf:
    lacking = {
        "tensor or sequence parallelism": layout.tp * layout.size("cp") > 1,
        "quantisation": work.quantisation.label,
    }
    if feature := next((feature for feature, wanted in lacking.items() if wanted), None):
        raise OptionError(f"npusim builds this {part.kind} through diffusers, and so without {feature}.")
    _require_packages(part)

    def graph_of(shard: Shard, _: bool) -> Graph:
        from workloads.diffusion.fallback_tracing import trace

        graph = trace(part, work._replace(batch=work.batch // layout.cfg), decodes=False)
        if layout.cfg > 1:
            gathered = add_node(graph, "AllGather", [graph.outputs["sample"]], {"group": shard.group("cfg"), "axis": 0})
            gathered.keep, gathered.layers, graph.outputs["sample"] = True, (part.name,), gathered.outputs[0]
        return graph

    return graph_of


def traced_decoder(part: Part, work: Work) -> GraphOf:
    _require_packages(part)

    def graph_of(shard: Shard, _: bool) -> Graph:
        from workloads.diffusion.fallback_tracing import trace

        return trace(part, work, decodes=True)

    return graph_of


def _require_packages(part: Part) -> None:
    if missing := [name for name in ("torch", "diffusers") if not find_spec(name)]:
        raise UnsupportedError(
            f"'{part.file}' describes a {part.kind:.60}, which npusim builds through diffusers, but "
            f"{' and '.join(missing)} {'are' if len(missing) > 1 else 'is'} not installed. "
            f"Run: pip install {' '.join(missing)}"
        )
