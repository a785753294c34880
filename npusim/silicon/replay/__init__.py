"""Replaying a profile: rebuild each row's kernels, simulate them, and compare with what was measured."""
