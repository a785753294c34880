"""Models that make pictures and video, from a diffusers folder."""

from pathlib import Path
from typing import Any

DIFFUSION_PARAMETERS: dict[str, Any] = {
    "height": 1024,
    "width": 1024,
    "frames": 1,
    "batch": 1,
    "text_len": 77,
    "steps": 50,
    "guidance": True,
    "skipped_share": 0.0,
    "dtype": "bf16",
    "quant": "auto",
    "stages": "all",
    "tiled_vae": False,
    "parallel_vae": False,
    "pad_heads": False,
}
USUAL_JOBS: dict[str, dict[str, Any]] = {
    "FluxTransformer2DModel": {"text_len": 512, "steps": 28, "guidance": False},
    "QwenImageTransformer2DModel": {"text_len": 512},
    "SD3Transformer2DModel": {"text_len": 333, "steps": 28, "dtype": "fp16"},
    "HunyuanVideoTransformer3DModel": {
        "height": 720,
        "width": 1280,
        "frames": 129,
        "text_len": 256,
        "guidance": False,
        "tiled_vae": True,
    },
    "WanTransformer3DModel": {"height": 480, "width": 832, "frames": 81, "text_len": 512},
}
"""By the denoiser's class, the parameters whose defaults differ."""
PUBLISHED = Path(__file__).with_name("published")
"""A folder for each built-in pipeline. Its configs hold the sizes that differ from their classes' defaults."""
