"""Nemotron-H, each of whose layers is one block. Here a layer is a mixer, with the MLP or experts that follow it."""

from dataclasses import replace

from compiler.errors import UnsupportedError
from workloads.llm.blocks import Experts, Layer, LinearAttention, Mixer, Mlp, Model
from workloads.llm.config import Config
from workloads.llm.families.common import Family, activation, attention, experts
from workloads.llm.published import sizes

_KINDS = {
    "m": "mamba",
    "linear_attention": "mamba",
    "*": "attention",
    "full_attention": "attention",
    "-": "mlp",
    "e": "moe",
}
_MIXERS = ("mamba", "attention")


def _blocks(config: Config) -> list[str]:
    key = "layers_block_type" if "layers_block_type" in config.values else "hybrid_override_pattern"
    blocks = [_KINDS.get(kind, kind) for kind in (config.items(key) if key[0] == "l" else config.text(key))]
    if set(blocks) - set(_KINDS.values()):
        raise config.wrong(key, "a list of Mamba, attention, MLP and expert layers")
    if any(before not in _MIXERS and own not in _MIXERS for before, own in zip(["", *blocks], blocks)):
        raise UnsupportedError(
            f"{config.source} has an MLP that follows no Mamba or attention, which npusim cannot build."
        )
    return blocks


def _starts(config: Config) -> list[int]:
    return [number for number, kind in enumerate(_blocks(config)) if kind in _MIXERS]


def _mixer(config: Config, kind: str) -> Mixer:
    if kind == "attention":
        return attention(config, rope=None)
    if config.flag("use_bias") or not config.flag("use_conv_bias", True):
        raise UnsupportedError(f"{config.source}: npusim builds Mamba with a bias in its convolution alone.")
    groups, heads = config.count("n_groups"), config.count("mamba_num_heads")
    if heads % groups:
        raise config.wrong("n_groups", f"a divisor of mamba_num_heads, {heads}")
    widths = config.count("ssm_state_size"), config.count("mamba_head_dim"), config.count("conv_kernel", least=2)
    return LinearAttention(
        groups, heads, *widths, wide_state=config.text("mamba_ssm_cache_dtype") == "float32", mamba=True
    )


def _feed_forward(config: Config, kind: str) -> Mlp | Experts:
    def mlp(key: str) -> Mlp:
        return Mlp(config.count(key), activation(config, "mlp_hidden_act"), gated=False, bias=config.flag("mlp_bias"))

    if kind != "moe":
        return mlp("intermediate_size") if kind == "mlp" else Mlp(0, "")
    return experts(
        config,
        mlp=replace(mlp("moe_intermediate_size"), bias=False),
        shared=mlp("moe_shared_expert_intermediate_size"),
        latent=config.optional("moe_latent_size"),
        score="sigmoid",
        choice_bias=True,
        scale=config.number("routed_scaling_factor", 1),
        groups=config.count("n_group", 1),
        kept_groups=config.count("topk_group", 1),
    )


def _layer(config: Config, index: int) -> Layer:
    mixer, following = [*_blocks(config), ""][_starts(config)[index] :][:2]
    return Layer(_mixer(config, mixer), _feed_forward(config, following))


def _ends(config: Config, model: Model) -> Model:
    names = {"embed_tokens": "embeddings", "shared_expert": "shared_experts"}
    for index, start in enumerate(_starts(config)):
        mixer = "linear_attn" if isinstance(model.layers[index].mixer, LinearAttention) else "self_attn"
        for number, (norm, block) in enumerate(
            (("input_layernorm", mixer), ("post_attention_layernorm", "mlp")), start
        ):
            names |= {
                f"layers.{index}.{norm}": f"layers.{number}.norm",
                f"layers.{index}.{block}": f"layers.{number}.mixer",
            }
    return replace(model, spellings=tuple(names.items()), final_norm="norm_f", prefixes=("backbone.", ""))


_DEFAULTS = sizes(None, 4096, 32, 8, 21504, 131072, 4096, head_dim=128, rms_norm_eps=1e-5, mlp_hidden_act="relu2")
_DEFAULTS |= {"ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4}
_DEFAULTS |= {"num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True, "mamba_ssm_cache_dtype": "float32"}
_DEFAULTS |= {
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "hybrid_override_pattern": "ME*-",
}
_KEYS = {"head_dim": "attention_head_dim", "n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv"}

FAMILIES = {
    "nemotron_h": Family(_DEFAULTS, _layer, {}, _ends, _KEYS, count=lambda config: len(_starts(config)), drafts=False)
}
