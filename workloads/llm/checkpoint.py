"""The safetensors files beside a config. Only their headers are read: a tensor is a recipe that points into a file."""

import json
import math
from collections.abc import Sequence
from copy import copy
from pathlib import Path

import numpy as np

from compiler.errors import Error
from compiler.files import read_json
from compiler.ir import Constant, DType, Shape
from compiler.ir.constant import FileSlice
from workloads.llm.recipes import cast, concat, derived, reshape

MAX_HEADER_BYTES = 100 * 2**20
_DTYPES = {
    "F64": DType.FP64,
    "F32": DType.FP32,
    "F16": DType.FP16,
    "BF16": DType.BF16,
    "F8_E4M3": DType.FP8_E4M3,
    "F8_E5M2": DType.FP8_E5M2,
    "I64": DType.INT64,
    "I32": DType.INT32,
    "I8": DType.INT8,
    "U8": DType.UINT8,
}
_PREFIXES: tuple[str, ...] = (
    "model.",
    "",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "transformer.",
)
_OTHER_FORMATS = ("pytorch_model*.bin", "*.pth", "model*.pt", "*.ckpt", "*.gguf", "tf_model*.h5", "flax_model*.msgpack")
_NO_WHOLE_MODEL = ("consolidated", "adapter_model", ".")
_HOW_TO_CONVERT = (
    "Convert it with transformers: AutoModelForCausalLM.from_pretrained(FOLDER).save_pretrained(NEW_FOLDER)"
)
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Mismatch(Exception):
    """Why a tensor's values cannot be had. It stops no timing run."""


