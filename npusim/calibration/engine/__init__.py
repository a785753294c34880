"""Fitting the host times of an engine to measured benchmarks."""
