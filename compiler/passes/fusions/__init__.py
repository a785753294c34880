"""Pattern fusions, a family to a module."""
