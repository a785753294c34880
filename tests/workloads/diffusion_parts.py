"""Tiny random parts of pipelines, saved by diffusers, whose answers are the reference."""

import numpy as np
import pytest

HEADS = {"num_attention_heads": 4, "attention_head_dim": 12}
ROPE = [4, 4, 4]
DENOISERS = {
    "FluxTransformer2DModel": HEADS
    | {"in_channels": 8, "num_layers": 2, "num_single_layers": 2, "joint_attention_dim": 10}
    | {"pooled_projection_dim": 6, "guidance_embeds": True, "axes_dims_rope": ROPE},
    "QwenImageTransformer2DModel": HEADS
    | {"in_channels": 8, "out_channels": 2, "num_layers": 2, "joint_attention_dim": 10, "axes_dims_rope": ROPE},
    "SD3Transformer2DModel": HEADS
    | {"in_channels": 3, "out_channels": 3, "num_layers": 3, "joint_attention_dim": 10, "caption_projection_dim": 48}
    | {"pooled_projection_dim": 6, "pos_embed_max_size": 8, "sample_size": 8}
    | {"qk_norm": "rms_norm", "dual_attention_layers": [0]},
    "HunyuanVideoTransformer3DModel": HEADS
    | {"in_channels": 3, "out_channels": 3, "num_layers": 1, "num_single_layers": 2, "num_refiner_layers": 1}
    | {"text_embed_dim": 10, "pooled_projection_dim": 6, "rope_axes_dim": ROPE},
    "WanTransformer3DModel": HEADS
    | {"in_channels": 3, "out_channels": 3, "num_layers": 2, "text_dim": 10, "freq_dim": 16, "ffn_dim": 40},
}
GROUPED = {"latent_channels": 3, "layers_per_block": 1, "norm_num_groups": 2}
WAN = {"base_dim": 4, "z_dim": 3, "dim_mult": [1, 2, 2, 4], "num_res_blocks": 1}
DECODERS = {
    "AutoencoderKL": GROUPED
    | {"block_out_channels": [4, 8, 8], "down_block_types": ["DownEncoderBlock2D"] * 3}
    | {"up_block_types": ["UpDecoderBlock2D"] * 3},
    "AutoencoderKLHunyuanVideo": GROUPED | {"block_out_channels": [4, 8, 8, 8]},
    "AutoencoderKLWan": WAN,
    "AutoencoderKLQwenImage": WAN,
}


def save_part(folder, kind, changes=()):
    """Every weight is random, norms and biases too."""
    torch, diffusers = pytest.importorskip("torch"), pytest.importorskip("diffusers")
    torch.manual_seed(0)
    model = getattr(diffusers, kind)(**(DENOISERS | DECODERS).get(kind, {}) | dict(changes)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return model


def counted(function):
    """Its result, and its multiply-accumulates as PyTorch counts them."""
    torch = pytest.importorskip("torch")
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        return function(), counter.get_total_flops() / 2


def denoised(model, inputs, rows, columns):
    """`rows` and `columns` count a packed picture's tokens."""
    torch = pytest.importorskip("torch")
    given = {name: torch.as_tensor(array) for name, array in inputs.items()}
    (batch, words, _), kind = inputs["encoder_hidden_states"].shape, type(model).__name__
    if kind.startswith("Flux"):
        places = np.indices((1, rows, columns), np.float32).reshape(3, -1).T
        given |= {"img_ids": torch.as_tensor(places), "txt_ids": torch.zeros(words, 3)}
    elif kind.startswith("Qwen"):
        given["img_shapes"] = [[(1, rows, columns)]] * batch
    elif kind.startswith("Hunyuan"):
        given["encoder_attention_mask"] = torch.ones(batch, words, dtype=torch.bool)
    return counted(lambda: model(**given)[0].numpy())
