"""Finds and opens the files that other processes have mapped."""
