"""The loss and the gradients from the simulated chips, against PyTorch's."""

import numpy as np
import pytest

import npusim
from tests.workloads.checkpoints import FAMILIES, save_model

IDS = np.random.default_rng(0).integers(0, 61, (4, 8))
SMALL = {"make_vocab_size_divisible_by": 2}
RING = {"context_parallel_algo": "megatron_cp_algo"}
LAYOUTS = {
    "one chip": {"micro_batch_size": 2},
    "tp": {"tp": 2},
    "dp": {"chips": 2},
    "uneven stages": {"pp": 2, "num_layer_list": "1,3"},
    "interleaved": {"pp": 2, "num_layers_per_virtual_pipeline_stage": 1},
    "dualpipev": {"pp": 2, "schedules_method": "dualpipev"},
    "ulysses": {"cp": 2},
    "ring": {"cp": 2, **RING},
    "duplex ring of four": {"cp": 4, "use_cp_send_recv_overlap": True, "use_fused_ring_attention_update": True, **RING},
    "hybrid": {"cp": 4, "context_parallel_algo": "hybrid_cp_algo", "ulysses_degree_in_cp": 2},
    "fsdp2": {"chips": 2, "use_torch_fsdp2": True},
    "full recomputation": {"recompute_granularity": "full", "tp": 2},
    "light recomputation": {
        "recompute_norm": True,
        "recompute_activation_function": True,
        "recompute_activations": True,
    },
    "unfused": dict.fromkeys(
        ["use_flash_attn", "use_fused_rmsnorm", "use_fused_swiglu", "use_fused_rotary_pos_emb"], False
    ),
}
OF_DENSE = {"tp with whole rows": {"tp": 2, "sequence_parallel": False}, "all at once": {"chips": 8, "tp": 2, "pp": 2}}
OF_EXPERTS = {
    "ep": {"expert_model_parallel_size": 2},
    "ep by gathering": {"chips": 4, "expert_model_parallel_size": 2, "moe_token_dispatcher_type": "allgather"},
    "ep with tp": {"tp": 2, "expert_model_parallel_size": 2},
    "ep over tp": {"tp": 2, "expert_model_parallel_size": 2, "moe_tp_extend_ep": True},
}
CASES = [
    pytest.param(family, options, id=f"{family}, {name}")
    for family, own in {"llama": OF_DENSE, "qwen3_moe": OF_EXPERTS, "deepseek_v3": OF_EXPERTS}.items()
    for name, options in (LAYOUTS | own).items()
]
LINEAR = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")


def reference(folder, family, changes=()):
    """The loss, and the gradients by npusim's names."""
    torch = pytest.importorskip("torch")
    model = save_model(folder, family, changes)
    np.savez(folder / "ids.npz", input_ids=IDS)
    loss = model(torch.as_tensor(IDS), labels=torch.as_tensor(IDS), use_cache=False).loss
    loss.backward()
    gradients = {}
    for name, weight in model.named_parameters():
        if weight.grad is None:
            continue
        name, gradient = name.removeprefix("model.").replace("shared_experts", "shared_expert"), weight.grad.numpy()
        if name.endswith("experts.gate_up_proj"):
            gradients[name.replace("_up", "")], gradients[name.replace("gate_", "")] = np.array_split(gradient, 2, 1)
        else:
            gradients[name] = gradient
    return loss.item(), gradients


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    found = {}

    def of(family):
        if family not in found:
            folder = tmp_path_factory.mktemp(family)
            found[family] = folder, *reference(folder, family, {"num_hidden_layers": 4})
        return found[family]

    return of


@pytest.mark.parametrize(("family", "options"), CASES)
def test_the_loss_and_every_gradient_equal_those_of_pytorch(family, options, references):
    folder, loss, gradients = references(family)
    result = npusim.train(folder, inputs=folder / "ids.npz", **SMALL, **options)
    assert result["loss"] == pytest.approx(loss, rel=1e-4)
    assert result.gradients.keys() == gradients.keys()
    for name, expected in gradients.items():
        np.testing.assert_allclose(
            result.gradients[name], expected, atol=1e-3 * abs(expected).max() + 1e-7, err_msg=name
        )


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in LINEAR])
def test_every_family_trains(family, tmp_path):
    loss, gradients = reference(tmp_path, family)
    result = npusim.train(tmp_path, inputs=tmp_path / "ids.npz", micro_batch_size=4, **SMALL)
    assert result["loss"] == pytest.approx(loss, rel=1e-4)
    assert result["grad_norm"] == pytest.approx(np.sqrt(sum((own**2).sum() for own in gradients.values())), rel=1e-3)
    assert not result["random_weights"]


def test_an_op_without_a_gradient_rule_is_named():
    with pytest.raises(npusim.Error, match="GatedDeltaRule"):
        npusim.train("qwen3_next_80b_a3b", chips=64)
