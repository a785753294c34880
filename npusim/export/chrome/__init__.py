"""Runs as Chrome traces, which Perfetto opens."""
