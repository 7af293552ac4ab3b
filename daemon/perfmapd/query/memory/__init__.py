"""Turns sampled data addresses into memory objects and offsets."""
