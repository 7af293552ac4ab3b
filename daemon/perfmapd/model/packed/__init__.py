"""Mappings and memory in few bytes, for the tracker to hold and the index to store."""
