"""Every built-in workload, with its parameters. Plain data, so that listing them imports no network."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from workloads.diffusion import DIFFUSION_PARAMETERS, USUAL_JOBS
from workloads.llm.published import CONFIGS, default_parameters


class Workload(NamedTuple):
    description: str
    defaults: Mapping[str, Any]
    family: str
    """Workloads of one family have the same kind of structure."""
    function: str = ""
    """Within this package; it takes a builder, `arguments` and the parameters. Those from configs have none."""
    arguments: tuple[Any, ...] = ()


def _image(description: str, family: str, function: str, *arguments: Any, size: int = 224) -> Workload:
    return Workload(description, {"batch": 1, "image_size": size}, family, function, arguments)


def _operator(function: str, description: str, **defaults: Any) -> Workload:
    return Workload(description, {**defaults, "dtype": "fp16"}, "operator", f"operators.{function}")


def _language_model(name: str) -> Workload:
    description, config = CONFIGS[name]
    defaults = default_parameters(config["num_hidden_layers"], config["dtype"], config["max_position_embeddings"] or 0)
    family = "experts" if "experts" in description else "gpt2" if config["model_type"] == "gpt2" else "llama"
    return Workload(description, defaults, family)


def _pipeline(description: str, denoiser: str) -> Workload:
    return Workload(description, DIFFUSION_PARAMETERS | USUAL_JOBS[denoiser], "diffusion")


_ROWS = {"rows": 4096, "columns": 4096}

WORKLOADS: dict[str, Workload] = {
    "resnet18": _image("ResNet-18", "resnet", "vision.resnet", (2, 2, 2, 2), False),
    "resnet50": _image("ResNet-50 v1.5", "resnet", "vision.resnet", (3, 4, 6, 3), True),
    "mobilenet_v2": _image("MobileNetV2: depthwise convolutions", "mobilenet", "vision.mobilenet_v2"),
    "vgg16": _image("VGG-16: a plain chain with large dense layers", "vgg", "vision.vgg16"),
    "squeezenet": _image("SqueezeNet 1.1: fire modules", "squeezenet", "vision.squeezenet"),
    "googlenet": _image("GoogLeNet (Inception v1): four branches a block", "inception", "vision.googlenet"),
    "unet": _image("U-Net: transposed convolutions and skip connections", "unet", "vision.unet", size=256),
    "bert_base": Workload("BERT-base encoder", {"batch": 1, "seq_len": 128, "layers": 12}, "bert", "encoders.bert"),
    "vit_b_16": Workload("ViT-B/16", {"batch": 1, "image_size": 224, "layers": 12}, "vit", "encoders.vit"),
    **{name: _language_model(name) for name in CONFIGS},
    "flux_dev": _pipeline("FLUX.1-dev: a picture from a text", "FluxTransformer2DModel"),
    "hunyuan_video": _pipeline("HunyuanVideo: a video from a text", "HunyuanVideoTransformer3DModel"),
    "wan2_1_14b": _pipeline("Wan 2.1 14B: a video from a text", "WanTransformer3DModel"),
    "gemm": _operator(
        "gemm",
        "[m, k] times [k, n]",
        m=4096,
        n=4096,
        k=4096,
        batch=1,
        transpose_a=False,
        transpose_b=False,
        constant_b=True,
    ),
    "conv2d": _operator(
        "conv2d", "One convolution", batch=8, channels=64, filters=64, image_size=56, kernel=3, stride=1, groups=1
    ),
    "max_pool": _operator("max_pool", "One max pool", batch=8, channels=64, image_size=112, kernel=3, stride=2),
    "attention": _operator(
        "attention",
        "Fused attention; kv_len and kv_heads of 0 follow seq_len and heads",
        batch=1,
        seq_len=2048,
        kv_len=0,
        heads=32,
        kv_heads=0,
        head_dim=128,
        causal=True,
        page_size=0,
    ),
    "softmax": _operator("softmax", "Softmax along rows", **_ROWS),
    "layer_norm": _operator("layer_norm", "LayerNorm along rows", **_ROWS),
    "rms_norm": _operator("rms_norm", "RMSNorm along rows", **_ROWS),
    "elementwise": _operator("elementwise", "One elementwise op, such as Add or Gelu", op="Add", **_ROWS),
    "reduce": _operator("reduce", "A sum along axis 0 or 1", axis=1, **_ROWS),
    "transpose": _operator("transpose", "A matrix transpose", **_ROWS),
    "gather": _operator("gather", "An embedding look-up", tokens=4096, rows=32000, columns=4096),
    "topk": _operator("topk", "The k largest along axis 0 or 1", k=50, axis=1, rows=16, columns=32000),
    "collective": Workload(
        "One collective among several chips; bytes is the full buffer on each",
        {"op": "all_reduce", "bytes": 2**24, "ranks": 8, "dtype": "fp16"},
        "collective",
        "collective.collective",
    ),
}
