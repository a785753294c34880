"""Qwen3-Next and Qwen3.5: linear attention in most layers, and gated full attention in the rest."""

from dataclasses import replace

from workloads.llm.blocks import Layer, LinearAttention, Mixer, Model
from workloads.llm.config import Config
from workloads.llm.families.common import Family, attention, listed, mlp
from workloads.llm.families.sparse import qwen_feed_forward, routed
from workloads.llm.published import sizes


def _mixer(config: Config, index: int, stored_by_head: bool = False) -> Mixer:
    kinds = ("linear_attention", "full_attention")
    predicts = index == config.count("num_hidden_layers")
    full = predicts or (index + 1) % config.count("full_attention_interval", 4) == 0
    if listed(config, "layer_types", index, kinds, kinds[full]) == kinds[1]:
        return attention(config, qk_norm="head", gated=True)
    keys, values = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    if values % keys:
        raise config.wrong("linear_num_value_heads", f"a multiple of the {keys} of linear_num_key_heads")
    return LinearAttention(
        keys,
        values,
        config.count("linear_key_head_dim"),
        config.count("linear_value_head_dim"),
        config.count("linear_conv_kernel_dim", least=2),
        config.text("mamba_ssm_dtype", "") == "float32",
        stored_by_head,
    )


def _qwen3_next(config: Config, index: int) -> Layer:
    return Layer(_mixer(config, index, stored_by_head=True), qwen_feed_forward(config, index))


def _qwen3_5(config: Config, index: int) -> Layer:
    return Layer(_mixer(config, index), mlp(config))


def _qwen3_5_moe(config: Config, index: int) -> Layer:
    return Layer(_mixer(config, index), qwen_feed_forward(config, index, renormalise=True))


def _ends(config: Config, model: Model) -> Model:
    return replace(model, norm=replace(model.norm, offset=True))


_HYBRID = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_NEXT = sizes(48, 2048, 16, 2, 5632, 151936, 32768, num_nextn_predict_layers=1) | routed(
    512, 10, 512, shared_expert_intermediate_size=512, norm_topk_prob=True
)
_MOE = sizes(40, 2048, 16, 2, None, 248320, 32768) | routed(256, 8, 512, shared_expert_intermediate_size=512)
_NAMES = {
    "mtp": "mtp.layers.0",
    "layers.0.enorm": "pre_fc_norm_embedding",
    "layers.0.hnorm": "pre_fc_norm_hidden",
    "layers.0.eh_proj": "fc",
    "layers.0.head_norm": "norm",
}

FAMILIES = {
    "qwen3_next": Family(_HYBRID | _NEXT, _qwen3_next, _NAMES, _ends),
    "qwen3_5": Family(_HYBRID | sizes(32, 4096, 16, 4, 12288, 248320, 32768), _qwen3_5, _NAMES, _ends),
    "qwen3_5_moe": Family(_HYBRID | _MOE, _qwen3_5_moe, _NAMES, _ends),
}
