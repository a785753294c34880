"""A decoder as data: a list of layers, each of a block that mixes tokens and a block that works on each alone."""

from __future__ import annotations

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
    turning: int = 0
    """If not 0, only so many pairs turn, the quickest."""
    skipped: int = 0
    """So many features that do not turn come first."""


@dataclass(frozen=True, slots=True)
class Temperature:
    """Queries grow by `gain * log(1 + (position + shift) // span)`."""

    gain: float
    span: int
    shift: int = 0


@dataclass(frozen=True, slots=True)
class Buckets:
    """T5's positions: a learnt bias on each score, by the bucket of the distance. Far ones grow logarithmically."""

    count: int
    farthest: int
    shared: bool = True
    """All layers use the first one's table."""


@dataclass(frozen=True, slots=True)
class BlockChoice:
    """Each KV head attends to only `count` runs of `size` keys, among them the `nearest` last ones."""

    head_dim: int
    size: int
    count: int
    nearest: int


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
    buckets: Buckets | None = None
    causal: bool = True
    key_bias: bool = True
    """If queries and values have a bias, so do keys."""
    stored_by_group: bool = False
    """The fused projection has each KV head's queries, key and value together."""
    value_norm: bool = False
    keys_as_values: bool = False
    """One projection gives both."""
    borrows: bool = False
    """It has no keys and values, and reads those of the last layer before it that has such a window."""
    blocks: BlockChoice | None = None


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
    mamba: bool = False
    """Mamba 2's scan in place of the delta rule."""


@dataclass(frozen=True, slots=True)
class CompressedAttention:
    """DeepSeek-V4's. All heads see one vector a token within a window, and before it one for each `stride` tokens."""

    heads: int
    head_dim: int
    query_rank: int
    groups: int
    output_rank: int
    """The heads' results are narrowed to this, in so many `groups`."""
    rope: Rope
    window: int
    stride: int = 0
    indexer: Indexer | None = None
    """With one, each of those vectors sums up the stride before its own too."""


@dataclass(frozen=True, slots=True)
class Mlp:
    width: int
    """0 if the layer has none."""
    activation: str
    gated: bool = True
    bias: bool = False
    stored_fused: bool = False
    clamp: tuple[float, float, float] | None = None
    """The slope of its gate, the limit of both halves, and what is added to the half that is no gate."""


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    active: int
    mlp: Mlp
    score: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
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
    stored_alternating: bool = False
    """The checkpoint alternates the gate's rows and the up projection's."""
    latent: int = 0
    """If not 0, the experts work on tokens that are narrowed to this."""
    hashed: bool = False
    """A table gives each token's experts."""
    beside: Mlp | None = None
    """Gemma 4's dense MLP. It and the experts each have norms of their own."""
    shared: Mlp | None = None
    shared_gate: bool = False


Mixer = Attention | LatentAttention | LinearAttention | CompressedAttention


@dataclass(frozen=True, slots=True)
class LayerInput:
    """An embedding of each token for one layer alone, which gates what that layer adds at its end."""

    width: int
    vocabulary: int
    layers: int
    """So many share the table."""
    activation: str


@dataclass(frozen=True, slots=True)
class Streams:
    """A residual of several streams. See the op HcPre."""

    count: int
    rounds: int
    epsilon: float


@dataclass(frozen=True, slots=True)
class Layer:
    mixer: Mixer
    feed_forward: Mlp | Experts
    norms: tuple[str, str, str, str] = ("input_layernorm", "", "post_attention_layernorm", "")
    """The names of those before and after the mixer, and before and after the feed-forward block."""
    residual_gain: float = 1.0
    schemes: tuple[Scheme, ...] = ()
    """Layers that are quantised differently are not equal."""
    norms_sums: bool = False
    """The norm after each block comes after adding the residual, as in BERT."""
    gains: tuple[str, str] = ("", "")
    """The names of learnt gains on the mixer's result and on the feed-forward block's."""
    cross: Attention | None = None
    """Attention to an encoder's result, between the two."""
    own_input: LayerInput | None = None
    scaled: bool = False
    """A learnt number multiplies its whole result."""


@dataclass(frozen=True, slots=True)
class Head:
    kind: Literal["next_token", "sequence", "each_token", "embedding", "none"] = "next_token"
    """A classifier scores a `sequence` or `each_token`. An `embedding` is one token's state, normalised."""
    labels: int = 0
    tied: bool = False
    bias: bool = False
    gain: float = 1.0
    soft_cap: float = 0.0
    pooler: bool = False
    """A sequence is summed up by its first token, through a projection and tanh."""


@dataclass(frozen=True, slots=True)
class Embedding:
    """What follows the table of tokens."""

    token_types: int = 0
    first_position: int = 0
    """The row of learned positions at which a sequence starts."""
    normed: bool = False
    mels: int = 0
    """In place of tokens it takes sound, as so many bands, through two convolutions."""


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
    wide_tower_heads: bool = False
    """A vision tower's heads of between 64 and 128 features are padded to 128."""


@dataclass(frozen=True, eq=False)
class Tower:
    """What turns a picture into tokens for a language model."""

    kind: Literal["qwen2", "qwen3", "gemma3", "internvl"]
    body: Model
    patch: int
    """The pixels along the side of a patch."""
    merge: int
    """So many patches along each side make one token."""
    side: int = 0
    """The pixels of the square to which a picture, or each of its tiles, is resized; 0 if it keeps its shape."""
    most_tiles: int = 1
    pixels: tuple[int, int] = (0, 0)
    """The fewest and the most to which it is scaled, if it keeps its shape."""
    frames: int = 1
    """A patch has so many copies of the picture."""
    window: int = 0
    """In pixels, for the layers that are not among `whole_layers`."""
    whole_layers: tuple[int, ...] = ()
    tapped_layers: tuple[int, ...] = ()
    """Their results go to the language model too."""
    learned_side: int = 0
    """That of a grid of learned positions, which is stretched over the picture."""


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
    embedding: Embedding = Embedding()
    final_norm: str = "norm"
    """Its name, if it has one."""
    keeps_cache: bool = True
    """If not, every step brings whole sequences."""
    prefixes: tuple[str, ...] = ()
    """What its weights' names may start with in the checkpoint, if not what a decoder's do."""
    encoder: Model | None = None
    encoded_tokens: int = 0
    """How many the encoder gives for each sequence."""
    unbuilt_parameters: int = 0
    """Those of a vision tower of a kind that is not built, which take a server's memory all the same."""
    tower: Tower | None = None
    streams: Streams | None = None
    warnings: tuple[str, ...] = ()

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.feed_forward, Experts) for layer in self.layers)

    @property
    def carried(self) -> tuple[int, ...]:
        """The widths of the tensors that go from layer to layer."""
        if self.streams:
            return (self.streams.count * self.hidden,)
        return (self.hidden,) * (1 if self.layers[0].norms_sums or self.layers[0].scaled else 2)

    def stored_name(self, name: str, replacements: int | None = None) -> str:
        dotted = f".{name}."
        for ours, theirs in self.spellings[:replacements]:
            dotted = dotted.replace(f".{ours}.", f".{theirs}.")
        return dotted[1:-1]

    def scheme_of(self, module: str) -> Scheme:
        return self.quantisation.scheme_of(module if module == "lm_head" else f"model.{self.stored_name(module)}")
