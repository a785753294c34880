"""A vision tower's graph, from pictures of one size to their tokens. Its layers are a decoder's blocks."""

import math
from dataclasses import dataclass, replace

import numpy as np

from compiler.frontends.builder import Builder, Handle, apply
from compiler.ir import Graph, Shape
from compiler.ir.ranks import Shard
from compiler.ops import Array
from workloads.layers import spread
from workloads.llm import recipes
from workloads.llm.blocks import Attention, Model, Norm, Rope, Tower
from workloads.llm.checkpoint import Checkpoint
from workloads.llm.feed_forward import activated
from workloads.llm.history import History
from workloads.llm.pictures import Picture
from workloads.llm.schemes import UNQUANTISED
from workloads.llm.stage import Stream, total, write_layer
from workloads.llm.step import Step
from workloads.llm.weights import SMALL, Linear, Weights
from workloads.llm.writer import RankWriter

_COLOURS = 3
_WIDE_HEAD = 128


@dataclass
class _Writer(RankWriter):
    places: Array | None = None
    """The row and the column of each of a picture's patches."""

    def rotation(self, rope: Rope) -> tuple[Handle, Handle]:
        """Half of the turning pairs follow the row, and half the column."""

        def wave(op: str) -> Handle:
            rates = (rope.theta ** (-np.arange(0, rope.width // 2, 2) / (rope.width // 2))).astype(np.float32)
            angles = self.builder.const(self.places, "fp32") @ np.tile(np.kron(np.eye(2, dtype=np.float32), rates), 2)
            return apply(
                "Tile", apply(op, angles).to(self.model.dtype), repeats=(self.step.tokens // angles.shape[0], 1)
            )

        return self.once("waves", lambda: (wave("Cos"), wave("Sin")))

    def tensor(self, name: str, shape: Shape) -> Handle:
        return self.hold(name, self.weights.tensor(name, shape, SMALL))

    def patches(self, x: Handle, name: str, shape: Shape, bias: bool) -> Handle:
        """A convolution whose strides are its size, as a product with rows of pixels."""
        weight = self.weights.tensor(f"{name}.weight", (self.model.hidden, *shape), spread(x.shape[1]))
        offset = self.weights.tensor(f"{name}.bias", (self.model.hidden,), SMALL) if bias else None
        return self.project(x, name, Linear(recipes.reshape(weight, (self.model.hidden, -1)), offset, UNQUANTISED))

    def merged(self, x: Handle, names: tuple[str, str], width: int, features: int) -> Handle:
        x = activated(self.project(x, names[0], self.linear(names[0], width, x.shape[1], True)), "gelu")
        return self.project(x, names[1], self.linear(names[1], features, width, True))


@dataclass
class _Sight(History):
    pads: bool = False

    def attend(self, block: Attention, q: Handle, k: Handle, v: Handle, sinks: Handle | None) -> Handle:
        if not (self.pads and _WIDE_HEAD // 2 < block.head_dim < _WIDE_HEAD):
            return super().attend(block, q, k, v, sinks)
        q, k, v = (apply("Pad", x, pads=(0, 0, 0, 0, 0, _WIDE_HEAD - block.head_dim)) for x in (q, k, v))
        return super().attend(replace(block, scale=block.head_dim**-0.5), q, k, v, sinks)[..., : block.head_dim]


def build_tower(
    model: Model, picture: Picture, count: int, shard: Shard, checkpoint: Checkpoint | None = None
) -> Graph:
    tower = model.tower
    assert tower
    body, patches = replace(tower.body, dtype=model.dtype), picture.rows * picture.columns + (tower.kind == "internvl")
    step = Step((patches,), (patches,), 0, count * picture.tiles)
    with Builder(model.name) as builder, builder.scope("vision"):
        writer = _Writer(builder, body, step, shard, None, Weights(body, checkpoint), "vision")
        write = _of_squares if tower.side else _of_any_shape
        builder.output(**write(writer, tower, picture, model))
    builder.info.batch, builder.info.parameters = count, sum(writer.weights.sizes.values())
    if faults := writer.weights.faults:
        builder.info.warn(f"Values cannot be computed, because {faults[0]}. The timing follows the config.")
    return builder.finish()


def _layer(writer: _Writer, stream: Stream, index: int, model: Model, step: Step | None = None) -> Stream:
    with writer.builder.scope(f"layers.{index}"):
        sight = _Sight(writer, step or writer.step, pads=model.switches.wide_tower_heads)
        return write_layer(writer, stream, writer.model.layers[index], sight)


def _of_any_shape(writer: _Writer, tower: Tower, picture: Picture, model: Model) -> dict[str, Handle]:
    """Qwen's. Patches come token by token, and where there are windows, they are sorted by those."""
    merge, count, hidden = tower.merge, writer.step.repeats, writer.model.hidden
    grid = np.indices(picture[1:3]).reshape(2, picture.rows // merge, merge, -1, merge)
    places = grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
    shape = (_COLOURS, tower.frames, tower.patch, tower.patch)
    x = writer.builder.input("pixel_values", (writer.step.tokens, math.prod(shape)), model.dtype)
    x = writer.patches(x, "patch_embed.proj", shape, bias=tower.kind == "qwen3")
    if tower.learned_side:
        x = (x.reshape(count, -1, hidden) + _stretched(writer, tower.learned_side, places)).reshape(x.shape)
    order, windowed = np.arange(len(places)), writer.step
    if tower.window:
        windows = places // (tower.window // tower.patch // merge * merge) @ (picture.columns, 1)
        order, sizes = np.argsort(windows, kind="stable"), tuple(np.unique(windows, return_counts=True)[1].tolist())
        x = apply("Gather", x.reshape(count, -1, hidden), order.astype(np.int32), axis=1).reshape(x.shape)
        windowed = Step(sizes, sizes, 0, count).compact()
    writer.places, outputs = places[order], {}

    def merger(x: Handle, name: str, norms_tokens: bool = False) -> Handle:
        is_new, tokens = tower.kind == "qwen3", (-1, hidden * merge**2)
        with writer.builder.scope(name):
            x = writer.norm(x.reshape(tokens) if norms_tokens else x, "norm" if is_new else "ln_q").reshape(tokens)
            return writer.merged(
                x, ("linear_fc1", "linear_fc2") if is_new else ("mlp.0", "mlp.2"), tokens[1], model.hidden
            )

    stream: Stream = x, None
    for index in range(len(writer.model.layers)):
        stream = _layer(writer, stream, index, model, None if index in tower.whole_layers else windowed)
        if index in tower.tapped_layers:
            stream, number = (total(stream), None), tower.tapped_layers.index(index)
            outputs[f"deepstack_{number}"] = merger(stream[0], f"deepstack_merger_list.{number}", True)
    y = merger(total(stream), "merger")
    if tower.window:
        back = np.argsort(order[:: merge**2]).astype(np.int32)
        y = apply("Gather", y.reshape(count, -1, model.hidden), back, axis=1).reshape(y.shape)
    return {"image_embeds": y, **outputs}


def _stretched(writer: _Writer, side: int, places: Array) -> Handle:
    """Each patch's position, between the four nearest of the grid."""
    exact = places * (side - 1) / np.maximum(1, places.max(0))
    corners = np.minimum(exact.astype(np.int32)[:, None] + np.indices((2, 2)).reshape(2, -1).T, side - 1)
    shares = np.where(np.indices((2, 2)).reshape(2, -1).T, exact[:, None] % 1, 1 - exact[:, None] % 1).prod(2)
    table = writer.tensor("pos_embed.weight", (side * side, writer.model.hidden))
    with writer.builder.scope("pos_embed"):
        rows = apply("Gather", table, (corners @ (side, 1)).astype(np.int32))
        return apply("ReduceSum", rows * writer.builder.const(shares[..., None], table.dtype), axes=1)


def _of_squares(writer: _Writer, tower: Tower, picture: Picture, model: Model) -> dict[str, Handle]:
    """Gemma's and InternVL's."""
    count, hidden, side, patch, is_gemma = (
        writer.step.repeats,
        writer.model.hidden,
        picture.rows,
        tower.patch,
        tower.kind == "gemma3",
    )
    x = writer.builder.input("pixel_values", (count, _COLOURS, side * patch, side * patch), model.dtype)
    x = x.reshape(count, _COLOURS, side, patch, side, patch).permute(0, 2, 4, 1, 3, 5).reshape(count * side**2, -1)
    name = "embeddings.patch_embedding" if is_gemma else "embeddings.patch_embeddings.projection"
    x = writer.patches(x, name, (_COLOURS, patch, patch), bias=True).reshape(count, -1, hidden)
    if not is_gemma:
        x = apply(
            "Concat",
            apply("Expand", writer.tensor("embeddings.cls_token", (1, 1, hidden)), shape=(count, 1, hidden)),
            x,
            axis=1,
        )
    x = x + writer.tensor(f"embeddings.position_embedding{'.weight' if is_gemma else 's'}", x.shape[1:])
    stream: Stream = x.reshape(-1, hidden), None
    for index in range(len(writer.model.layers)):
        stream = _layer(writer, stream, index, model)
    x = writer.norm(total(stream), writer.model.final_norm) if writer.model.final_norm else total(stream)
    x = x.reshape(count, -1, hidden)[:, -(side**2) :].reshape(
        count, side // tower.merge, tower.merge, -1, tower.merge, hidden
    )
    x = x.permute(0, 1, 3, 2, 4, 5).reshape(-1, tower.merge**2, hidden)
    with writer.builder.scope("multi_modal_projector"):
        if is_gemma:
            x = writer.norm(
                apply("ReduceMean", x, axes=1), "mm_soft_emb_norm", Norm(writer.model.norm.epsilon, offset=True)
            )
            return {
                "image_embeds": x @ writer.tensor(writer.name("mm_input_projection_weight"), (hidden, model.hidden))
            }
        x = writer.norm(x.reshape(x.shape[0], -1), "layer_norm", Norm(1e-5, centred=True))
        return {"image_embeds": writer.merged(x, ("linear_1", "linear_2"), model.hidden, model.hidden)}
