"""The launch lines and scripts of real servers and benchmarks, as the keywords of `serve`."""
