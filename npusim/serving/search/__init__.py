"""The search for the fewest chips that serve a load within limits on its latency."""
