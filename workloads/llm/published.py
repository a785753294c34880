"""The shapes of published models, in the keys of their Hugging Face `config.json`."""

from itertools import zip_longest
from typing import Any

_SIZE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
)


def sizes(*values: int | None, **others: Any) -> dict[str, Any]:
    """Layers, hidden size, heads, KV heads, MLP width, vocabulary and positions. Those left out are null."""
    return dict(zip_longest(_SIZE_KEYS, values)) | others


def _config(model_type: str, dtype: str, *values: int | None, **others: Any) -> dict[str, Any]:
    """Keys that are left out take the family's defaults."""
    return {"model_type": model_type, "dtype": dtype} | sizes(*values, **others)


def _experts(count: int, active: int, width: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width, "norm_topk_prob": True}


def _yarn(factor: int, gain: float = 1) -> dict[str, Any]:
    scaling = {"factor": factor, "original_max_position_embeddings": 4096, "mscale": gain, "mscale_all_dim": gain}
    return {"rope_scaling": {"type": "yarn", **scaling}}


_LLAMA3 = {"rope_theta": 5e5, "rms_norm_eps": 1e-5}
_QWEN = {"rope_theta": 1e6, "head_dim": 128}
_QWEN3_5 = {"rope_theta": 1e7, "num_nextn_predict_layers": 1, "mamba_ssm_dtype": "float32"}

CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("GPT-2, 124M", _config("gpt2", "fp16", 12, 768, 12, 12, 3072, 50257, max_position_embeddings=1024)),
    "llama2_7b": ("Llama 2 7B", _config("llama", "fp16", 32, 4096, 32, 32, 11008, 32000, 4096, rms_norm_eps=1e-5)),
    "llama2_13b": ("Llama 2 13B", _config("llama", "fp16", 40, 5120, 40, 40, 13824, 32000, 4096, rms_norm_eps=1e-5)),
    "llama3_8b": ("Llama 3 8B", _config("llama", "bf16", 32, 4096, 32, 8, 14336, 128256, 8192, **_LLAMA3)),
    "llama3_70b": ("Llama 3 70B", _config("llama", "bf16", 80, 8192, 64, 8, 28672, 128256, 8192, **_LLAMA3)),
    "llama3_2_1b": (
        "Llama 3.2 1B",
        _config("llama", "bf16", 16, 2048, 32, 8, 8192, 128256, 131072, tie_word_embeddings=True, **_LLAMA3),
    ),
    "mistral_7b": (
        "Mistral 7B v0.1: sliding-window attention",
        _config("mistral", "bf16", 32, 4096, 32, 8, 14336, 32000, 32768, rms_norm_eps=1e-5),
    ),
    "mixtral_8x7b": (
        "Mixtral 8x7B: 2 of 8 experts",
        _config(
            "mixtral",
            "bf16",
            32,
            4096,
            32,
            8,
            14336,
            32000,
            32768,
            num_experts=8,
            num_experts_per_tok=2,
            rope_theta=1e6,
        ),
    ),
    "qwen2_5_7b": ("Qwen2.5 7B", _config("qwen2", "bf16", 28, 3584, 28, 4, 18944, 152064, 32768, **_QWEN)),
    "qwen3_0_6b": (
        "Qwen3 0.6B",
        _config("qwen3", "bf16", 28, 1024, 16, 8, 3072, 151936, 40960, tie_word_embeddings=True, **_QWEN),
    ),
    "qwen3_8b": ("Qwen3 8B", _config("qwen3", "bf16", 36, 4096, 32, 8, 12288, 151936, 40960, **_QWEN)),
    "qwen3_32b": ("Qwen3 32B", _config("qwen3", "bf16", 64, 5120, 64, 8, 25600, 151936, 40960, **_QWEN)),
    "qwen3_30b_a3b": (
        "Qwen3 30B-A3B: 8 of 128 experts",
        _config("qwen3_moe", "bf16", 48, 2048, 32, 4, 6144, 151936, 40960, **_QWEN, **_experts(128, 8, 768)),
    ),
    "qwen3_235b_a22b": (
        "Qwen3 235B-A22B: 8 of 128 experts",
        _config("qwen3_moe", "bf16", 94, 4096, 64, 4, 12288, 151936, 40960, **_QWEN, **_experts(128, 8, 1536)),
    ),
    "qwen3_next_80b_a3b": (
        "Qwen3-Next 80B-A3B: linear attention, 10 of 512 experts",
        _config("qwen3_next", "bf16", 48, 2048, 16, 2, 5120, 151936, 262144, rope_theta=1e7),
    ),
    "qwen3_5_27b": (
        "Qwen3.5 27B: linear attention",
        _config("qwen3_5", "bf16", 64, 5120, 24, 4, 17408, 248320, 262144, linear_num_value_heads=48, **_QWEN3_5),
    ),
    "qwen3_5_397b_a17b": (
        "Qwen3.5 397B-A17B: linear attention, 10 of 512 experts",
        _config("qwen3_5_moe", "bf16", 60, 4096, 32, 2, None, 248320, 262144, linear_num_value_heads=64, **_QWEN3_5)
        | _experts(512, 10, 1024)
        | {"shared_expert_intermediate_size": 1024},
    ),
    "deepseek_v2_lite": (
        "DeepSeek-V2-Lite 16B: latent attention, 6 of 64 experts",
        _config("deepseek_v2", "bf16", 27, 2048, 16, 16, 10944, 102400, 163840, q_lora_rank=None, **_yarn(40, 0.707))
        | {"num_experts_per_tok": 6, "moe_intermediate_size": 1408, "first_k_dense_replace": 1},
    ),
    "deepseek_v3": (
        "DeepSeek-V3 and R1, 671B: latent attention, 8 of 256 experts",
        _config("deepseek_v3", "bf16", 61, 7168, 128, 128, 18432, 129280, 163840, **_yarn(40)),
    ),
    "deepseek_v3_2": (
        "DeepSeek-V3.2: sparse latent attention, 8 of 256 experts",
        _config("deepseek_v32", "bf16", 61, 7168, 128, 128, 18432, 129280, 163840, **_yarn(40)),
    ),
    "kimi_k2": (
        "Kimi K2, 1T: latent attention, 8 of 384 experts",
        _config("kimi_k2", "bf16", 61, 7168, 64, 64, 18432, 163840, 131072, rope_theta=5e4, **_yarn(32))
        | _experts(384, 8, 2048)
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0},
    ),
    "glm4_5": (
        "GLM-4.5 to 4.7, 355B: 8 of 160 experts",
        _config("glm4_moe", "bf16", 92, 5120, 96, 8, 12288, 151552, 131072, **_QWEN, **_experts(160, 8, 1536))
        | {"first_k_dense_replace": 3, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    ),
    "glm5": (
        "GLM-5, 744B: sparse latent attention, 8 of 256 experts",
        _config("glm_moe_dsa", "bf16", 78, 6144, 64, 64, 12288, 154880, 202752, rope_theta=1e6),
    ),
    "gemma3_27b": (
        "Gemma 3 27B: five sliding layers to one full",
        _config("gemma3", "bf16", 62, 5376, 32, 16, 21504, 262208, 131072, head_dim=128, sliding_window=1024)
        | {"query_pre_attn_scalar": 168, "rope_scaling": {"rope_type": "linear", "factor": 8}},
    ),
    "gpt_oss_20b": (
        "gpt-oss 20B: attention sinks, 4 of 32 experts",
        _config("gpt_oss", "bf16", 24, 2880, 64, 8, 2880, 201088, 131072, num_experts=32),
    ),
    "gpt_oss_120b": (
        "gpt-oss 120B: attention sinks, 4 of 128 experts",
        _config("gpt_oss", "bf16", 36, 2880, 64, 8, 2880, 201088, 131072),
    ),
    "llama4_scout": (
        "Llama 4 Scout, 109B: chunked attention, 1 of 16 experts",
        _config("llama4", "bf16", 48, 5120, 40, 8, 8192, 202048, 10485760),
    ),
    "minimax_m2": (
        "MiniMax-M2, 230B: 8 of 256 experts",
        _config("minimax_m2", "bf16", 62, 3072, 48, 8, 1536, 200064, 196608, rotary_dim=64),
    ),
}

STEP_PARAMETERS = ("phase", "batch", "seq_len", "kv_len", "query_lens", "kv_lens", "draft_tokens")


def default_parameters(layers: int, dtype: str, positions: int = 0) -> dict[str, Any]:
    """`positions` is the longest sequence that the model takes, or 0 if that is open."""
    return {
        "phase": "prefill",
        "batch": 1,
        "seq_len": min(2048, positions or 2048),
        "kv_len": 0,
        "query_lens": (),
        "kv_lens": (),
        "draft_tokens": 0,
        "quant": "auto",
        "kv_quant": "auto",
        "dtype": dtype,
        "layers": layers,
        "page_size": 128,
        "top_k": 50,
        "expert_skew": 0.0,
    }


STAGE_PARAMETERS = {"images": 0, "image_size": "", "output_len": 0, "stages": "all"}
"""Those of a model with a vision tower or an encoder before its decoder."""
