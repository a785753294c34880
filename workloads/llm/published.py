"""The shapes of published models, in the keys of their Hugging Face `config.json`."""

from typing import Any


def _config(model_type: str, dtype: str, *sizes: int, **others: Any) -> dict[str, Any]:
    keys = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size"
    return {"model_type": model_type, "dtype": dtype, **dict(zip(keys.split(), sizes)), **others}


_LLAMA3 = {"rope_theta": 5e5}
_QWEN = {"rope_theta": 1e6, "rms_norm_eps": 1e-6, "head_dim": 128}

CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("GPT-2, 124M", _config("gpt2", "fp16", 12, 768, 12, 12, 3072, 50257, max_position_embeddings=1024)),
    "llama2_7b": ("Llama 2 7B", _config("llama", "fp16", 32, 4096, 32, 32, 11008, 32000)),
    "llama2_13b": ("Llama 2 13B", _config("llama", "fp16", 40, 5120, 40, 40, 13824, 32000)),
    "llama3_8b": ("Llama 3 8B", _config("llama", "bf16", 32, 4096, 32, 8, 14336, 128256, **_LLAMA3)),
    "llama3_70b": ("Llama 3 70B", _config("llama", "bf16", 80, 8192, 64, 8, 28672, 128256, **_LLAMA3)),
    "llama3_2_1b": (
        "Llama 3.2 1B",
        _config("llama", "bf16", 16, 2048, 32, 8, 8192, 128256, tie_word_embeddings=True, **_LLAMA3),
    ),
    "mistral_7b": (
        "Mistral 7B v0.1: sliding-window attention",
        _config("mistral", "bf16", 32, 4096, 32, 8, 14336, 32000, sliding_window=4096),
    ),
    "mixtral_8x7b": (
        "Mixtral 8x7B: 2 of 8 experts",
        _config("mixtral", "bf16", 32, 4096, 32, 8, 14336, 32000, num_experts=8, num_experts_per_tok=2, rope_theta=1e6),
    ),
    "qwen2_5_7b": ("Qwen2.5 7B", _config("qwen2", "bf16", 28, 3584, 28, 4, 18944, 152064, **_QWEN)),
    "qwen3_0_6b": (
        "Qwen3 0.6B",
        _config("qwen3", "bf16", 28, 1024, 16, 8, 3072, 151936, tie_word_embeddings=True, **_QWEN),
    ),
    "qwen3_8b": ("Qwen3 8B", _config("qwen3", "bf16", 36, 4096, 32, 8, 12288, 151936, **_QWEN)),
    "qwen3_32b": ("Qwen3 32B", _config("qwen3", "bf16", 64, 5120, 64, 8, 25600, 151936, **_QWEN)),
    "qwen3_30b_a3b": (
        "Qwen3 30B-A3B: 8 of 128 experts",
        _config("qwen3_moe", "bf16", 48, 2048, 32, 4, 6144, 151936, **_QWEN)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    ),
}


def default_parameters(layers: int, dtype: str, positions: int = 0, quant: str = "none") -> dict[str, Any]:
    """`positions` is the longest sequence that the model takes, or 0 if that is open."""
    return {
        "phase": "prefill",
        "batch": 1,
        "seq_len": min(2048, positions or 2048),
        "kv_len": 0,
        "quant": quant,
        "dtype": dtype,
        "layers": layers,
        "page_size": 128,
        "top_k": 50,
    }
