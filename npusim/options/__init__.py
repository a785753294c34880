"""What a user can ask of a run, and the same on a command line."""
