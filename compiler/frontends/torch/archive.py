"""Reading a `.pt2` file without torch. Its graph is JSON and its weights raw bytes; its pickled parts stay unread."""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from compiler.errors import FileError, LimitError, ModelError, UnsupportedError
from compiler.files import PathLike
from compiler.frontends.torch.program import INLINED_BLOCKS, Call, Program, Value
from compiler.frontends.torch.stored import DTYPES, StoredWeights, size_of

MAX_GRAPH_BYTES = 512 * 2**20
_SCHEMA_MAJOR = 8
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError),
    *(AttributeError, LookupError, OverflowError, StopIteration, TypeError, ValueError),
)
_SYMBOLIC = ("as_sym_int", "as_sym_bool", "as_sym_float")
_TARGET_NAMES = ("parameter_name", "buffer_name", "tensor_constant_name", "user_input_name")


def read_archive(path: PathLike) -> Program:
    file = Path(os.path.expanduser(path))
    try:
        with file.open("rb") as stream:
            if stream.read(24).startswith(b"version https://git-lfs"):
                raise ModelError(f"'{path}' is a Git LFS pointer, not the model. Fetch it with `git lfs pull`.")
            with zipfile.ZipFile(stream) as archive:
                entry = _graph_entry(archive, path)
                return _read(_json(archive, entry), StoredWeights(archive, file, entry, _json), file.stem)
    except OSError as error:
        raise FileError(f"Cannot read '{path}': {(error.strerror or str(error)).lower()}. Check the path.") from None
    except _DAMAGE as error:
        reason = f"{type(error).__name__}: {error!s:.100}"
        raise ModelError(
            f"'{path}' is truncated, or not a .pt2 file ({reason}). Save it with torch.export.save."
        ) from None


def _graph_entry(archive: zipfile.ZipFile, path: PathLike) -> str:
    found = [
        name
        for name in archive.namelist()
        if re.search(r"(^|/)(models/[^/]+|serialized_exported_program)\.json$", name)
    ]
    if not found:
        raise ModelError(
            f"'{path}' holds no exported program. A file from torch.save or torch.jit.save can run code when loaded, "
            "so npusim does not open it: load the model yourself and save it with torch.export.save."
        )
    main = [name for name in found if name.endswith("models/model.json")] or found
    if len(main) > 1:
        raise ModelError(f"'{path}' holds {len(main)} programs. Save the one to simulate with torch.export.save.")
    return main[0]


def _json(archive: zipfile.ZipFile, name: str) -> Any:
    if archive.getinfo(name).file_size > MAX_GRAPH_BYTES:
        raise LimitError(f"'{name}' in the .pt2 file is past the limit of {MAX_GRAPH_BYTES >> 20} MiB.")
    return json.loads(archive.read(name))


def _read(document: Mapping[str, Any], stored: StoredWeights, name: str) -> Program:
    if (major := document["schema_version"]["major"]) > _SCHEMA_MAJOR:
        raise UnsupportedError(f"The .pt2 file has schema {major}; npusim reads up to {_SCHEMA_MAJOR}. Upgrade npusim.")
    module, program = document["graph_module"], Program(name)
    reader = _GraphReader(module["graph"], program)
    arguments = [reader.define(argument) for argument in module["graph"]["inputs"]]
    for value, spec in zip(arguments, module["signature"]["input_specs"], strict=True):
        ((kind, details),) = spec.items()
        if isinstance(value, Value) and value.dtype is None:
            raise ModelError(f"The input '{value.name}' is a dynamic number. Export it as a constant, or as a tensor.")
        if isinstance(value, Value) and kind == "user_input":
            program.inputs.append(value)
        elif isinstance(value, Value):
            target = str(next(details[key] for key in _TARGET_NAMES if key in details))
            program.weights[value] = target, stored.constant(target, value)
    results = []
    for result, spec in zip(reader.read(arguments), module["signature"]["output_specs"], strict=True):
        ((kind, details),) = spec.items()
        results.append((kind, next((details[key] for key in _TARGET_NAMES if key in details), None), result))
    program.set_outputs(results, _output_keys(module))
    for symbol, limits in document["range_constraints"].items():
        program.ranges[symbol] = int(limits["min_val"] or 0), limits["max_val"] and int(limits["max_val"])
    return program


