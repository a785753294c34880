import json

import pytest

SIZES = {
    "model_type": "qwen3",
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 512,
    "vocab_size": 1024,
    "max_position_embeddings": 32768,
    "dtype": "bf16",
}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Its timers are remembered, so all tests share one set of simulated kernels."""
    path = tmp_path_factory.mktemp("models") / "tiny.json"
    path.write_text(json.dumps(SIZES))
    return str(path)


@pytest.fixture(scope="session")
def tiny_experts(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "experts.json"
    path.write_text(json.dumps(SIZES | EXPERTS))
    return str(path)


@pytest.fixture(scope="session")
def tiny_linear(tmp_path_factory):
    """Three layers of linear attention, and one of full attention."""
    heads = {f"linear_num_{kind}_heads": 4 for kind in ("key", "value")}
    path = tmp_path_factory.mktemp("models") / "linear.json"
    path.write_text(json.dumps(SIZES | heads | {"model_type": "qwen3_5_text", "full_attention_interval": 4}))
    return str(path)
