import json

import pytest

SIZES = {"vocab_size": 2048, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 8}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 1024}


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    (path := tmp_path_factory.mktemp("models") / "dense.json").write_text(
        json.dumps({"model_type": "llama", **SIZES, **HEADS})
    )
    return path


@pytest.fixture(scope="session")
def experts(tmp_path_factory):
    own = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    (path := tmp_path_factory.mktemp("models") / "experts.json").write_text(json.dumps(own | SIZES | HEADS))
    return path
