"""Reads from /proc what no event tells, and adds it to the journal."""
