"""A decoder's weights, whole, from a checkpoint or from seeds; and the projections that are cut from them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from compiler.ir import Constant, DType, Shape
from compiler.ir.constant import Absent, Seeded
from workloads.layers import spread
from workloads.llm import recipes
from workloads.llm.blocks import Experts, Model
from workloads.llm.checkpoint import Checkpoint, Mismatch
from workloads.llm.recipes import WHOLE, Cut
from workloads.llm.schemes import Scheme

RESIDUAL_GAIN = 0.5
"""Of seeded projections into the residual stream, which would otherwise outgrow fp16."""
SMALL = (-0.1, 0.1)


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Constant
    """[features, depth], after an axis of experts if it has them."""
    bias: Constant | None
    scheme: Scheme

    def split(self, sizes: Sequence[int], groups: int = 1) -> list[Linear]:
        weights = recipes.split(self.weight, -2, sizes, groups)
        biases = recipes.split(self.bias, -1, sizes, groups) if self.bias else [None] * len(sizes)
        return [Linear(weight, bias, self.scheme) for weight, bias in zip(weights, biases)]

    def features(self, share: Cut) -> Linear:
        """Some of the results."""
        return Linear(recipes.cut(self.weight, -2, share), self.bias and recipes.cut(self.bias, -1, share), self.scheme)

    def depth(self, share: Cut) -> Linear:
        """One term of the sum. The first has the bias, and the others zeros, so that all do the same work."""
        bias = self.bias and (Constant(self.bias.dtype, self.bias.shape, Seeded(0, 0, 0)) if share.part else self.bias)
        return Linear(recipes.cut(self.weight, -1, share), bias, self.scheme)

    @staticmethod
    def join(*parts: Linear) -> Linear:
        """One product in place of several that have the same input, as serving engines run them."""
        biases = [part.bias for part in parts if part.bias]
        weight = recipes.concat([part.weight for part in parts], -2)
        return replace(parts[0], weight=weight, bias=recipes.concat(biases, -1) if biases else None)


class Origin(NamedTuple):
    """The whole weight of which a constant is some rows."""

    name: str
    shape: Shape
    rows: Cut


class Weights:
    """Names are Llama's, without `model.`. Equal names give equal values on every rank."""

    def __init__(self, model: Model, checkpoint: Checkpoint | None) -> None:
        self.model = model
        self.checkpoint = checkpoint and checkpoint.within(model.prefixes)
        self.sizes: dict[str, int] = {}
        """Counted as publishers do: whole weights and biases, without quantisation scales."""
        self.faults: list[str] = []
        self.origins: dict[Constant, Origin] = {}

    def tensor(self, name: str, shape: Shape, values: tuple[float, float], dtype: DType | None = None) -> Constant:
        """`values` is the range of seeded ones."""
        return self._make(name, shape, values, lambda stored: stored.read([self._stored(name)], shape), dtype)

    def buffer(self, name: str, shape: Shape, values: tuple[float, float], dtype: DType | None = None) -> Constant:
        """One that publishers do not count among the parameters."""
        constant = self.tensor(name, shape, values, dtype)
        del self.sizes[name]
        return constant

    def linear(self, name: str, features: int, depth: int, bias: bool = False, gain: float = 1.0) -> Linear:
        def read(stored: Checkpoint) -> Constant:
            matrix = self._stored(f"{name}.weight")
            if self.model.stored_transposed and name.startswith("layers."):
                return recipes.swap_last_axes(stored.read([matrix], (depth, features)))
            own_bias = self._stored(f"{name}.bias")
            is_for_routing = own_bias == self._stored(f"{name}.e_score_correction_bias")
            if not (bias or scheme.weights or is_for_routing) and (unwanted := stored.find(own_bias)):
                raise Mismatch(f"the checkpoint has the tensor '{unwanted}', where the config gives no bias")
            return stored.read([matrix], (features, depth))

        scheme = self.model.scheme_of(name)
        weight = self._make(f"{name}.weight", (features, depth), spread(depth, gain), read)
        return Linear(weight, self.tensor(f"{name}.bias", (features,), SMALL) if bias else None, scheme)

    def experts(self, name: str, block: Experts, local: Cut) -> tuple[Linear, ...]:
        """The gate if they have one, and the up and down projections of some experts."""
        hidden, width = block.latent or self.model.hidden, block.mlp.width
        first, count = local.run(block.count)

        def one_by_one(part: str, features: int, depth: int, gain: float = 1.0) -> Linear:
            def read(stored: Checkpoint) -> Constant:
                names = [self._stored(f"{name}.{first + index}.{part}.weight") for index in range(count)]
                return stored.read(names, (features, depth))

            weight = self._make(f"{name}.{part}", (block.count, features, depth), spread(depth, gain), read, rows=local)
            return Linear(weight, None, self.model.scheme_of(f"{name}.0.{part}"))

        def together(part: str, features: int, depth: int, gain: float = 1.0) -> Linear:
            def read(stored: Checkpoint) -> Constant:
                if stored.find(f"{tensor}_blocks"):
                    return stored.read_mxfp4(tensor, shape)
                # Some families store them transposed. Of the two matrices, one at most is square.
                telling, rows = (fused, hidden) if hidden != 2 * width else (self._stored(f"{name}.down_proj"), width)
                if stored.shape(telling)[1:2] != (rows,):
                    return stored.read([tensor], shape)
                return recipes.swap_last_axes(stored.read([tensor], (block.count, depth, features)))

            tensor, shape = self._stored(f"{name}.{part}"), (block.count, features, depth)
            weight = recipes.cut(self._make(f"{name}.{part}", shape, spread(depth, gain), read), 0, local)
            bias = self.tensor(f"{name}.{part}_bias", shape[:2], SMALL) if block.mlp.bias else None
            scheme = self.model.scheme_of(f"{name}.0.{part.replace('gate_up', 'gate')}")
            return Linear(weight, bias and recipes.cut(bias, 0, local), scheme)

        fused = self._stored(f"{name}.gate_up_proj")
        if block.stored_alternating or (self.checkpoint and self.checkpoint.find(fused)):
            gate, up = together("gate_up_proj", 2 * width, hidden).split(
                (width, width), width if block.stored_alternating else 1
            )
            return gate, up, together("down_proj", hidden, width, RESIDUAL_GAIN)
        parts = ("gate_proj", "up_proj") if block.mlp.gated else ("up_proj",)
        return *(one_by_one(part, width, hidden) for part in parts), one_by_one(
            "down_proj", hidden, width, RESIDUAL_GAIN
        )

    def _stored(self, name: str) -> str:
        """The published name. A model that transformers saves in its own arrangement lacks the last replacements."""
        names = [self.model.stored_name(name, count) for count in range(len(self.model.spellings), -1, -1)]
        if name == "embed_tokens.weight" and self.model.head.tied:  # either may be the one that was kept
            names.append("lm_head.weight")
        return next(filter(self.checkpoint.find, names), names[0]) if self.checkpoint else name

    def _make(
        self,
        name: str,
        shape: Shape,
        values: tuple[float, float],
        read: Callable[[Checkpoint], Constant],
        dtype: DType | None = None,
        rows: Cut = WHOLE,
    ) -> Constant:
        """`read` gives just the `rows` of the first axis."""
        self.sizes[name] = math.prod(shape)
        made = self._constant(name, shape, values, read, dtype or self.model.dtype, rows)
        self.origins[made] = Origin(name, shape, rows)
        return made

    def _constant(
        self,
        name: str,
        shape: Shape,
        values: tuple[float, float],
        read: Callable[[Checkpoint], Constant],
        dtype: DType,
        rows: Cut,
    ) -> Constant:
        if not self.checkpoint:
            seed = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
            return recipes.cut(Constant(dtype, shape, Seeded(seed, *values)), 0, rows)
        shape = (shape[0] // rows.parts, *shape[1:])
        try:
            return recipes.cast(recipes.reshape(read(self.checkpoint), shape), dtype)
        except Mismatch as error:
            self.faults.append(str(error))
            # A name in the reason tells absent weights apart, so that each takes memory of its own.
            return Constant(dtype, shape, Absent(f"{error} (reading {name})" if self.checkpoint.fault else str(error)))
