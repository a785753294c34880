"""From the tile graph to a tile program: cut it into per-core tasks, and hand those to cores."""
