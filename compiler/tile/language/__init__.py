"""What a kernel's author calls. Each call appends statements to the trace of the kernel that is running."""

# These are imported for their effect: they register the tensor's methods and operators.
from compiler.tile.language import arithmetic, cube, indexing, rows, windows  # noqa: F401
