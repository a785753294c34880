import numpy as np
import pytest

import npusim
import workloads
from tests.workloads.checkpoints import FAMILIES, logits_of, save_model
from tests.workloads.reference import carried, run_graph, with_state
from workloads.llm import load_decoder

IDS = np.random.default_rng(0).integers(0, 61, (2, 8))


def zeros(graph):
    return {name: np.zeros(tensor.shape) for name, tensor in graph.inputs.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(family, tmp_path):
    model = save_model(tmp_path, family)
    expected, decoder = logits_of(model, IDS), load_decoder(tmp_path)
    assert decoder.parameters == pytest.approx(sum(weight.numel() for weight in model.parameters()), rel=1e-3)

    prompt = with_state(workloads.from_config(tmp_path, {"batch": 2, "seq_len": 7, "top_k": 0}))
    filled = run_graph(prompt, zeros(prompt) | {"input_ids": IDS[:, :7]})
    np.testing.assert_allclose(filled["logits"], expected[:, 6], atol=1e-4)

    plan = npusim.compile(tmp_path, params={"phase": "decode", "batch": 2, "kv_len": 8, "top_k": 0})
    result = npusim.simulate(plan, carried(filled, plan.graph, 7) | {"input_ids": IDS[:, 7:]})
    np.testing.assert_allclose(result.outputs["logits"], expected[:, 7], atol=1e-4)
    assert not {"TensorMove", "Assign"} & set(result.kernels.type)
    assert not plan.warnings
    held = sum(plan.graph.inputs[name].nbytes for name in plan.graph.metadata["state"])
    assert held == 2 * (decoder.cache_bytes(8) + decoder.state_bytes())
