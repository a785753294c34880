"""Settings that suit a short-lived process of npusim's own, and that a library must not impose on its caller."""

import atexit
import gc
import os
import sys


def tune_process() -> None:
    gc.set_threshold(100_000, 20, 20)  # graphs are large and long-lived, so frequent collections find nothing
    atexit.register(gc.freeze)  # spares the collections that Python makes as it exits
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")  # else numpy's idle threads spin on every core at import
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
