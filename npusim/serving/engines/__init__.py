"""The catalogue of engines. The built-in ones are the files beside this one."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from compiler.errors import Error, FileError
from compiler.target.catalogue import Catalogue
from compiler.target.values import Values, flattened, struct_of, values_of
from npusim.serving.engine import Checked, Engine

FOLDER = Path(__file__).parent
FITTED = FOLDER / "fitted.toml"
_COSTS = ("host.", "kernels.", "launches.", "step")


class Engines(Catalogue[Engine]):
    kind = Engine
    noun = "engine"
    file_kind = "an engine file"
    usual = "vllm-ascend"
    version = 2

    def presets(self) -> Mapping[str, Engine]:
        return engine_presets()

    def marked(self, item: Engine, base: Engine | None) -> Engine:
        """The range of its base does not hold for other costs than were measured with it."""
        if base is None or item.checked != base.checked or _fitted(item) == _fitted(base):
            return item
        return replace(item, checked=Checked())

    def start(self, base: Engine | None, stem: str) -> Values:
        return super().start(base or self.preset("ideal"), stem)

    def file_error(self, message: str) -> Error:
        return FileError(message)


ENGINES = Engines()


@cache
def engine_presets(fitted: bool = True) -> dict[str, Engine]:
    found = tomllib.loads(FITTED.read_text(encoding="utf-8")) if fitted else {}
    engines = {}
    for path in sorted(set(FOLDER.glob("*.toml")) - {FITTED}):
        values = flattened(tomllib.loads(path.read_text(encoding="utf-8"))) | flattened(found.get(path.stem, {}))
        del values["format_version"]
        engines[path.stem] = struct_of(values | {"name": path.stem}, Engine)
    return engines


def _fitted(engine: Engine) -> Values:
    return {key: value for key, value in values_of(engine).items() if key.startswith(_COSTS)}
