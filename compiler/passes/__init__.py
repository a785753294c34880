"""Graph passes, a module each. `pipeline.py` lists them in order."""

from compiler.passes.manager import optimise
from compiler.passes.pipeline import PIPELINE

__all__ = ["PIPELINE", "optimise"]
