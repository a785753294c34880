"""--plugin: a Python file of the user's, with passes and converters."""

import runpy
import traceback
from collections.abc import Sequence

from compiler.errors import Error, OptionError
from compiler.files import MAX_SETTINGS_BYTES, read_bytes
from compiler.passes.rewriting import Rule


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
