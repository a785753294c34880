"""Fitting a system's link and start-up parameters to measured collectives."""
