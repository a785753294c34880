"""A model on several chips: the graphs of its ranks, and other layouts that would fit or are worth trying."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import workloads
from compiler.driver import compile_graph
from compiler.errors import Error, OptionError
from compiler.ir import Graph, Shape, ceil_div
from compiler.ir.ranks import MAX_CHIPS, Parallelism, RankGraphs, Shard
from compiler.options import Options
from compiler.plan.collectives import buffer_bytes
from compiler.plan.plan import Plan
from compiler.target.system import System
from npusim.options.settings import GEAR_FLAGS, OPTIONS, Settings
from npusim.runs.models import Loader, Wanted, model_file, parameters_of, workload_name
from workloads.llm.published import STEP_PARAMETERS
from workloads.parameters import resolve, spelt
from workloads.staged import Staged

if TYPE_CHECKING:
    from workloads.llm import Decoder

_OF_ONE_GRAPH = ("input_shapes", "out_nodes", "check_precision", "keep_dtype", "reusable_inputs", *GEAR_FLAGS)
_MOST_TRIED = 3
_MARGIN = 1.01
"""For the padding of each weight, and the constants that passes add."""


def language_model(model: Any) -> str | None:
    """The name or path of a model that is built for each rank."""
    name = workload_name(model) or (os.path.expanduser(model) if isinstance(model, str | os.PathLike) else "")
    return name if name and workloads.is_language_model(name) else None


def stages_of(model: Any, settings: Settings, system: System) -> Staged | None:
    """None for a model that is one graph."""
    options, path = settings.options, workloads.pipeline_file(workload_name(model)) or model_file(model)
    layout, staged = options.parallelism, None
    if path and path.suffix.lower() == ".json":
        staged = workloads.stages_of(path, settings.params, layout, system)
    if layout.size("cp") * layout.cfg > 1 and not (staged and staged.diffuses):
        raise OptionError(
            "--ulysses-degree, --ring-degree and --cfg-parallel go with a diffusion model. Leave them out."
        )
    of_one_graph = [name for name in _OF_ONE_GRAPH if settings.keywords.get(name)]
    if staged and of_one_graph:
        raise OptionError(f"{OPTIONS[of_one_graph[0]].spellings[0]} does not go with a model that runs in stages.")
    return staged


def load_ranks(
    model: Any, settings: Settings, shapes: Mapping[str, Shape] | None, system: System, load: Loader
) -> Graph | RankGraphs:
    """One graph, which the compiler may cut or repeat; or a graph for each rank."""
    layout = settings.options.parallelism
    wanted = Wanted(settings.params, shapes, settings.example_inputs, settings.options.out_nodes or "")
    if isinstance(model, list | tuple):
        if not model or layout.chips not in (1, len(model)):
            raise OptionError(f"A list needs a graph for each rank, but has {len(model)} for {layout}.")
        graphs = [load(each, wanted).copy() for each in model]
        layout = layout if layout.chips > 1 else Parallelism(len(model))
        return RankGraphs(layout, lambda rank: _placed(graphs[rank], Shard(layout, rank)), one_model=False)
    if workload_name(model) == "collective":
        layout = _layout_of_collective(settings)
    elif settings.options.check_precision or not language_model(model):
        return _placed(load(model, wanted), Shard(layout))
    model = workload_name(model) or os.path.abspath(os.path.expanduser(model))  # values read it again, later

    def graph_of(rank: int, folded: bool = False) -> Graph:
        return load(model, wanted._replace(shard=Shard(layout, rank), system=system, folded=folded))

    return RankGraphs(layout, graph_of, folded_of=partial(graph_of, folded=True))


def _placed(graph: Graph, shard: Shard) -> Graph:
    """A PyTorch program only names its groups, and leaves averaging its gradients to whoever runs it."""
    if not (graph.info.group_of_node or graph.info.gradients):
        return graph
    from compiler.frontends.torch.converters.collectives import average_gradients, chips_named, place_groups

    graph = place_groups(graph, shard if shard.parallelism.chips > 1 else Shard(Parallelism(chips_named(graph))))
    average_gradients(graph, shard.group("dp"))
    return graph


def _layout_of_collective(settings: Settings) -> Parallelism:
    from workloads.collective import parallelism_of

    if settings.options.parallelism != Parallelism():
        raise OptionError("The collective workload takes its chips from --param ranks=N, not from --tp, --pp or --dp.")
    values = resolve("collective", workloads.WORKLOADS["collective"].defaults, settings.params)
    return parallelism_of(values["op"], values["ranks"])


def other_layouts(model: Any, settings: Settings) -> list[tuple[Parallelism, Mapping[str, Any]]]:
    """Those worth trying in place of this one, each with the parameters that keep the batch of all replicas."""
    now, params = settings.options.parallelism, settings.params
    if "steps" in parameters_of(model):
        return [(other, params) for other in _denoiser_layouts(now)]
    if not (name := language_model(model)):
        return [(Parallelism(dp=now.chips), params)] if now.pp > 1 else []
    if not (decoder := _decoder(name, params)):
        return []
    from workloads.llm import layouts_of

    own = {spelt(key): value for key, value in params.items()}
    batch = str(own.get("batch", 1))
    sequences = int(batch) * now.dp if batch.isdecimal() and not own.keys() & {"query_lens", "kv_lens"} else None
    alike = [
        other
        for other in layouts_of(decoder, now.chips)
        if other != now and other.pp <= now.pp and (other.dp == now.dp or (sequences and not sequences % other.dp))
    ]
    alike.sort(key=lambda other: (abs(math.log2(other.tp / now.tp)) + (other.ep != now.ep) / 2, other.pp))
    doubled = layouts_of(decoder, 2 * now.chips) if 2 * now.chips <= MAX_CHIPS else []
    wider = [other for other in doubled if (other.pp, other.dp, other.ep) == (now.pp, now.dp, now.ep)]
    return [
        (other, own | {"batch": sequences // other.dp} if sequences and other.dp != now.dp else params)
        for other in (*alike[:_MOST_TRIED], *wider)
    ]


def _denoiser_layouts(now: Parallelism) -> list[Parallelism]:
    """The same chips cut in other ways, and twice as many. One that the model cannot take says so when it is tried."""
    width = now.tp * now.size("cp")
    others = [replace(now, tp=1, ulysses=width, ring=1), replace(now, tp=1, ulysses=1, ring=width)]
    if 2 * now.chips <= MAX_CHIPS:
        others.append(replace(now, ulysses=2 * now.ulysses))
    return [other for other in dict.fromkeys(others) if other != now]


def _decoder(name: str, params: Mapping[str, Any]) -> Decoder | None:
    """None for a family that only the transformers library knows, which cannot be sharded."""
    from workloads.llm import load_decoder
    from workloads.llm.reading import UnknownFamily

    try:
        return load_decoder(name, {key: value for key, value in params.items() if spelt(key) not in STEP_PARAMETERS})
    except UnknownFamily:
        return None


def layouts_that_fit(
    model: Any, graphs: Graph | RankGraphs, plan: Plan, options: Options, params: Mapping[str, Any], system: System
) -> str:
    """For a plan that is too large, a sentence that names layouts with room for it. Empty if none is known."""
    if name := language_model(model):
        return _shardings_that_fit(decoder, plan, system) if (decoder := _decoder(name, params)) else ""
    if not isinstance(graphs, Graph) or not plan.one_model:
        return ""
    weights = sum(own.memory.weights_bytes for own in plan.ranks)
    others = plan.fullest.memory._replace(weights_bytes=0, hccl_bytes=buffer_bytes((), True, system))
    if (room := plan.chip.dram.usable_bytes - others.total_bytes) <= 0:
        return ""
    least = max(options.pp + 1, ceil_div(weights, room))
    for stages in (least, 2 * least):
        try:
            other = compile_graph(graphs, plan.chip, replace(options, pp=stages, dump_passes=None), system)
        except Error:
            continue
        return f" It fits with {other.parallelism}."
    return ""


def _shardings_that_fit(decoder: Decoder, plan: Plan, system: System) -> str:
    """Weights and caches are counted for each layout. Activations are taken to stay as they are."""
    from workloads.llm.layouts import nearest

    held, now = plan.fullest.memory, Shard(plan.parallelism, plan.fullest.rank)
    usable_bytes = plan.chip.dram.usable_bytes
    batch = int(plan.graph.info.batch or 1)
    tokens = max(1, held.kv_cache_bytes // max(1, batch * decoder.cache_bytes(1, now)))
    drafts = held.weights_bytes > _MARGIN * decoder.weight_bytes(now)

    def state_bytes(shard: Shard) -> int:
        return decoder.cache_bytes(tokens, shard, drafts) + decoder.state_bytes(shard)

    def needed_bytes(shard: Shard) -> float:
        memory = decoder.memory(shard, system, drafts, held.working_bytes)
        cache_bytes = held.kv_cache_bytes * state_bytes(shard) / state_bytes(now)
        return memory.total_bytes + (_MARGIN - 1) * memory.weights_bytes + cache_bytes

    def fits(layout: Parallelism) -> bool:
        if layout == plan.parallelism or decoder.weight_bytes() > usable_bytes * layout.chips:
            return False
        return all(needed_bytes(shard) <= usable_bytes for shard in layout.first_ranks())

    return nearest(decoder, plan.parallelism, fits)
