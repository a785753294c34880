"""Fitting a chip's timing parameters to what was measured on it."""
