"""Partitioners: they cut a graph into the subgraphs that become kernels."""
