"""Results in the formats of other tools: Chrome traces, the files of Ascend's profiler, and HTML."""
