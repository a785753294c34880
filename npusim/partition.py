"""Partitioners of your own: a function from a `Problem` to subgraphs.

def pairs(problem):
    return [[node, node.readers[0]] for node in problem.nodes if node.op == "Conv" and len(node.readers) == 1]

plan = npusim.compile(model, partition=pairs)
"""

from compiler.partition.custom import Node, Problem, Subgraph

__all__ = ["Node", "Problem", "Subgraph"]
