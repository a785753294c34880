"""The execution plan: streams, events, memory offsets, its file format and its checker."""