def _output_keys(module: Mapping[str, Any]) -> Any:
    try:
        return json.loads(json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]["context"])
    except (LookupError, TypeError, ValueError):
        return None


class _GraphReader:
    """One graph of the file; a `no_grad` or `autocast` block inside it has a reader of its own."""

    def __init__(self, graph: Mapping[str, Any], program: Program) -> None:
        self.graph, self.program = graph, program
        self.known: dict[str, Any] = {}

    def read(self, arguments: Sequence[Any]) -> list[Any]:
        self._bind(self.graph["inputs"], arguments)
        for node in self.graph["nodes"]:
            target = node["target"].removeprefix("torch.ops.")
            given = [(item.get("kind") == 2, item["name"], self.argument(item["arg"])) for item in node["inputs"]]
            positional = [value for is_keyword, _, value in given if not is_keyword]
            if target in INLINED_BLOCKS:
                block = next(index for index, item in enumerate(positional) if isinstance(item, _GraphReader))
                self._bind(node["outputs"], positional[block].read(positional[block + 1 :]))
                continue
            results = [self.define(output) for output in node["outputs"]]
            result = results[0] if len(results) == 1 else results or None
            keywords = {name: value for is_keyword, name, value in given if is_keyword}
            stack = node.get("metadata", {}).get("nn_module_stack", ",").rpartition(";")[2]
            mutates = result is None or target.rpartition(".")[0].endswith("_")
            self.program.calls.append(Call(target, positional, keywords, result, [*stack.split(","), ""][1], mutates))
        return [self.argument(output) for output in self.graph["outputs"]]

    def define(self, argument: Mapping[str, Any]) -> Any:
        """The new values that an input or a node's output stands for."""
        ((kind, content),) = argument.items()
        if kind == "as_tensors":
            return [self.define({"as_tensor": item}) for item in content]
        if (name := _reference(argument)) is None:
            return self.argument(argument)
        value = self.known[name] = Value(name)
        if kind == "as_tensor":
            meta = self.graph["tensor_values"][name]
            dtype = DTYPES.get(meta["dtype"], f"torch dtype {meta['dtype']}")
            value.set_type(dtype, [*map(size_of, meta["sizes"])], [*map(size_of, meta["strides"])])
        return value

    def argument(self, argument: Mapping[str, Any]) -> Any:
        ((kind, content),) = argument.items()
        if (name := _reference(argument)) is not None:
            return self.known[name]
        if kind in (*_SYMBOLIC, "as_optional_tensor"):
            return self.argument(content)
        if kind in ("as_tensors", "as_optional_tensors") or kind.removesuffix("s") in _SYMBOLIC:
            return [self.argument({kind[:-1]: item}) for item in content]
        if kind == "as_graph":
            return _GraphReader(content["graph"], self.program)
        if kind == "as_scalar_type":
            return DTYPES.get(content, f"torch dtype {content}")
        if kind.startswith("as_float") and kind != "as_float_lists":  # infinities are written as text
            return [*map(float, content)] if kind == "as_floats" else float(content)
        return None if kind in ("as_none", "as_device", "as_layout", "as_memory_format") else content

    def _bind(self, arguments: Sequence[Mapping[str, Any]], values: Sequence[Any]) -> None:
        for argument, value in zip(arguments, values):
            if (name := _reference(argument)) is not None:
                self.known[name] = value


def _reference(argument: Mapping[str, Any]) -> str | None:
    ((kind, content),) = argument.items()
    return content["name"] if kind == "as_tensor" else content.get("as_name") if kind in _SYMBOLIC else None
