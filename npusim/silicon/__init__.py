"""Reading what was measured on real chips, and replaying it."""
