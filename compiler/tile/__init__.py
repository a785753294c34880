"""Tile kernels: `language` traces one to statements, `analysis` checks them, and `tasks` makes the tile program."""
