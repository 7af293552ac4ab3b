"""Replays a perf.data file into a recording."""
