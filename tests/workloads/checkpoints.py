"""Tiny random models of every family, saved by transformers, whose answers are the reference."""

import copy

import pytest

SIZES = {
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 61,
    "max_position_embeddings": 64,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "attention_bias": True,  # some families have no such keys, and take no notice
    "mlp_bias": True,
}
HEAD = {"head_dim": 16}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GROUPED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8}
LATENT = GROUPED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
INDEXER = {"index_topk": 4, "index_n_heads": 16, "index_head_dim": 16}
LINEAR = HEAD | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 3,
    "full_attention_interval": 2,
}
SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 20}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2], "long_factor": [2.0, 3.0, 4.0]}

FAMILIES = {
    "llama": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    "mistral": {"sliding_window": 4},
    "ministral3": HEAD
    | {"rope_parameters": YARN | {"original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.3}},
    "mixtral": LOCAL_EXPERTS,
    "qwen2": SLIDING | {"tie_word_embeddings": True},
    "qwen2_moe": SHARED | SLIDING | {"mlp_only_layers": [1]},
    "qwen3": HEAD | {"rope_parameters": YARN},
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True},
    "phi3": {"original_max_position_embeddings": 4, "partial_rotary_factor": 0.5, "rope_parameters": LONGROPE},
    "gpt2": {"num_key_value_heads": 4, "n_inner": 40, "scale_attn_by_inverse_layer_idx": True},
    "deepseek_v2": LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | INDEXER,
    "glm_moe_dsa": LATENT | INDEXER | {"index_topk_pattern": "FSF"},
    "glm4_moe_lite": LATENT,
    "glm4": HEAD,
    "glm4_moe": HEAD | GROUPED | {"use_qk_norm": True},
    "qwen3_next": LINEAR | SHARED,
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | SHARED,
    "gemma2": HEAD | {"sliding_window": 4, "query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0},
    "gemma3_text": HEAD
    | {"sliding_window": 4, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gpt_oss": HEAD | LOCAL_EXPERTS | {"sliding_window": 4, "swiglu_limit": 1.0},
    "llama4_text": HEAD
    | LOCAL_EXPERTS
    | {"intermediate_size_mlp": 56, "interleave_moe_layer_step": 2, "no_rope_layer_interval": 2}
    | {"attention_chunk_size": 4, "floor_scale": 3},
    "minimax_m2": HEAD | LOCAL_EXPERTS | {"rotary_dim": 8},
    "ernie4_5": HEAD | {"use_bias": True},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 24},
    "hunyuan_v1_dense": HEAD | {"rope_parameters": {"rope_type": "dynamic", "alpha": 100.0, "factor": 1.0}},
    "seed_oss": HEAD,
    "olmo2": {},
    "granite": {
        "embedding_multiplier": 3.0,
        "logits_scaling": 2.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.2,
    },
    "smollm3": SLIDING | {"no_rope_layer_interval": 2},
}


def save_model(folder, family, changes=(), kind="AutoModelForCausalLM", **saving):
    """Every weight is random, norms and biases too, and large enough for a mistake to show."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    transformers.logging.disable_progress_bar()
    keys = copy.deepcopy(SIZES | FAMILIES.get(family, {}) | dict(changes))
    if family == "gpt2":
        del keys["intermediate_size"]
    config = transformers.AutoConfig.for_model(family, **keys)
    model = getattr(transformers, kind).from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(0.2 * torch.randn_like(tensor))
            else:  # a table of each token's experts
                tensor.copy_(torch.rand(len(tensor), config.num_local_experts).argsort(1)[:, : tensor.shape[1]])
    model.save_pretrained(folder, **saving)
    return model


def logits_of(model, ids):
    """[batch, tokens, vocabulary]"""
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return model(torch.as_tensor(ids)).logits.numpy()
