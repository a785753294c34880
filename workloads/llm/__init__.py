"""Decoder-only language models, from a built-in name, a Hugging Face configuration or a checkpoint.

Names are imported on first use, so that listing the workloads stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workloads.llm.decoder import Decoder, build_step, load_decoder
    from workloads.llm.layouts import check_parallelism, layouts_of
    from workloads.llm.step import Step

__all__ = ["Decoder", "Step", "build_step", "check_parallelism", "layouts_of", "load_decoder"]

_HOMES = {"Step": "step", "check_parallelism": "layouts", "layouts_of": "layouts"}


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'decoder')}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
