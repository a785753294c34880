"""The built-in converters, one module per kind of op. Importing a module registers its converters.

Parameters carry ATen's names, because export passes some arguments by keyword. The importer casts each result to the
dtype that torch expects, so converters cast only their inputs.
"""

from compiler.frontends.torch.converters import (  # noqa: F401
    backward,
    backward_layers,
    collectives,
    complex,
    creation,
    detection,
    elementwise,
    images,
    indexing,
    linear,
    losses,
    normalisation,
    recurrent,
    reduction,
    views,
)
