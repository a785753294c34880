"""A decoder as Megatron trains it: the graphs of its parts' two passes, from the blocks that inference uses."""
