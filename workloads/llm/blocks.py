"""A decoder as data: a list of layers, each of a block that mixes tokens and a block that works on each alone."""

from dataclasses import dataclass
from typing import Literal

from compiler.ir import DType
from compiler.target.system import Exchange
from workloads.llm.quantisation import Quantisation, Scheme


@dataclass(frozen=True, slots=True)
class Norm:
    epsilon: float
    centred: bool = False
    """LayerNorm with a bias, in place of RMSNorm."""
    offset: bool = False
    """The checkpoint holds the gain less one."""


@dataclass(frozen=True, slots=True)
class Rope:
    width: int
    """So many of a head's first features turn."""
    theta: float
    interleaved: bool = False
    """Neighbours turn together, not the two halves."""
    scaling: str = "default"
    factor: float = 1.0
    trained_length: int = 0
    turns: tuple[float, float] = (0, 0)
    """Frequencies with fewer turns over the trained length than the first are scaled fully; past the second, not."""
    truncate: bool = True
    stretches: tuple[tuple[float, ...], ...] = ()
    """LongRoPE's divisor for each frequency: within the trained length, then past it."""
    amplitude: float = 1.0


@dataclass(frozen=True, slots=True)
class Temperature:
    """Queries grow by `gain * log(1 + (position + shift) // span)`."""

    gain: float
    span: int
    shift: int = 0


@dataclass(frozen=True, slots=True)
class Attention:
    """Multi-head or grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    scale: float | None = None
    window: int = 0
    chunk: int = 0
    soft_cap: float = 0.0
    sinks: bool = False
    gated: bool = False
    """The query projection also makes a gate for the output."""
    qk_norm: Literal["", "head", "whole", "rotated", "plain"] = ""
    """Of each `head`, or of the `whole` projection, before RoPE. Of each head after it: `rotated`, or with no gain."""
    temperature: Temperature | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    stored_fused: bool = False
    alibi: bool = False
    """Scores fall with the distance, at a rate for each head."""


@dataclass(frozen=True, slots=True)
class Indexer:
    """Picks the `count` keys that a query attends to."""

    heads: int
    head_dim: int
    count: int
    rope: Rope
    borrowed: bool = False
    """The layer takes the choice of the layer before it."""


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """DeepSeek's MLA: all heads' keys and values come from one short vector a token, and only that is cached."""

    heads: int
    query_rank: int
    """0 if queries are projected directly."""
    kv_rank: int
    plain_dim: int
    value_dim: int
    rope: Rope
    scale: float
    bias: bool = False
    indexer: Indexer | None = None


@dataclass(frozen=True, slots=True)
class LinearAttention:
    """A short causal convolution, then the gated delta rule. A sequence keeps a state of fixed size, and no cache."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    wide_state: bool = False
    """The recurrent state is fp32."""
    stored_by_head: bool = False


@dataclass(frozen=True, slots=True)
class Mlp:
    width: int
    activation: str
    gated: bool = True
    bias: bool = False
    stored_fused: bool = False


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    active: int
    mlp: Mlp
    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalise: bool = False
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 2
    """A group's score is the sum of so many of its experts' scores."""
    choice_bias: bool = False
    """A bias on the scores that steers the choice, but not the shares."""
    router_bias: bool = False
    scales_input: bool = False
    """An expert's share multiplies what goes in, not what comes out."""
    clamp: tuple[float, float] | None = None
    """The slope and the limit of gpt-oss's gate. Its checkpoints alternate the gate's rows and the up projection's."""
    shared: Mlp | None = None
    shared_gate: bool = False


Mixer = Attention | LatentAttention | LinearAttention


@dataclass(frozen=True, slots=True)
class Layer:
    mixer: Mixer
    feed_forward: Mlp | Experts
    norms: tuple[str, str, str, str] = ("input_layernorm", "", "post_attention_layernorm", "")
    """The names of those before and after the mixer, and before and after the feed-forward block."""
    residual_gain: float = 1.0
    schemes: tuple[Scheme, ...] = ()
    """Layers that are quantised differently are not equal."""


@dataclass(frozen=True, slots=True)
class Head:
    kind: Literal["next_token", "sequence", "each_token", "none"] = "next_token"
    """A classifier scores a `sequence` by its last token, or `each_token`."""
    labels: int = 0
    tied: bool = False
    bias: bool = False
    gain: float = 1.0
    soft_cap: float = 0.0


@dataclass(frozen=True, slots=True)
class Switches:
    """Ways in which a serving engine can run the same model."""

    exchange: Exchange | None = None
    """How tokens reach experts that lie on other ranks. None leaves it to the system's rule."""
    samples_all_tokens: bool = False
    """The sampler sorts the whole vocabulary and draws noise for it, not just for the likeliest tokens."""
    whole_shared_expert: bool = False
    """Where tokens are sent to their experts, each rank has all of the shared one, for its own share of the tokens."""
    split_rows: bool = False
    """Sequence parallelism: between blocks, each tensor-parallel rank has only its share of the tokens."""
    split_queries: bool = False
    """Context parallelism in sparse attention: each tensor-parallel rank has all heads, for its share of the tokens."""
    head_ranks: int = 1
    """So many data-parallel neighbours each hold a part of the head, and apply it to the tokens of all."""
    output_ranks: int = 1
    """The same for attention's output projection."""
    mlp_ranks: int = 1
    """The same for MLPs without experts."""


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    layers: tuple[Layer, ...]
    hidden: int
    vocabulary: int
    max_positions: int
    """The longest sequence that it was made for; 0 if not stated."""
    norm: Norm
    head: Head
    dtype: DType
    quantisation: Quantisation
    predictor: Layer | None = None
    """The layer that drafts further tokens (multi-token prediction)."""
    embedding_gain: float = 1.0
    learned_positions: bool = False
    stored_transposed: bool = False
    spellings: tuple[tuple[str, str], ...] = ()
    """Replacements, in order, that turn our modules' names into the checkpoint's."""
    page_size: int = 128
    top_k: int = 50
    expert_skew: float = 0.0
    switches: Switches = Switches()
    tower_parameters: int = 0
    """Those of a vision tower, which is not simulated but takes a server's memory."""
    warnings: tuple[str, ...] = ()

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.feed_forward, Experts) for layer in self.layers)

    def stored_name(self, name: str, replacements: int | None = None) -> str:
        dotted = f".{name}."
        for ours, theirs in self.spellings[:replacements]:
            dotted = dotted.replace(f".{ours}.", f".{theirs}.")
        return dotted[1:-1]

    def scheme_of(self, module: str) -> Scheme:
        return self.quantisation.scheme_of(module if module == "lm_head" else f"model.{self.stored_name(module)}")
