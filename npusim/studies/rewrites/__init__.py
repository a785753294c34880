"""Changes to a model that advice tries out. Each gives a changed copy of the graph, or None if it finds nothing to do.

The copies are only timed, so new weights have no values.
"""
