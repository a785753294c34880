"""Measurements of npusim itself. Nothing here is installed with the package."""
