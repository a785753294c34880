"""DeepSeek's families, and those built on them: latent attention, with or without a sparse indexer."""

from dataclasses import replace

from compiler.errors import ModelError
from workloads.llm.blocks import Indexer, LatentAttention, Layer
from workloads.llm.config import Config
from workloads.llm.families.common import Family, listed
from workloads.llm.families.rope import read_rope, rope_section, yarn_gain
from workloads.llm.families.sparse import DEEPSEEK_NAMES, deepseek_feed_forward, routed
from workloads.llm.published import sizes


def _latent(config: Config) -> LatentAttention:
    rotary, plain = config.count("qk_rope_head_dim"), config.count("qk_nope_head_dim")
    rope = read_rope(config, rotary, config.flag("rope_interleave", True))
    if not rope or rope.width != rotary:
        raise config.wrong("qk_rope_head_dim", "even, with no partial_rotary_factor")
    scale = (plain + rotary) ** -0.5 * yarn_gain(rope.factor, rope_section(config).number("mscale_all_dim", 0)) ** 2
    return LatentAttention(
        config.count("num_attention_heads"),
        config.optional("q_lora_rank"),
        config.count("kv_lora_rank"),
        plain,
        config.count("v_head_dim"),
        rope,
        scale,
        config.flag("attention_bias"),
    )


def _deepseek_v2(config: Config, index: int) -> Layer:
    greedy = config.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") == "greedy"
    gating = {"score": "softmax", "choice_bias": False, "renormalise": False, "group_best": 1}
    gating |= {"groups": 1, "kept_groups": 1} if greedy else {}
    feed_forward = deepseek_feed_forward(config, index, config.flag("mlp_bias"), **gating)
    return Layer(_latent(config), feed_forward)


def _deepseek_v3(config: Config, index: int) -> Layer:
    return Layer(_latent(config), deepseek_feed_forward(config, index))


def _deepseek_v32(config: Config, index: int, interleaved: bool = False, borrowed: bool = False) -> Layer:
    mixer = _latent(config)
    config.count("q_lora_rank")  # the indexer's queries come from it
    width = config.count("index_head_dim", least=mixer.rope.width)
    rope = replace(mixer.rope, interleaved=interleaved)
    indexer = Indexer(config.count("index_n_heads"), width, config.count("index_topk"), rope, borrowed)
    return Layer(replace(mixer, indexer=indexer), deepseek_feed_forward(config, index))


def _glm_moe_dsa(config: Config, index: int) -> Layer:
    """Some layers may reuse an earlier layer's choice of keys. The predictor makes its own."""
    after = index + 1 - config.count("index_skip_topk_offset", 2, least=0)
    kind = "shared" if max(after, 0) % (config.optional("index_topk_freq") or 1) else "full"
    if pattern := config.get("index_topk_pattern", ""):
        entries = (
            [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
            if isinstance(pattern, str)
            else pattern
        )
        spelt_out = Config(config.values | {"index_topk_pattern": entries}, config.source, config.defaults)
        kind = listed(spelt_out, "index_topk_pattern", index, ("full", "shared"), kind)
    borrowed = listed(config, "indexer_types", index, ("full", "shared"), kind) == "shared"
    if borrowed and index == 0:
        raise ModelError(f"{config.source}: by 'indexer_types', layer 0 shares an indexer, but none comes before it.")
    return _deepseek_v32(config, index, True, borrowed and index < config.count("num_hidden_layers"))


_HEADS = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V2 = sizes(32, 4096, 32, None, 11008, 102400, 2048) | _HEADS | routed(64, None, 1407, n_shared_experts=2)
_V3 = (
    sizes(61, 7168, 128, 128, 18432, 129280, 4096, first_k_dense_replace=3, num_nextn_predict_layers=1)
    | _HEADS
    | routed(256, 8, 2048, n_shared_experts=1, n_group=8, topk_group=4, routed_scaling_factor=2.5, norm_topk_prob=True)
)
_V32 = _V3 | {"max_position_embeddings": 163840, "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
_GLM5 = (
    _V32
    | sizes(78, 6144, 64, 64, 12288, 154880, 202752, rms_norm_eps=1e-5, n_group=1, topk_group=1, index_n_heads=32)
    | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
)
_GLM_LITE = (
    _GLM5
    | sizes(47, 2048, 20, 20, 10240, 154880, 202752, q_lora_rank=768, first_k_dense_replace=1)
    | routed(64, 4, 1536, routed_scaling_factor=1.8)
)

FAMILIES = {
    "deepseek_v2": Family(_V2, _deepseek_v2, DEEPSEEK_NAMES),
    "deepseek_v3": Family(_V3, _deepseek_v3, DEEPSEEK_NAMES),
    "kimi_k2": Family(_V3, _deepseek_v3, DEEPSEEK_NAMES),
    "kimi_k25": Family(_V3, _deepseek_v3, DEEPSEEK_NAMES),
    "glm4_moe_lite": Family(_GLM_LITE, _deepseek_v3, DEEPSEEK_NAMES),
    "deepseek_v32": Family(_V32, _deepseek_v32, DEEPSEEK_NAMES),
    "glm_moe_dsa": Family(_GLM5, _glm_moe_dsa, DEEPSEEK_NAMES),
}
