"""Follows code that is in no mapped file: what runtimes say of it, and what memory shows."""
