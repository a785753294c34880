"""Compare what two commits give for many commands, to show that a change of the code changed no result."""