class Checkpoint:
    """Names leave out what a model's class puts before its decoder's, such as `model.`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._prefixes = folder, _PREFIXES
        self.fault = ""
        """What spoils the checkpoint as a whole."""
        self._tensors: dict[str, tuple[Path, str, Shape, int, int]] = {}
        try:
            for file in _files(folder):
                self._read_header(file)
        except (Error, Mismatch) as error:
            self.fault = str(error).rstrip(".")

    @staticmethod
    def beside(config: Path) -> "Checkpoint | None":
        folder = config.absolute().parent
        has_weights = any(any(folder.glob(pattern)) for pattern in ("*.safetensors*", *_OTHER_FORMATS))
        return Checkpoint(folder) if has_weights else None

    def within(self, prefixes: tuple[str, ...]) -> "Checkpoint":
        """The same, for a part whose names start with one of these; with none, for the decoder."""
        part = copy(self)
        part._prefixes = prefixes or _PREFIXES
        return part

    def packed_tensor(self) -> str | None:
        """The name of a matrix whose quantised values are packed into wider integers, if it has one."""
        for name, (_, kind, _, _, _) in self._tensors.items():
            if name.endswith((".qweight", ".weight_packed", ".W_q")) or (name.endswith(".weight") and kind == "U32"):
                return name
        return None

    def find(self, name: str) -> str | None:
        return next((prefix + name for prefix in self._prefixes if prefix + name in self._tensors), None)

    def expect_no_layer(self, layer: str) -> None:
        """Only a multi-token predictor may follow the layers that the config counts."""
        extra = [name for name in self._tensors if name.startswith(tuple(f"{p}{layer}." for p in _PREFIXES))]
        if extra and not any(".eh_proj." in name for name in extra):
            self.fault = f"the checkpoint has the tensor '{extra[0]}', past the config's num_hidden_layers"

    def shape(self, name: str) -> Shape:
        return self._entry(name)[2]

    def read(self, names: Sequence[str], shape: Shape) -> Constant:
        """Tensors of one shape, stacked on a new first axis, as floats."""
        if self.fault:
            raise Mismatch(self.fault)
        values = self._stack(names, shape)
        if values.dtype.bits > 8 and (values.dtype.is_float or not names[0].endswith(".weight")):
            return values
        suffix = next((suffix for suffix in ("_scale_inv", "_scale") if self.find(names[0] + suffix)), None)
        if not suffix or len(shape) != 2:
            raise Mismatch(f"'{self.find(names[0])}' is stored as {values.dtype} with no '{names[0]}_scale' beside it")
        values = cast(values, DType.FP32)
        if self.find(names[0] + "_offset"):
            values = derived("Sub", values, self._spread([f"{name}_offset" for name in names], shape))
        return derived("Mul", values, self._spread([name + suffix for name in names], shape))

    def read_mxfp4(self, name: str, shape: Shape) -> Constant:
        """Each block of 32 four-bit floats shares a power of two."""
        blocks = (*shape[:-1], shape[-1] // 32)
        codes = Constant(DType.UINT4, (*blocks, 32), self._stored(f"{name}_blocks", (*blocks, 16)).recipe)
        table = Constant.of([*_FP4, *(-value for value in _FP4)], DType.FP32)
        powers = Constant.of(np.exp2(np.minimum(np.arange(256.0) - 127, 127)), DType.FP32)
        scales = derived("Gather", powers, cast(self._stored(f"{name}_scales", (*blocks, 1)), DType.INT32))
        return reshape(derived("Mul", derived("Gather", table, cast(codes, DType.INT32)), scales), shape)

    def _spread(self, names: Sequence[str], shape: Shape) -> Constant:
        """Scales for a whole matrix, for each row or for each block, as an operand for the matrix."""
        stored = self.shape(names[0])
        counts = (*stored, 1, 1)[:2]
        scales = cast(reshape(self._stack(names, stored), (len(names), -1, counts[1])), DType.FP32)
        for axis, (count, size) in enumerate(zip(scales.shape[1:], shape), 1):
            if count not in (1, size):
                block = 2 ** math.ceil(math.log2(size / count)) if count < size else 1
                if -(-size // block) != count:
                    raise Mismatch(f"'{self.find(names[0])}' has the shape {list(stored)}, unfit for {list(shape)}")
                scales = derived("Gather", scales, Constant.of(np.arange(size) // block, DType.INT32), axis=axis)
        return scales

    def _stack(self, names: Sequence[str], shape: Shape) -> Constant:
        parts = [self._stored(name, (1, *shape)) for name in names]
        if len({part.dtype for part in parts}) > 1:
            raise Mismatch(f"'{self.find(names[0])}' and its fellow experts differ in dtype")
        return concat(parts, 0)

    def _stored(self, name: str, shape: Shape) -> Constant:
        file, kind, stored, start, length = self._entry(name)
        if [size for size in stored if size != 1] != [size for size in shape if size != 1]:
            wanted = list(shape[1:] if shape[0] == 1 else shape)
            raise Mismatch(
                f"'{self.find(name)}' in '{file}' has the shape {list(stored)}, where the config gives {wanted}"
            )
        if kind not in _DTYPES:
            raise Mismatch(f"'{self.find(name)}' in '{file}' is stored as {kind:.20}, which npusim does not unpack")
        if length != _DTYPES[kind].nbytes(math.prod(shape)):
            raise Mismatch(f"'{self.find(name)}' in '{file}' has {length} bytes, which does not suit its shape")
        return Constant(_DTYPES[kind], shape, FileSlice(str(file), start, length))

    def _entry(self, name: str) -> tuple[Path, str, Shape, int, int]:
        if found := self.find(name):
            return self._tensors[found]
        if packed := self.find(name.removesuffix("weight") + "qweight") or self.find(f"{name}_packed"):
            raise Mismatch(f"'{packed}' holds packed integers, which npusim does not unpack")
        raise Mismatch(self.fault or f"the checkpoint in '{self.folder}' lacks the tensor '{self._likely(name)}'")

    def _likely(self, name: str) -> str:
        """The name with the prefix that the embedding has."""
        table = self.find("embed_tokens.weight") or self.find("wte.weight") or ""
        return name if name.startswith(("lm_head", "score", "mtp.")) else ".".join([*table.split(".")[:-2], name])

    def _read_header(self, file: Path) -> None:
        try:
            with file.open("rb") as stream:
                size = int.from_bytes(stream.read(8), "little")
                if size > MAX_HEADER_BYTES:
                    raise ValueError
                header = json.loads(stream.read(size))
            for name, entry in header.items():
                if name != "__metadata__":
                    start, end = map(int, entry["data_offsets"])
                    shape = tuple(map(int, entry["shape"]))
                    if not 0 <= start <= end < 2**60 or min(shape, default=0) < 0:
                        raise ValueError
                    if name in self._tensors:
                        other = self._tensors[name][0].name
                        raise Mismatch(f"'{name}' is in both '{other}' and '{file}'; move away the one not wanted")
                    self._tensors[name] = file, str(entry["dtype"]), shape, 8 + size + start, end - start
        except OSError as error:
            raise Mismatch(f"'{file}' cannot be read: {error.strerror}") from None
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise Mismatch(f"'{file}' is not a safetensors file; it may be damaged, or a Git LFS pointer") from None


def _files(folder: Path) -> list[Path]:
    """Those that the model's index lists, or else model.safetensors, or else those of any other index, or else all.

    Mistral ships a second copy under other names, which is passed over.
    """
    if (folder / "model.safetensors").exists() and not (folder / "model.safetensors.index.json").exists():
        return [folder / "model.safetensors"]
    indexes = sorted(folder.glob("*.safetensors.index.json"), key=lambda path: not path.name.startswith("model."))
    if not indexes:
        files = [file for file in sorted(folder.glob("*.safetensors")) if not file.name.startswith(_NO_WHOLE_MODEL)]
        if not files and (other := next((own for pattern in _OTHER_FORMATS for own in folder.glob(pattern)), None)):
            raise Mismatch(f"npusim reads weights only as safetensors, and '{other}' is none. {_HOW_TO_CONVERT}")
        return files
    index = read_json(indexes[0], MAX_HEADER_BYTES)
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict):
        raise Mismatch(f"'{indexes[0]}' has no 'weight_map'")
    names = sorted(set(map(str, places.values())))
    if outside := next((name for name in names if Path(name).name != name or "\0" in name), None):
        raise Mismatch(f"'{indexes[0]}' names {outside!r:.80}, which is not a file in its folder")
    return [folder / name for name in names]
