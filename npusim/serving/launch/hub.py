"""A model by its name on the Hugging Face hub. Only its configs are downloaded."""

import os
import re
from typing import Any

from compiler.errors import FileError

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CONFIGS = ("quant_model_description.json", "quantize_config.json", "hf_quant_config.json")


def is_hub_name(model: Any) -> bool:
    """Text that starts with a folder which exists, or that ends like a file, is a path."""
    if not (isinstance(model, str) and _NAME.fullmatch(model)):
        return False
    return not (os.path.exists(model.partition("/")[0]) or model.lower().endswith((".json", ".onnx", ".plan")))


def downloaded(name: str) -> str:
    """The folder in the hub's cache that holds its configs."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        config = hf_hub_download(name, "config.json")
    except Exception as error:  # its client raises the errors of several libraries
        reason = str(error).strip().partition("\n")[0][:200]
        raise FileError(
            f"There is no folder '{name}', and the hub gave no config.json of that name: {reason}"
        ) from None
    for other in _CONFIGS:
        try:
            hf_hub_download(name, other)
        except EntryNotFoundError:
            continue
    return os.path.dirname(config)
