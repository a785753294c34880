"""What a kernel's author calls. Each call appends statements to the trace of the kernel that is running."""

# These are imported for their effect: they register the tensor's methods and operators.
from compiler.tile.language import (  # noqa: F401
    arithmetic,
    cube,
    gathering,
    indexing,
    mathematical,
    patterns,
    quantisation,
    rows,
    windows,
)
