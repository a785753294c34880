"""A training step on many chips, as Megatron and MindSpeed run it: its time, its memory, and the best layout."""
