import json

import pytest


@pytest.fixture
def tiny_config(tmp_path):
    """Writes the Hugging Face folder `tiny`."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny" / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 100, **sizes}))
