"""Readers of the frames that runtimes keep for themselves, one runtime to a package."""
