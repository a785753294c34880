"""Plans of format versions 1 and 2, as MessagePack decodes them, in the form of version 3.

They held the first rank's plan as the whole, with the others inside it, and kept roles and the model's source among
loose keys of each graph. Version 1 is version 2 without ranks.
"""

from typing import Any

from compiler.ir import TensorRole
from compiler.plan.tags import restored, tagged

Table = dict[str, Any]

_KEPT = ("rank", "auto_precision", "batch", "tokens", "phase", "quant", "parameters", "input_ranges", "input_parts")


def from_version_2(document: Table) -> Table:
    return document | {"plan": _plan(document["plan"])}


def _plan(old: Table) -> Table:
    spread = old.get("spread") or {}
    first = old | {"estimated_us": spread.get("first_estimated_us", old["estimated_us"])}
    value_plans = spread.get("value_plans")
    source = restored(old["graph"]["metadata"]).get("source", {})
    name, model = source.pop("name", old["graph"]["name"]), source.pop("model", None)
    return {
        "ranks": [_rank(own) for own in (first, *spread.get("others", ()))],
        "parallelism": spread.get("parallelism", {}),
        "one_model": spread.get("one_model", True),
        "value_plans": value_plans and [_rank(own) for own in value_plans],
        "estimated_us": old["estimated_us"],
        "warnings": old["warnings"],
        "gears": [(sizes, _plan(gear)) for sizes, gear in old["gears"]],
        "source": tagged((name, model, source)),
    }


def _rank(old: Table) -> Table:
    graph = old["graph"]
    metadata = restored(graph["metadata"])
    roles = dict.fromkeys(metadata.get("state", ()), TensorRole.STATE)
    roles |= dict.fromkeys(metadata.get("optional_inputs", ()), TensorRole.OPTIONAL)
    if "phase" in metadata:
        roles["input_ids"] = TensorRole.TOKENS
    by_number = {graph["inputs"][name]: role for name, role in roles.items() if name in graph["inputs"]}
    tensors = [[*tensor, by_number.get(number)] for number, tensor in enumerate(graph["tensors"])]
    info = {key: metadata[key] for key in _KEPT if key in metadata}
    info["context_tokens"] = metadata.get("context")
    info["warnings"] = tuple(metadata.get("warnings", ()))
    info["output_order"] = metadata.get("output_order", ())
    return old | {"graph": graph | {"tensors": tensors, "info": tagged(info)}}
