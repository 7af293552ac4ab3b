"""Wraps native/query/, which adds samples up."""
