"""The graph builder: IR graphs written in Python, in the manner of torchair's `ge` module."""

from compiler.frontends.builder.builder import Builder, apply, current_builder
from compiler.frontends.builder.handle import Handle

__all__ = ["Builder", "Handle", "apply", "current_builder"]
