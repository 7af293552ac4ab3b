"""Turns sampled code addresses into names and stacks."""
