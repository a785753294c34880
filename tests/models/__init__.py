"""Small random-weight PyTorch models of the kinds that users bring. `build(name)` gives a module and its inputs."""

import torch

from tests.models.convolutional import UNet, Yolo
from tests.models.transformers import GPT2, Llama, ViT, Whisper

MODELS = {
    "gpt2": lambda: (GPT2(), (torch.randint(0, 100, (2, 12)),)),
    "vit": lambda: (ViT(), (torch.randn(2, 3, 32, 32),)),
    "llama": lambda: (Llama(), (torch.randint(0, 100, (2, 12)),)),
    "whisper": lambda: (Whisper(), (torch.randn(1, 20, 48), torch.randint(0, 100, (1, 6)))),
    "unet": lambda: (UNet(), (torch.randn(1, 3, 32, 32),)),
    "yolo": lambda: (Yolo(), (torch.randn(1, 3, 64, 64),)),
}


def build(name):
    """A module in eval mode with one output, and a tuple of example inputs. Both are the same on every call."""
    torch.manual_seed(0)
    module, inputs = MODELS[name]()
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.uniform_(-0.2, 0.2)
            layer.running_var.uniform_(0.2, 0.6)
        if "Norm" in type(layer).__name__:
            for name, parameter in layer.named_parameters():
                parameter.data.uniform_(*((0.8, 1.2) if name == "weight" else (-0.2, 0.2)))
    return module.eval(), inputs
