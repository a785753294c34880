"""Frontends: each turns one kind of model into a graph, and keeps its library to itself."""
