"""A decoder's sizes, and the graph of one rank for one step."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from compiler.errors import LimitError, OptionError
from compiler.files import MAX_SETTINGS_BYTES, PathLike, read_json
from compiler.frontends.builder import Builder
from compiler.ir import DType, Graph, TensorRole
from compiler.ir.ranks import Group, Shard
from compiler.ops.collectives import is_collective
from compiler.plan.collectives import buffer_bytes
from compiler.plan.plan import ChipMemory
from workloads.llm.blocks import Attention, CompressedAttention, Experts, Layer, Model, Switches
from workloads.llm.checkpoint import Checkpoint
from workloads.llm.compressed_attention import cached_bytes
from workloads.llm.layouts import check_parallelism, stage_layers
from workloads.llm.published import CONFIGS, STEP_PARAMETERS, default_parameters
from workloads.llm.quantisation import read_quantisation, unknown_quantisation
from workloads.llm.reading import read_model
from workloads.llm.repeats import find_repeats
from workloads.llm.stage import write_stage
from workloads.llm.step import MAX_TOKENS, Step
from workloads.llm.weights import Weights
from workloads.llm.writer import RankWriter
from workloads.parameters import resolve, spelt

if TYPE_CHECKING:
    from compiler.target.system import System

ONE_CHIP = Shard()
_MODULES = (
    *(f"self_attn.{name}_proj" for name in ("q", "qkv", "o", "q_a", "q_b", "kv_b")),
    *(f"linear_attn.{name}" for name in ("in_proj_qkvz", "in_proj_qkv", "out_proj")),
    *(f"mlp.{block}{name}_proj" for block in ("", "experts.0.", "shared_expert.") for name in ("gate", "up", "down")),
    "mlp.gate_up_proj",
)
"""Those whose schemes tell layers apart."""


@dataclass(frozen=True, slots=True)
class _Census:
    """What a part of the model holds on one rank."""

    parameters: int
    weight_bytes: int
    token_bytes: int
    state_bytes: int
    largest_state_bytes: int
    groups: frozenset[Group]
    """Those of its collectives."""


class LayerCache(NamedTuple):
    """What each of some equal layers keeps of a sequence."""

    layers: int
    token_bytes: int
    span: int
    """The most tokens that it keeps; 0 for all."""
    state_bytes: int
    largest_state_bytes: int
    """Of the tensors that make up the state."""


@dataclass(frozen=True, eq=False)
class Decoder(Model):
    """Sizes are read off the graphs of single layers, so they cannot disagree with what is simulated."""

    @cached_property
    def parameters(self) -> int:
        """Without the predictor's."""
        plain = self.switched(Switches())
        return sum(count * census.parameters for census, count, _ in plain._parts(ONE_CHIP))

    def stage(self, shard: Shard) -> range:
        return stage_layers(len(self.layers), shard.parallelism.pp, shard.index("pp"))

    def memory(self, shard: Shard, system: System, drafts: bool = False, working_bytes: int = 0) -> ChipMemory:
        """What a rank holds before any sequence has a cache. `working_bytes` are those of its largest step."""
        groups = {group for census, _, _ in self._parts(shard, drafts) for group in census.groups}
        hccl_bytes = buffer_bytes(groups, shard.parallelism.pp > 1, system)
        return ChipMemory(self.weight_bytes(shard, drafts), activations_bytes=working_bytes, hccl_bytes=hccl_bytes)

    def weight_bytes(self, shard: Shard = ONE_CHIP, drafts: bool = False) -> int:
        return sum(count * census.weight_bytes for census, count, _ in self._parts(shard, drafts))

    def cache_bytes(self, tokens: int, shard: Shard = ONE_CHIP, drafts: bool = False) -> int:
        """Of one sequence. A layer with a window or a chunk keeps no more tokens than that."""
        return sum(
            count * census.token_bytes * min(tokens, span or tokens)
            for census, count, span in self._parts(shard, drafts)
        )

    def state_bytes(self, shard: Shard = ONE_CHIP) -> int:
        """What linear attention keeps for one sequence, however long."""
        return sum(count * census.state_bytes for census, count, _ in self._parts(shard))

    def caches(self, shard: Shard, drafts: bool = False) -> list[LayerCache]:
        """One for each distinct kind of layer on the rank that remembers anything."""
        return [
            LayerCache(count, census.token_bytes, span, census.state_bytes, census.largest_state_bytes)
            for census, count, span in self._parts(shard, drafts)
            if census.token_bytes or census.state_bytes
        ]

    def switched(self, switches: Switches) -> Decoder:
        """Equal switches give the same object, so that what is remembered of it is found again."""
        if switches != self.switches and switches not in self._switched:
            self._switched[switches] = replace(self, switches=switches)
        return self._switched.get(switches, self)

    @cached_property
    def _switched(self) -> dict[Switches, Decoder]:
        return {}

    @cached_property
    def _known(self) -> dict[Any, list[tuple[_Census, int, int]]]:
        return {}

    def _parts(self, shard: Shard, drafts: bool = False) -> list[tuple[_Census, int, int]]:
        """Each distinct part of the rank's stage, how many it has, and how many tokens it keeps if not all."""
        if (key := (shard.parallelism, shard.index("pp"), drafts)) not in self._known:
            stage, parts = self.stage(shard), []
            first, last = stage.start == 0, stage.stop == len(self.layers)
            if first or last:
                parts.append((self._census(shard, [], first, last, drafts), 1, 0))
            for layer, count in Counter(self.layers[stage.start : stage.stop]).items():
                parts += ((census, count, span) for census, span in self._of_layer(shard, layer))
            self._known[key] = parts
        return self._known[key]

    def _of_layer(self, shard: Shard, layer: Layer) -> Iterator[tuple[_Census, int]]:
        census, mixer = self._census(shard, [self.layers.index(layer)]), layer.mixer
        if isinstance(mixer, CompressedAttention):  # one token fills no entry, so its graph cannot tell
            lasting, passing = cached_bytes(mixer, self.dtype.nbytes(1))
            yield replace(census, token_bytes=lasting), 0
            yield _Census(0, 0, passing, 0, 0, frozenset()), mixer.window
        elif isinstance(mixer, Attention):
            yield replace(census, token_bytes=0) if mixer.borrows else census, mixer.window or mixer.chunk
        else:
            yield census, 0

    def _census(
        self, shard: Shard, layers: list[int], first: bool = False, last: bool = False, drafts: bool = False
    ) -> _Census:
        writer = RankWriter(Builder(), self, Step((1,), (1,), int(drafts)), shard, None, Weights(self, None))
        write_stage(writer, layers, first, last, linked=False)
        graph = writer.builder.finish()

        def held(role: TensorRole) -> int:
            return sum(tensor.nbytes for tensor in graph.tensors() if tensor.role is role)

        parameters = sum(writer.weights.sizes.values())
        groups = frozenset(node.attributes["group"] for node in graph.nodes if is_collective(node))
        states = [tensor.nbytes for tensor in graph.tensors() if tensor.role is TensorRole.STATE]
        weight_bytes, token_bytes = held(TensorRole.PARAMETER), held(TensorRole.KV_CACHE)
        return _Census(parameters, weight_bytes, token_bytes, sum(states), max(states, default=0), groups)


