"""Typed wrappers round the C (native/*/api.h). Nothing outside this package sees cffi."""
