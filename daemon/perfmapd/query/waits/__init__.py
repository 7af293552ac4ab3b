"""Reads where threads waited, and who woke them."""