def load_decoder(model: PathLike, params: Mapping[str, Any] | None = None) -> Decoder:
    """From a built-in name, a `config.json` or its folder. `params` are those that do not describe a step."""
    if key := next((key for key in map(spelt, params or {}) if key in STEP_PARAMETERS), None):
        raise OptionError(f"The parameter {key} describes one step, and here the requests decide the steps.")
    return _load(model, params or {})[0]


def load_with_weights(model: PathLike, params: Mapping[str, Any]) -> tuple[Decoder, Checkpoint | None]:
    """Like `load_decoder`, with the safetensors beside its config if there are any."""
    decoder, _, checkpoint = _load(model, params, with_checkpoint=True)
    return decoder, checkpoint


def load_with_values(model: PathLike, params: Mapping[str, Any]) -> tuple[Decoder, dict[str, Any], Checkpoint | None]:
    """The same, with the values of all parameters, those of a step among them."""
    return _load(model, params, with_checkpoint=True)


def build_model(
    model: PathLike, params: Mapping[str, Any], shard: Shard | None, system: System | None, folded: bool = False
) -> Graph:
    """The step that `params` describes. Weights come from the safetensors beside a config, if there are any."""
    decoder, values, checkpoint = _load(model, params, with_checkpoint=True)
    step = Step.from_parameters(values, {spelt(key) for key in params})
    graph = build_step(
        decoder, step, shard or ONE_CHIP, system, checkpoint=checkpoint, folded=folded and not checkpoint
    )
    if decoder.keeps_cache and not values["query_lens"] and not values["kv_lens"]:
        graph.info.phase = values["phase"]
    if decoder.tower:
        graph.info.warn(f"{decoder.name} sees no picture here, so its vision tower is left out. Give --param images=1.")
    if step.draft_tokens and not decoder.predictor:
        graph.info.warn(f"{decoder.name} has no layer that drafts, so making the drafts is not timed.")
    return graph


