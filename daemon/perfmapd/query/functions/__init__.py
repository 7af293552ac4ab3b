"""Queries about one function: finding it by name, its calls, and its instructions."""
