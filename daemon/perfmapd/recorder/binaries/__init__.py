"""Captures the code that runs: copies it into the binary store before it can vanish."""
