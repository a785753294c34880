"""One run, from a model as the user names it to its result."""
