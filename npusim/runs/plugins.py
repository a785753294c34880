"""--plugin: a Python file of the user's, with passes and converters."""

import runpy
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from compiler.errors import Error, OptionError
from compiler.files import MAX_SETTINGS_BYTES, read_bytes
from compiler.passes.rewriting import Rule

_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def forgetting(paths: Sequence[str]) -> Iterator[None]:
    """The converters that these plugins register in the block go with it, since a worker goes on to others' models."""
    with _ONE_AT_A_TIME:
        if not paths:
            yield
            return
        from compiler.frontends.onnx.call import CONVERTERS as OF_ONNX
        from compiler.frontends.torch.registry import CONVERTERS as OF_TORCH

        earlier: list[tuple[dict[str, Any], dict[str, Any]]] = [(own, dict(own)) for own in (OF_ONNX, OF_TORCH)]
        try:
            yield
        finally:
            for converters, kept in earlier:
                converters.clear()
                converters.update(kept)


def check_plugins(paths: Sequence[str]) -> None:
    """So that a broken one is one error, and not one for each of many runs."""
    with forgetting(paths):
        load_plugins(paths)


def load_plugins(paths: Sequence[str]) -> list[Rule]:
    """Run each file, which registers its converters. Returns the passes that they hold in variables, in order."""
    passes = []
    for path in paths:
        read_bytes(path, MAX_SETTINGS_BYTES)  # for its errors, and so that no output replaces it
        try:
            names = runpy.run_path(path, run_name="npusim_plugin")
        except Error:
            raise
        except (Exception, SystemExit) as error:  # it is the user's own code, which can raise anything
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
            where = f" at line {lines[-1]}" if lines else ""
            raise OptionError(f"The plugin '{path}' failed{where}: {type(error).__name__}: {error}") from error
        passes += [value for value in names.values() if isinstance(value, Rule)]
    return list(dict.fromkeys(passes))
