"""The search for the servers that hold a load within limits on its latency, and for the load that chips hold."""
