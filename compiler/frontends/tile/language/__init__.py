"""What a kernel's author calls. Each call appends statements to the trace of the kernel that is running."""

from compiler.frontends.tile.language import arithmetic, cube, indexing, rows, windows  # noqa: F401
