"""Families with blocks of their own, against transformers: whole prompts, steps with a history, and shards."""

import json

import numpy as np
import pytest

import npusim
from tests.workloads.checkpoints import SIZES, logits_of, save_model
from tests.workloads.diffusion_parts import counted
from tests.workloads.reference import carried, run_graph, with_state
from workloads import from_config
from workloads.llm import load_decoder

IDS = np.random.default_rng(0).integers(0, 61, (2, 14))
PLAIN = {"attention_bias": False, "mlp_bias": False, "head_dim": 16}
GEMMA = PLAIN | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA |= {"sliding_window": 4, "global_head_dim": 32, "vocab_size_per_layer_input": 61}
MODELS = {
    "gemma4 with shared keys": (
        "gemma4_text",
        GEMMA | {"hidden_size_per_layer_input": 6, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "nemotron_h": (
        "nemotron_h",
        PLAIN
        | {"hybrid_override_pattern": "MM*EM-", "num_hidden_layers": 6, "mamba_num_heads": 4, "mamba_head_dim": 8}
        | {"n_groups": 2, "ssm_state_size": 6, "n_routed_experts": 4, "moe_intermediate_size": 16}
        | {"moe_shared_expert_intermediate_size": 20, "moe_latent_size": 24, "chunk_size": 4},
    ),
    "minimax_m3": (
        "minimax_m3_vl_text",
        PLAIN
        | {"layer_types": ["full_attention", "indexed_attention", "indexed_attention"], "num_local_experts": 4}
        | {"mlp_layer_types": ["dense", "sparse", "sparse"], "num_experts_per_tok": 2, "dense_intermediate_size": 24}
        | {"shared_intermediate_size": 16, "index_n_heads": 2, "index_head_dim": 16, "index_block_size": 3}
        | {"index_topk_blocks": 2, "swiglu_limit": 1.0, "partial_rotary_factor": 0.5},
    ),
    "deepseek_v4": (
        "deepseek_v4",
        PLAIN
        | {"num_key_value_heads": 1, "compress_ratios": [0, 4, 128], "compress_rate_csa": 2, "compress_rate_hca": 4}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "num_hash_layers": 1, "q_lora_rank": 20, "o_groups": 2}
        | {"o_lora_rank": 8, "index_n_heads": 16, "index_head_dim": 8, "index_topk": 3, "qk_rope_head_dim": 4}
        | {"sliding_window": 4, "swiglu_limit": 1.0},
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_model(folder, *MODELS[request.param])


def prompt_logits(folder, ids, params=(), **layout):
    sizes = dict(params) or {"batch": len(ids), "seq_len": ids.shape[1]}
    return npusim.simulate(npusim.compile(folder, params=sizes | {"top_k": 0}, **layout), {"input_ids": ids}).outputs[
        "logits"
    ]


def test_a_prompt_matches_transformers(saved):
    folder, model = saved
    np.testing.assert_allclose(prompt_logits(folder, IDS), logits_of(model, IDS)[:, -1], atol=1e-4)
    assert load_decoder(folder).parameters == pytest.approx(sum(x.numel() for x in model.parameters()), rel=1e-3)


def test_shards_and_ragged_steps_match_too(saved):
    folder, model = saved
    decoder = load_decoder(folder)
    layout = {"tp": 2, "pp": 1 if decoder.layers[0].own_input else 2, "ep": decoder.has_experts}
    logits = prompt_logits(folder, IDS[:1], {"query_lens": [3, 11]}, **layout)
    np.testing.assert_allclose(logits, [logits_of(model, own)[0, -1] for own in np.split(IDS[:1], [3], 1)], atol=1e-4)


def test_a_decode_reads_what_the_prompt_left(saved):
    folder, model = saved
    prompt = with_state(from_config(folder, {"batch": 2, "seq_len": 11, "top_k": 0}))
    filled = run_graph(
        prompt, {name: np.zeros(x.shape) for name, x in prompt.inputs.items()} | {"input_ids": IDS[:, :11]}
    )
    plan = npusim.compile(folder, params={"phase": "decode", "batch": 2, "kv_len": 12, "top_k": 0})
    state = after_11_tokens(filled, plan.graph) if load_decoder(folder).streams else carried(filled, plan.graph, 11)
    logits = npusim.simulate(plan, state | {"input_ids": IDS[:, 11:12]}).outputs["logits"]
    np.testing.assert_allclose(logits, logits_of(model, IDS)[:, 11], atol=1e-4)


def after_11_tokens(filled, graph):
    """DeepSeek-V4's caches: the last tokens that are still needed, room for the new one, and then the entries."""
    state = {}
    for name, x in ((name, x) for name, x in graph.inputs.items() if x.is_state):
        old, state[name] = filled[name], np.zeros(x.shape)
        if name.startswith("index_cache"):
            state[name][:, : old.shape[1]] = old
        elif name.startswith("kv_cache"):
            state[name][:, :3], state[name][:, 4 : old.shape[1] - 7] = old[:, 8:11], old[:, 11:]
        else:
            state[name][:, :-1] = old[:, 12 - x.shape[1] :]
    return state


def test_it_is_served(saved):
    load = {"num_prompts": 6, "random_input_len": 40, "random_output_len": 5, "max_num_batched_tokens": 64}
    assert npusim.serve(saved[0], tp=2, params={"dtype": "bf16"}, **load)["completed"] == 6


def test_gemma4s_products_are_those_of_transformers(tmp_path):
    torch, model = pytest.importorskip("torch"), save_model(tmp_path, *MODELS["gemma4 with shared keys"])
    _, macs = counted(lambda: model(torch.as_tensor(IDS[:1, :1])))
    assert npusim.simulate(npusim.compile(tmp_path, params={"seq_len": 1})).summary["macs"] == pytest.approx(
        macs, rel=0.01
    )


def test_deepseek_v4_keeps_an_entry_for_each_stride_and_a_window(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"text_config": {"model_type": "deepseek_v4", "num_hidden_layers": 2, "compress_ratios": [4, 128]}})
    )
    assert load_decoder(tmp_path).cache_bytes(1024) == 2 * (256 * (512 + 128) + 8 * 512 + 2 * 128 * 512)


def test_internlm2_is_llama_with_its_projections_packed_by_group(tmp_path):
    torch, storage = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    model = save_model(tmp_path, "llama", {"rope_parameters": None, "attention_bias": False, "mlp_bias": False})
    old = storage.load_file(tmp_path / "model.safetensors")
    new = {"model.tok_embeddings.weight": old["model.embed_tokens.weight"], "output.weight": old["lm_head.weight"]}
    new["model.norm.weight"] = old["model.norm.weight"]
    names = {
        "attention.wo": "self_attn.o_proj",
        "attention_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
    }
    names |= {"feed_forward.w1": "mlp.gate_proj", "feed_forward.w2": "mlp.down_proj", "feed_forward.w3": "mlp.up_proj"}
    for layer in (f"model.layers.{number}" for number in range(3)):
        new |= {f"{layer}.{theirs}.weight": old[f"{layer}.{ours}.weight"] for theirs, ours in names.items()}
        groups = [old[f"{layer}.self_attn.{part}_proj.weight"].reshape(2, -1, 48) for part in "qkv"]
        new[f"{layer}.attention.wqkv.weight"] = torch.cat(groups, 1).reshape(-1, 48)
    storage.save_file({name: x.clone() for name, x in new.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps(SIZES | {"model_type": "internlm2", "bias": False, "dtype": "float32"})
    )
    np.testing.assert_allclose(prompt_logits(tmp_path, IDS, tp=2), logits_of(model, IDS)[:, -1], atol=1e-4)