def build_step(
    decoder: Decoder,
    step: Step,
    shard: Shard = ONE_CHIP,
    system: System | None = None,
    layers: Sequence[int] | None = None,
    embedding: bool = False,
    head: bool = False,
    checkpoint: Checkpoint | None = None,
    folded: bool = False,
    scope: str = "",
) -> Graph:
    """The rank's whole stage; or just the chosen `layers`, with the `embedding` and the `head` if asked.

    A `folded` stage leaves out most copies of the layers that it repeats. `scope` starts the names of all its layers.
    """
    step, linked = step.compact(), layers is None
    check_parallelism(decoder, shard.parallelism)
    warnings = [*decoder.warnings, *_check(decoder, step)]
    repeats = None
    if layers is None:
        layers = decoder.stage(shard)
        repeats = find_repeats(decoder.layers, layers) if folded else None
        embedding, head = layers.start == 0, layers.stop == len(decoder.layers)
    with Builder(decoder.name) as builder, builder.scope(scope):
        writer = RankWriter(builder, decoder, step, shard, system, Weights(decoder, checkpoint), scope)
        write_stage(writer, layers, embedding, head, linked, repeats)
    if faults := writer.weights.faults:
        warnings.append(f"Values cannot be computed, because {faults[0]}. The timing follows the config.")
    step.describe(builder.info)
    if not decoder.keeps_cache:
        builder.info.phase = None
    builder.info.copies = repeats.copies if repeats else 0
    builder.info.parameters = decoder.parameters
    builder.info.quant = decoder.quantisation.label
    builder.info.warn(*warnings)
    return builder.finish()


def _check(model: Model, step: Step) -> list[str]:
    """Raises for a step that cannot be built, and returns warnings."""
    longest, limit = int(max(step.kv_lens)), model.max_positions
    if step.reads_history and not model.keeps_cache:
        raise OptionError(
            f"{model.name} keeps no cache, so it only reads whole sequences. Give just seq_len and batch."
        )
    if model.learned_positions and longest > limit:
        raise OptionError(f"The model has {limit} learned positions; lower seq_len and kv_len to that.")
    blocks = (layer.feed_forward for layer in model.layers)
    if step.tokens * max(block.active if isinstance(block, Experts) else 1 for block in blocks) > MAX_TOKENS:
        raise LimitError(f"A step is limited to {MAX_TOKENS:,} tokens, each counted once for each of its experts.")
    return [f"{longest} tokens is past the {limit} that the model was made for."] if 0 < limit < longest else []


def _load(
    model: PathLike, params: Mapping[str, Any], with_checkpoint: bool = False
) -> tuple[Decoder, dict[str, Any], Checkpoint | None]:
    file = None
    if isinstance(model, str) and (name := model.lower().replace("-", "_")) in CONFIGS:
        config, source = CONFIGS[name][1], name
    else:
        file = Path(os.path.expanduser(model))
        file = file / "config.json" if file.is_dir() else file
        config, source = read_json(file, MAX_SETTINGS_BYTES), f"'{file}'"
        name = folder_name(file.absolute().parent) if file.stem.lower() == "config" else file.stem
    decoder, values, stated = _decoder(config, name, source, file, params)
    undeclared = values["quant"] == "auto" and not decoder.quantisation.label
    checkpoint = Checkpoint.beside(file) if file and (with_checkpoint or undeclared) else None
    if checkpoint and undeclared and (tensor := checkpoint.packed_tensor()):
        raise unknown_quantisation(f"The checkpoint beside {source} has the packed tensor '{tensor}', but no scheme")
    if checkpoint:
        checkpoint.expect_no_layer(stated.stored_name(f"layers.{len(stated.layers)}"))
    return decoder, values, checkpoint


def _decoder(
    config: Any, name: str, source: str, file: Path | None, params: Mapping[str, Any]
) -> tuple[Decoder, dict[str, Any], Model]:
    """Also the values of all parameters, and the model as its config states it."""
    stated = read_model(config, name, source, file and file.parent)
    values = resolve(source, default_parameters(len(stated.layers), stated.dtype.value, stated.max_positions), params)
    if values["dtype"] not in ("fp16", "bf16", "fp32"):
        raise OptionError(
            f"A language model's dtype is fp16, bf16 or fp32, not {values['dtype']}; quantise it with quant=."
        )
    if values["expert_skew"] and not stated.has_experts:
        raise OptionError(f"{source} has no experts; leave out expert_skew.")
    quantisation = read_quantisation(config, source, file and file.parent, values["quant"], values["kv_quant"])
    quantisation.check(DType(values["dtype"]))
    chosen = replace(
        stated,
        dtype=DType(values["dtype"]),
        quantisation=quantisation,
        warnings=stated.warnings + quantisation.warnings,
        **{key: values[key] for key in ("page_size", "top_k", "expert_skew")},
    )
    layers = tuple(_with_schemes(chosen, index) for index in range(values["layers"]))
    return Decoder(**vars(replace(chosen, layers=layers))), values, stated


def folder_name(folder: Path) -> str:
    """The hub's cache keeps a model in `models--OWNER--NAME/snapshots/COMMIT`."""
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name or "llm"


def _with_schemes(model: Model, index: int) -> Layer:
    """Past the model's own layers, they repeat."""
    layer = model.layers[index % len(model.layers)]
    if not (model.quantisation.named or model.quantisation.patterns):
        return layer
    return replace(layer, schemes=tuple(model.scheme_of(f"layers.{index}.{module}") for module in _MODULES))
