"""The only package that knows how a recording lies on disk. docs/format.md describes it."""
